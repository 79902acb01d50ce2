"""Lowers a site to a node of Inductor's, which the wrapper then calls directly. Importing this registers it."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, cast

import sympy
from torch import Tensor

from tuner.backends.cpu.launch import NativeCall
from tuner.compiler import wrappers
from tuner.compiler.planning import Decision
from tuner.compiler.sites import at_example
from tuner.problem import dtype_name
from tuner.runtime.dispatch import workload_of
from tuner.runtime.library import SITE, SITE_WITH_ONE_OUTPUT
from tuner.runtime.site import Site, as_text, site
from tuner.torch_internals.inductor import V, convert_shape_to_inductor, convert_shape_to_symint, ir, lowering

PLANNED = "tuner_planned"  # the key of a `Planned` in the `meta` of a site's node


@dataclass(frozen=True)
class Planned:
    tensors: Sequence[Tensor]  # fake, with strides that the site's kernels are known to take
    decision: Decision | None

    def __deepcopy__(self, memo: Any) -> "Planned":
        return self


class _Geometry:
    """Writes the layouts of a call as `runtime.direct` reads them, and collects the sizes that are not constant."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], scalars: Sequence[Any]) -> None:
        self.sizes: list[sympy.Expr] = []
        parts = {
            "device": str(inputs[0].device),  # so that two devices never share a site
            "inputs": list(map(self._layout, inputs)),
            "outputs": list(map(self._layout, outputs)),
            "scalars": self._numbers(scalars),
        }
        self.text = as_text({**parts, "sizes": len(self.sizes)})

    def _numbers(self, values: Sequence[Any]) -> list[Any]:
        values = [V.graph.sizevars.simplify(sympy.sympify(value)) for value in values]
        self.sizes += [value for value in dict.fromkeys(values) if value.free_symbols and value not in self.sizes]
        return [[self.sizes.index(value)] if value.free_symbols else int(value) for value in values]

    def _layout(self, layout: ir.Layout) -> list[Any]:
        shape, strides, (offset,) = map(self._numbers, (layout.size, layout.stride, [layout.offset]))
        return [dtype_name(layout.dtype), shape, strides, offset]


def _layout_of(tensor: Tensor) -> ir.FixedLayout:
    shape, strides = map(convert_shape_to_inductor, (tensor.shape, tensor.stride()))
    return ir.FixedLayout(tensor.device, tensor.dtype, shape, strides)


class NativeKernel(ir.ExternKernelOut):
    """Writes one output as its own buffer, and any others by mutation. Inductor allocates and reuses them all."""

    def __init__(self, text: str, inputs: Sequence[Any], outputs: Sequence[Tensor], own: int, scalars: Any) -> None:
        layouts = list(map(_layout_of, outputs))
        others = [
            lowering.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)
            for layout in layouts[:own] + layouts[own + 1 :]
        ]
        geometry = _Geometry([tensor.get_layout() for tensor in inputs], layouts, scalars)
        # Inductor reuses a flat buffer for any other of its length with no new view, which would cost a microsecond.
        layout = layouts[own]
        flat = ir.FixedLayout(layout.device, layout.dtype, [sympy.expand(layout.storage_size())], [sympy.S.One])
        super().__init__(flat, [*inputs, *others], geometry.sizes)
        result = ir.TensorBox(ir.ReinterpretView(data=ir.StorageBox(self), layout=layout))
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=x.get_device()), x, self) for x in others]
        self.results = [*others[:own], result, *others[own:]]
        self.text, self.geometry, self.own, self.input_count = text, geometry, own, len(inputs)
        self.label = ""
        self.packaged: NativeCall | None = None  # under AOTInductor, the call that is compiled in

    def codegen(self, wrapper: Any) -> None:
        inputs: Sequence[Any] = self.inputs
        names = [tensor.get_name() for tensor in inputs]
        names.insert(self.input_count + self.own, self.get_name())
        wrapper.make_comment(f"{wrapper.comment} tuner: {self.label}")
        if self.packaged:
            offsets = [int(x.get_layout().offset) * x.get_dtype().itemsize for x in inputs[: self.input_count]]
            wrappers.write_packaged_call(wrapper, self.packaged, site(self.text), names, offsets)
        else:
            wrappers.write_native_call(wrapper, self.text, self.geometry.text, names, self.geometry.sizes)


class BoundKernel(ir.ExternKernel):
    """Calls a kernel through Python, as on a GPU. The call allocates its outputs."""

    def __init__(self, text: str, inputs: Sequence[Any], outputs: Sequence[Tensor], scalars: Any) -> None:
        geometry = _Geometry([tensor.get_layout() for tensor in inputs], [], scalars)
        layout = ir.MultiOutputLayout(device=outputs[0].device)
        super().__init__(None, layout, self.unwrap_storage(inputs), geometry.sizes)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.outputs = [ir.MultiOutput(_layout_of(x), self, [(list, index)]) for index, x in enumerate(outputs)]
        self.results = list(map(ir.TensorBox.create, self.outputs))
        self.text, self.geometry, self.label = text, geometry, ""

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        inputs: Sequence[Any] = self.inputs
        views = [tensor.codegen_reference() for tensor in inputs]
        wrapper.make_comment(f"{wrapper.comment} tuner: {self.label}")
        wrappers.write_bound_call(wrapper, self.text, self.geometry.text, self.get_name(), views, self.geometry.sizes)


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


def _fake_of(tensor: Any, like: Tensor) -> Tensor:
    return like.new_empty_strided(like.shape, convert_shape_to_symint(tensor.get_stride()))


def _in_buffer(tensor: Any, fake: Tensor) -> Any:
    """A native site is given whole buffers and views them itself, so the tensor must have its buffer's type."""
    tensor = ir.ExternKernel.realize_input(tensor)
    if V.graph.get_dtype(tensor.get_name()) == tensor.get_dtype():
        return tensor
    copy = ir.ExternKernel.require_exact_strides(ir.ExternKernel.copy_input(tensor), fake.stride())
    return ir.ExternKernel.realize_input(copy)


def _strides_to_ask_for(at: Site, tensors: Sequence[Any], planned: Planned, sizes: Sequence[Any]) -> list[Tensor]:
    """A tensor that already lies in memory is read in place if the kernels can, as a slice of joined Q, K and V is."""
    fakes, decision = list(planned.tensors), planned.decision
    for index, view in enumerate(map(_as_it_lies, tensors)):
        if not decision or view is None or list(view.get_stride()) == convert_shape_to_inductor(fakes[index].stride()):
            continue
        trial = [*fakes[:index], _fake_of(view, fakes[index]), *fakes[index + 1 :]]
        before, after = (at_example(at.arguments(each, sizes)) for each in (fakes, trial))
        is_same_workload = workload_of(at.operator, after) == workload_of(at.operator, before)
        if is_same_workload and len(decision.calls_for(after)) >= len(decision.calls):
            fakes = trial
    return fakes


def _through_dispatcher(*arguments: Any) -> Any:
    if len(V.graph.current_node.meta["val"]) > 1:
        return lowering.fallback_handler(SITE, add_to_fallback_set=False)(*arguments)
    return [lowering.fallback_handler(SITE_WITH_ONE_OUTPUT, add_to_fallback_set=False)(*arguments)]


@lowering.register_lowering(SITE, type_promotion_kind=None)
def _lower(text: str, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
    node, at = V.graph.current_node, site(text)
    if not (planned := node.meta.get(PLANNED)):  # the graph has been traced again since
        return _through_dispatcher(text, tensors, scalars)
    sizes, decision = convert_shape_to_symint(scalars), planned.decision
    with V.graph.sizevars.shape_env.suppress_guards():
        fakes = _strides_to_ask_for(at, tensors, planned, sizes)
        arguments = at.arguments(fakes, sizes)
        outputs = at.operator.problem().allocate(*arguments)
    tensors = [ir.ExternKernel.require_exact_strides(x, fake.stride()) for x, fake in zip(tensors, fakes, strict=True)]
    if V.graph.fx_wrapper or not decision or (V.graph.cpp_wrapper and not decision.is_native):
        return _through_dispatcher(text, tensors, scalars)
    inputs = list(map(_in_buffer, tensors, fakes))
    kernel: NativeKernel | BoundKernel
    if decision.is_native:
        used = min((cast(int, user.args[1]) for user in node.users if user.target is getitem), default=0)
        kernel = NativeKernel(text, inputs, outputs, used, scalars)  # Inductor would not allocate an unused buffer
        kernel.packaged = decision.calls_for(at_example(arguments))[0] if V.graph.aot_mode else None
    else:
        kernel = BoundKernel(text, inputs, outputs, scalars)
    kernel.label = decision.resolution.workload.text
    return kernel.results
