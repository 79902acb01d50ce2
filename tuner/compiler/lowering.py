"""Lowers adjacent sites to one node of Inductor's, which the wrapper calls directly. Importing this registers it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from tuner.compiler import packaging, wrappers
from tuner.compiler.formulas import symbols_in
from tuner.compiler.planning import Decision
from tuner.compiler.sites import at_example
from tuner.runtime.dispatch import workload_of
from tuner.runtime.layouts import Layout
from tuner.runtime.library import CHECK_INPUTS, SITE, WRITING_SITE
from tuner.runtime.site import Site
from tuner.runtime.stages import Link, View
from tuner.torch_internals.inductor import (
    V,
    convert_shape_to_inductor,
    convert_shape_to_symint,
    ir,
    lowering,
)

PLANNED = "tuner_planned"  # the key of a `Planned` in the `meta` of a site's node


@dataclass(frozen=True, eq=False)
class Planned:
    site: Site
    decision: Decision
    tensors: Sequence[Tensor]  # fake, with strides that the site's kernels are known to take

    def __deepcopy__(self, memo: Any) -> "Planned":
        return self


@dataclass(frozen=True)
class _Lowered:
    planned: Planned  # with the strides that the tensors got
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    sizes: Sequence[Any]

    @property
    def written(self) -> set[str]:
        return {self.inputs[index].get_name() for index in self.planned.site.written}


def _simplified(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(V.graph.sizevars.simplify(sympy.sympify(value)) for value in values)


def _view(tensor: Any, buffer: int) -> View:
    layout = tensor.get_layout()
    shape, strides, (offset,) = map(_simplified, (layout.size, layout.stride, [layout.offset]))
    return View(buffer, Layout(layout.dtype, shape, strides), offset)


class _Output(ir.InputsKernel):
    """Inductor removes a buffer that no other node reads, and the chain then keeps it in its workspace.

    It is no node of its own. It has this base class because Inductor takes only a few as lying in memory.
    """

    def __init__(self, layout: ir.FixedLayout, chain: "ChainKernel") -> None:
        # Inductor reuses a flat buffer for any other of its length with no new view, which would cost a microsecond.
        flat = ir.FixedLayout(layout.device, layout.dtype, [sympy.expand(layout.storage_size())], [sympy.S.One])
        super().__init__(name=None, layout=flat, inputs=[])
        self.chain, self.name = chain, V.graph.register_buffer(self)

    def get_defining_op(self) -> "ChainKernel":
        return self.chain

    def get_operation_name(self) -> str:
        return self.chain.get_operation_name()

    def should_allocate(self) -> bool:
        return True


class ChainKernel(ir.ExternKernel):
    """Sites that were lowered with no other node between them."""

    def __init__(self, torch_device: torch.device, stream: Any) -> None:
        super().__init__(None, ir.NoneLayout(device=torch_device), [], [])
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.place, self.sites, self.results = (torch_device, stream), list[_Lowered](), list[_Output]()

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self.results, *self.mutation_outputs]

    def add(
        self, planned: Planned, inputs: Sequence[Any], outputs: Sequence[Tensor], sizes: Sequence[Any]
    ) -> list[Any]:
        own = {result.get_name() for result in self.results}
        self.inputs = [*self.inputs, *(tensor for tensor in inputs if tensor.get_name() not in own)]
        views = []
        for output in outputs:
            shape, strides = map(convert_shape_to_inductor, (output.shape, output.stride()))
            layout = ir.FixedLayout(output.device, output.dtype, shape, strides)
            self.results.append(_Output(layout, self))
            views.append(ir.ReinterpretView(data=ir.StorageBox(self.results[-1]), layout=layout))
        self.sites.append(lowered := _Lowered(planned, inputs, views, _simplified(sizes)))
        for tensor in {x.get_name(): x for x in inputs if x.get_name() in lowered.written}.values():
            self.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=self.place[0]), tensor, self))
        symbols = symbols_in([lowered.sizes, [_view(tensor, 0) for tensor in (*inputs, *views)]])
        self.constant_args = sorted({*self.constant_args, *symbols}, key=str)  # so that Inductor keeps them in scope
        return list(map(ir.TensorBox, views))

    def _links(self, numbers: dict[str, int], is_first: bool) -> list[Link]:
        writers, links = _writers(), list[Link]()
        for each in self.sites:
            inputs, outputs = (tuple(_view(x, numbers[x.get_name()]) for x in xs) for xs in (each.inputs, each.outputs))
            waits = is_first and not links
            names = enumerate(tensor.get_name() for tensor in each.inputs)
            settled = [at for at, name in names if not waits and writers.get(name) == (name in each.written)]
            on_gpu = each.planned.decision.resolution.device.kind != "cpu"  # on a CPU, alike layers then share a chain
            links.append(Link(each.planned.site, inputs, outputs, tuple(each.sizes), tuple(settled) * on_gpu, waits))
        return links

    def codegen(self, wrapper: Any) -> None:
        tensors: Sequence[Any] = self.inputs
        inputs = list(dict.fromkeys(tensor.get_name() for tensor in tensors))
        results = [result.get_name() for result in self.results]
        outputs = [name for name in results if name not in V.graph.removed_buffers]
        numbers = {name: number for number, name in enumerate(dict.fromkeys([*inputs, *outputs, *results]))}
        links = self._links(numbers, is_first=wrappers.is_new(V.graph, (id(wrapper), *self.place)))
        for each in self.sites:
            wrapper.make_comment(f"{wrapper.comment} tuner: {each.planned.decision.resolution.workload}")
        call = wrappers.ChainCall(links, self.constant_args, inputs, outputs, self.place[0])
        if V.graph.aot_mode and V.graph.cpp_wrapper:
            wrappers.write_packaged(wrapper, call, [_programs(each.planned, each.sizes) for each in self.sites])
        else:
            wrappers.write_call(wrapper, call)


def _writers() -> dict[str, int]:
    """For each tensor that is there before the graph starts, the number of its nodes that may write it.

    An input that Inductor may have to align is left out, since that copy can come just before its first reader.
    """
    outputs = (buffer for operation in V.graph.operations for buffer in operation.get_outputs())
    counts = Counter(name for x in outputs for name in (*x.get_mutation_names(), *x.get_inputs_that_alias_output()))
    copied = {V.graph.graph_input_names[index] for index in V.graph.inputs_to_check or ()}
    return {name: counts[name] for name in (*V.graph.graph_inputs, *V.graph.constants) if name not in copied}


def _programs(planned: Planned, sizes: Sequence[Any]) -> packaging.Programs:
    arguments = planned.site.arguments(planned.tensors, convert_shape_to_symint(sizes))
    return planned.decision.packager.programs(arguments)


def _as_it_lies(tensor: Any) -> Any:
    """The tensor as a view of memory whose layout is already settled. None if Inductor can still choose one."""
    node = tensor.data if isinstance(tensor, ir.TensorBox) else tensor
    storage = node.unwrap_view() if isinstance(node, ir.BaseView) else node
    if not ir.is_storage_and_layout(storage) or not isinstance(storage.get_layout(), ir.FixedLayout):
        return None
    try:
        return ir.ExternKernel.convert_to_reinterpret_view(node) if isinstance(node, ir.BaseView) else tensor
    except NotImplementedError:
        return None


def _is_aligned(tensor: Any, decision: Decision) -> bool:
    offset_bytes = tensor.get_layout().offset * tensor.get_dtype().itemsize
    return V.graph.sizevars.statically_known_multiple_of(offset_bytes, decision.alignment_bytes)


def _strides_to_ask_for(planned: Planned, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[Tensor]:
    """A tensor that already lies in memory is read in place if the kernels can, as a slice of joined Q, K and V is."""
    site, decision, fakes = planned.site, planned.decision, list(planned.tensors)
    for index, view in enumerate(map(_as_it_lies, tensors)):
        if view is None or list(view.get_stride()) == convert_shape_to_inductor(fakes[index].stride()):
            continue
        trial = fakes.copy()
        trial[index] = fakes[index].new_empty_strided(fakes[index].shape, convert_shape_to_symint(view.get_stride()))
        before, after = (at_example(site.arguments(each, sizes)) for each in (fakes, trial))
        is_same_workload = workload_of(site.operator, after) == workload_of(site.operator, before)
        if is_same_workload and _is_aligned(view, decision) and len(decision.calls_for(after)) >= len(decision.calls):
            fakes = trial
    if V.graph.aot_mode and decision.packager.programs(site.arguments(fakes, sizes)).why_not:
        return list(planned.tensors)
    return fakes


def _in_buffer(tensor: Any, fake: Tensor, decision: Decision) -> Any:
    """A chain is given whole buffers and views them itself, so the tensor must have its buffer's type."""
    tensor = ir.ExternKernel.realize_input(ir.ExternKernel.require_exact_strides(tensor, fake.stride()))
    # A package's table has only the sizes of the site's arguments, so where they start may depend on no other.
    moves = V.graph.aot_mode and set(symbols_in(tensor.get_layout().offset)) - set(symbols_in(Layout.of(fake)))
    if moves or V.graph.get_dtype(tensor.get_name()) != tensor.get_dtype() or not _is_aligned(tensor, decision):
        tensor = ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(tensor), fake.stride())
    return tensor


def _inputs(planned: Planned, tensors: Sequence[Any]) -> list[Any]:
    """An argument that layers share, such as a mask, is copied at most once. One that the site writes never is."""
    copies, inputs = vars(V.graph).setdefault("tuner_inputs", {}), []
    sources: Any = V.graph.current_node.args[1]
    for index, (source, tensor, fake) in enumerate(zip(sources, tensors, planned.tensors, strict=True)):
        key = source, str(fake.stride()), planned.decision.alignment_bytes
        if index in planned.site.written:
            copies[key] = ir.ExternKernel.realize_input(tensor)
            V.graph.mark_buffer_mutated(tensor.get_name())  # readers of its old value come first
        elif key not in copies or tensor.get_read_names() & V.graph.mutated_buffers:
            copies[key] = _in_buffer(tensor, fake, planned.decision)
        inputs.append(ir.InputsKernel.unwrap_storage_for_input(ir.ExternKernel.realize_input(copies[key])))
    return inputs


def _chain_for(planned: Planned, inputs: Sequence[Any]) -> ChainKernel:
    """The last node, if it is a chain that the site can join, and otherwise a new one.

    In a package, a site of dynamic sizes stands alone, so that the layers share one table of all sizes.
    """
    last = V.graph.operations[-1] if V.graph.operations else None
    place = planned.tensors[0].device, V.graph.current_node.meta.get("custom", {}).get("stream")
    written = {inputs[index].get_name() for index in planned.site.written}
    if isinstance(last, ChainKernel) and last.place == place and not any(written & x.written for x in last.sites):
        is_static = not last.constant_args and planned.decision.subgraph.is_static
        if is_static or not V.graph.aot_mode:
            return last
    return ChainKernel(*place)


@lowering.register_lowering([SITE, WRITING_SITE], type_promotion_kind=None)
def _lower(text: str, tensors: Sequence[Any], sizes: Sequence[Any], *written: Any) -> Any:
    node = V.graph.current_node
    if not (planned := node.meta.get(PLANNED)):  # the graph has been traced again since
        return lowering.fallback_handler(node.target, add_to_fallback_set=False)(text, tensors, sizes, *written)
    symbolic_sizes = convert_shape_to_symint(sizes)
    with V.graph.sizevars.shape_env.suppress_guards():
        planned = Planned(planned.site, planned.decision, _strides_to_ask_for(planned, tensors, symbolic_sizes))
        outputs = planned.site.operator.problem().allocate(*planned.site.arguments(planned.tensors, symbolic_sizes))
    inputs = _inputs(planned, tensors)
    if V.graph.fx_wrapper:
        boxes = list(map(ir.TensorBox.create, inputs))
        return lowering.fallback_handler(node.target, add_to_fallback_set=False)(text, boxes, sizes, *written)
    return _chain_for(planned, inputs).add(planned, inputs, outputs, sizes)


class _InputChecks(ir.ExternKernel):
    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        if V.graph.cpp_wrapper and not hasattr(V.graph, "parent"):  # a nested graph gets its inputs from the package
            wrappers.write_input_checks(wrapper)


@lowering.register_lowering(CHECK_INPUTS, type_promotion_kind=None)
def _lower_checks(tensor: Any) -> None:
    checks = _InputChecks(None, ir.NoneLayout(device=tensor.get_device()), [])
    checks.name = V.graph.register_buffer(checks)
    V.graph.register_operation(checks)
