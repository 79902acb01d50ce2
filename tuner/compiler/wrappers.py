"""Writes the calls of sites into Inductor's wrapper: in Python, in C++, or in the C++ of an AOTInductor package."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy

from tuner.backends.cpu.launch import NativeCall
from tuner.runtime.site import Site
from tuner.torch_internals.inductor import V


def _is_new(owner: Any, name: str) -> bool:
    """True the first time that it is asked about a name for this wrapper or graph."""
    written = vars(owner).setdefault("_tuner_written", set())
    return name not in written and not written.add(name)


def _define(wrapper: Any, kind: str, definition: str) -> str:
    """Puts a definition, with NAME for its name, at the head of the wrapper. Equal ones are written once."""
    name = f"tuner_{kind}_{hashlib.sha256(definition.encode()).hexdigest()[:10]}"
    if _is_new(wrapper, name):
        wrapper.header.writeline(definition.replace("NAME", name, 1))
    return name


def _include(wrapper: Any, header: str) -> None:
    if _is_new(wrapper, header):
        wrapper.header.splice(Path(__file__).with_name(header).read_text())


def _python_call(wrapper: Any, maker: str, text: str, geometry: str, values: Sequence[str], sizes: Any) -> str:
    if _is_new(wrapper, "import"):
        wrapper.header.writeline("from tuner.runtime import direct as tuner_direct")
    if _is_new(V.graph, f"switches {id(wrapper)}"):
        wrapper.writeline("tuner_direct.follow_switches()")
    function = _define(wrapper, "site", f"NAME = tuner_direct.{maker}({text!r}, {geometry!r})")
    return f"{function}({', '.join([*values, *map(wrapper.codegen_sizevar, sizes)])})"


def write_bound_call(
    wrapper: Any, text: str, geometry: str, result: str, views: Sequence[str], sizes: Sequence[sympy.Expr]
) -> None:
    wrapper.writeline(f"{result} = {_python_call(wrapper, 'bound_function', text, geometry, views, sizes)}")


def write_native_call(
    wrapper: Any, text: str, geometry: str, buffers: Sequence[str], sizes: Sequence[sympy.Expr]
) -> None:
    if not V.graph.cpp_wrapper:
        wrapper.writeline(_python_call(wrapper, "native_function", text, geometry, buffers, sizes))
        return
    _include(wrapper, "wrapper_tables.h")
    table = _define(wrapper, "site", f'static tuner::Site NAME("{text}", "{geometry}");')
    if _is_new(V.graph, "switches"):
        wrapper.writeline(f"{table}.follow_switches();")
    addresses = ", ".join(f"{buffer}.data_ptr()" for buffer in buffers)
    numbers = ", ".join(f"static_cast<long>({wrapper.codegen_sizevar(size)})" for size in sizes)
    wrapper.writeline(f"{table}.call({{{addresses}}}, {{{numbers}}});")


def _string_literal(data: bytes) -> str:
    return '"' + "".join(f"\\{byte:o}" for byte in data) + '"'


def write_packaged_call(
    wrapper: Any, call: NativeCall, site: Site, buffers: Sequence[str], offsets_bytes: Sequence[int]
) -> None:
    """The package holds the kernel's binary and its plan. `buffers` are those of the inputs and then the outputs."""
    _include(wrapper, "wrapper_package.h")
    binary = call.module.path.read_bytes()
    kernel = _define(wrapper, "kernel", f"static tuner::Kernel NAME({_string_literal(binary)}, {len(binary)});")
    plan = _define(wrapper, "plan", f"alignas(64) static const char NAME[] = {_string_literal(bytes(call.plan))};")
    indices = site.indices(call)
    inputs = [
        f"static_cast<char*>({buffers[indices[at]]}.data_ptr()) + {offsets_bytes[indices[at]]}"
        if at in indices
        else "nullptr"
        for at in call.inputs
    ]
    outputs = [f"{buffer}.data_ptr()" for buffer in buffers[len(offsets_bytes) :]]
    addresses = ", ".join([*inputs, *outputs, f"tuner::scratch({call.scratch_bytes})"])
    wrapper.writeline(f"{kernel}.run({plan}, {{{addresses}}});")
