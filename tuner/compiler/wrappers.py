"""Writes the call of a chain into Inductor's wrapper: in Python, in C++, or in the C++ of an AOTInductor package."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch

from tuner.backends.cpu.compiler import instructions
from tuner.backends.discovery import device_at
from tuner.compiler.formulas import function_source, symbols_in
from tuner.compiler.packaging import Programs, least_of, range_of
from tuner.problem import dtype_name
from tuner.program import Program, executor
from tuner.runtime import chain
from tuner.runtime.stages import Link, native, stage_words
from tuner.torch_internals.exporting import assumptions, program_being_packaged
from tuner.torch_internals.inductor import V, ir

_OCTAL = [f"\\{byte:o}" for byte in range(256)]


class ChainCall(NamedTuple):
    links: Sequence[Link]  # whose sizes are formulas of the symbols
    symbols: Sequence[sympy.Symbol]
    inputs: Sequence[str]  # the names of buffers
    outputs: Sequence[str]
    torch_device: torch.device


def is_new(owner: Any, name: Hashable) -> bool:
    """True the first time that it is asked about a name for this wrapper or graph."""
    written = vars(owner).setdefault("tuner_written", set())
    return name not in written and not written.add(name)


def _name(kind: str, contents: object) -> str:
    return f"tuner_{kind}_{hashlib.sha256(repr(contents).encode()).hexdigest()[:10]}"


def _define(wrapper: Any, kind: str, definition: str) -> str:
    """Puts a definition, with NAME for its name, at the head of the wrapper. Equal ones are written once."""
    if is_new(wrapper, name := _name(kind, definition)):
        wrapper.header.writeline(definition.replace("NAME", name, 1))
    return name


def _listed(items: Any) -> str:
    return ", ".join(map(str, items))


def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def write_call(wrapper: Any, call: ChainCall) -> None:
    counts = len(call.symbols), len(call.inputs), len(call.outputs), call.links[0].waits
    source = f"Chain({function_source(call.links, call.symbols)}, '{call.torch_device}', {_listed(counts)})"
    sizes, buffers = list(map(wrapper.codegen_sizevar, call.symbols)), [*call.inputs, *call.outputs]
    if V.graph.cpp_wrapper:
        if is_new(wrapper, "include"):
            wrapper.header.splice(_header("wrapper_chain.h"))
        name = _define(wrapper, "chain", f'static tuner::Chain NAME("{source}");')
        wrapper.writeline(f"{name}.call({{{_listed(sizes)}}}, {{{_listed(buffers)}}});")
        return
    if is_new(wrapper, "import"):
        wrapper.header.writeline("from tuner.runtime.chain import evaluated as tuner_evaluated")
    line = _define(wrapper, "chain", f'NAME = tuner_evaluated("{source}").call') + f"({_listed([*sizes, *buffers])})"
    outputs = _listed(call.outputs)
    wrapper.writeline(f"{outputs}, = {line} or ({outputs},)" if outputs else line)


def _literal(data: bytes) -> str:
    return '"' + "".join(map(_OCTAL.__getitem__, data)) + '"'


def _include_package(wrapper: Any) -> None:
    if is_new(wrapper, "package"):
        stages = Path(chain.__file__).with_suffix(".h").read_text().replace('#include "executor.h"', "")
        wrapper.header.splice(executor.header("package.h") + stages + _header("wrapper_package.h"))


def _define_programs(wrapper: Any, programs: Sequence[Program]) -> str:
    images, entries, lists = bytearray(), [], dict[Any, str]()
    for program in programs:
        if (modules := tuple(step.module for step in program.steps)) not in lists:
            defined = (f"static TunerBinary NAME = {{{_literal(data)}, {len(data)}}};" for data in program.binaries)
            binaries = _listed("&" + _define(wrapper, "binary", each) for each in defined)
            lists[modules] = _define(wrapper, "binaries", f"static TunerBinary* const NAME[] = {{{binaries}}};")
        entries.append((len(images), lists[modules]))
        images += program.image + bytes(-len(program.image) % 16)
    name = _define(wrapper, "images", f"alignas(16) static const char NAME[] = {_literal(bytes(images))};")
    listed = _listed(f"{{{name} + {offset}, {binaries}}}" for offset, binaries in entries)
    return _define(wrapper, "programs", f"static TunerPackaged NAME[] = {{{listed}}};")


def _define_table(
    wrapper: Any, name: str, call: ChainCall, ranges: Sequence[range], chosen: Sequence[Programs]
) -> None:
    """For each point of the ranges in turn, the table has the offset of its stage, or -1."""
    links_at, tensors = chain.evaluated(function_source(call.links, call.symbols)), len([*call.inputs, *call.outputs])
    programs, stages, words, offsets = dict[Program, int](), dict[bytes, int](), bytearray(), []
    for point in product(*ranges):
        values = dict(zip(call.symbols, point, strict=True))
        calls = (each.at.get(tuple(values[symbol] for symbol in each.symbols)) for each in chosen)
        natives = list(filter(None, map(native, links_at(*point), calls, (each.misalignment for each in chosen))))
        if len(natives) < len(chosen):
            offsets.append(-1)
            continue
        indices = [programs.setdefault(each.program, len(programs)) for each in natives]
        if (stage := stage_words(natives, indices, range(tensors), call.torch_device)) not in stages:
            stages[stage] = len(words)
            words += stage
        offsets.append(stages[stage])
    stages_name = _define(wrapper, "stages", f"alignas(8) static const char NAME[] = {_literal(bytes(words))};")
    offsets_name = _define(wrapper, "offsets", f"static const int32_t NAME[] = {{{_listed(offsets)}}};")
    parts = stages_name, offsets_name, _define_programs(wrapper, list(programs))
    wrapper.header.writeline(f"static const tuner::Table {name} = {{{_listed(parts)}}};")


def write_packaged(wrapper: Any, call: ChainCall, chosen: Sequence[Programs]) -> None:
    """`chosen` has the programs of each link. The package checks its sizes before it comes to this call."""
    _include_package(wrapper)
    on_cpu, device = call.torch_device.type == "cpu", device_at(call.torch_device)
    if on_cpu and is_new(wrapper, "instructions"):
        needed = _listed(f'"{name}"' for name in (*instructions(device.target), *device.features))
        check = f"tuner::require_instructions({_literal(device.name.encode())}, {{{needed}}})"
        wrapper.lines.insert(0, f"[[maybe_unused]] static const bool tuner_has_instructions = {check};")
    ranges = list(filter(None, (range_of(symbol, V.graph.sizevars.shape_env) for symbol in call.symbols)))
    if is_new(wrapper, name := _name("table", function_source(call.links, call.symbols))):
        _define_table(wrapper, name, call, ranges, chosen)
    index = "0"
    for symbol, sizes in zip(call.symbols, ranges, strict=True):
        index = f"({index}) * {len(sizes)} + {wrapper.codegen_sizevar(symbol)} - {sizes.start}"
    buffers, gpu = _listed([*call.inputs, *call.outputs]), -1 if on_cpu else "this->device_idx_"
    wrapper.writeline(f"{name}.run({index}, {{{buffers}}}, {gpu});")


def _range_checks(wrapper: Any, position: int, shape: Sequence[Any]) -> Iterator[str]:
    shape_env = V.graph.sizevars.shape_env
    for axis, size in enumerate(shape):
        for symbol in [symbol for symbol in symbols_in(size) if is_new(wrapper, symbol)]:
            what = f"dimension {axis} of input {position}"
            what = what if size == symbol else f"{symbol}, where {what} is {size}"
            most = sizes.stop - 1 if (sizes := range_of(symbol, shape_env)) else "INT64_MAX"
            yield f'tuner::require_range("{what}", {symbol}, {least_of(symbol, shape_env)}, {most});'


def _layout_check(wrapper: Any, position: int, name: str, layout: Any) -> str:
    dtype, kind = dtype_name(layout.dtype), layout.device.type
    types = f'aoti_torch_dtype_{dtype}(), "{dtype}", aoti_torch_device_type_{kind}(), "{kind}"'
    shape, strides = (_listed(map(wrapper.codegen_sizevar, each)) for each in (layout.size, layout.stride))
    return f'tuner::require_layout("input {position}", {name}, {types}, {{{shape}}}, {{{strides}}});'


def write_input_checks(wrapper: Any) -> None:
    """By default AOTInductor checks nothing, and reads any input as if it were laid out like the example."""
    _include_package(wrapper)
    lines = list[str]()
    for position, (name, value) in enumerate(V.graph.graph_inputs.items()):
        if isinstance(tensor := V.graph.graph_inputs_original.get(name), ir.IRNode):
            lines += _range_checks(wrapper, position, tensor.get_size())
            lines.append(_layout_check(wrapper, position, name, tensor.get_layout()))
        else:
            lines += _range_checks(wrapper, position, [value])
    if program := program_being_packaged():  # a model that branches on a size was traced through only one branch
        with V.graph.sizevars.shape_env.suppress_guards():
            for condition, words in assumptions(program).items():
                lines.append(f"tuner::require({wrapper.codegen_sizevar(condition)}, {_literal(words.encode())});")
    wrapper.lines[:0] = lines
