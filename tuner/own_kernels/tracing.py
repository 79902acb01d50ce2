"""Own kernels under torch.compile.

A call is normally a graph break, which works for any function. Where breaks are forbidden, it becomes one opaque
operator, and the record is still looked up each time that the operator runs.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tuner.errors import TunerError, TunerWarning
from tuner.torch_internals.core import (
    disable_dynamo,
    disable_functional_mode,
    is_fake,
    mark_result_constant,
    nonstrict_trace,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

Function = TypeVar("Function", bound=Callable[..., Any])
# While a function runs on fake tensors, kernels are not launched, and note themselves in this list.
skipped_launches: ContextVar[list[object] | None] = ContextVar("skipped_launches", default=None)
_LIBRARY = torch.library.Library("tuner", "FRAGMENT")
_NUMBERS = itertools.count()
_owners: WeakValueDictionary[str, Any] = WeakValueDictionary()
_calls: dict[str, "_OpaqueCall"] = {}
_constants: list[Any] = []  # arguments that no graph can hold, such as None and functions; Dynamo guards them
_GRAPH_TYPES = (Tensor, int, float, str, torch.dtype, torch.device)


class Traceable(Protocol):
    def run_eagerly(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def run_on_fakes(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns tensors of the shapes, strides and types that `run_eagerly` would."""

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]: ...


def is_skipped(kernel: object) -> bool:
    """Whether the kernel's tensors are fake, so that it must not be launched."""
    if (skipped := skipped_launches.get()) is not None:
        skipped.append(kernel)
    return skipped is not None


def register(owner: Traceable) -> str:
    """A graph cannot hold the owner itself, so it holds this handle. Dynamo would make a number dynamic."""
    _owners[handle := str(next(_NUMBERS))] = owner
    return handle


def owner_of(handle: str) -> Any:
    return _owners[handle]


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    mark_result_constant(function)
    return function


@at_trace_time
def breaks_are_forbidden() -> bool:
    from tuner.torch_internals.dynamo import forbids_graph_breaks

    return forbids_graph_breaks()


@disable_dynamo
def outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@at_trace_time
def _kept(value: Any) -> int:
    _constants.append(value)
    return len(_constants) - 1


def in_the_graph(handle: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function, and leaves `_trace` to the tracer after it."""
    leaves, layout = tree_flatten((args, kwargs))
    objects = {at: 0 + _kept(leaf) for at, leaf in enumerate(leaves) if not isinstance(leaf, _GRAPH_TYPES)}
    # Adding 0 has made each a plain constant, which Dynamo can flatten.
    plain = tree_unflatten([0 if at in objects else leaf for at, leaf in enumerate(leaves)], layout)
    result = nonstrict_trace(_trace)(handle, plain, objects)
    leaves, layout = tree_flatten(result, is_leaf=lambda node: type(node) is tuple and not node)
    return tree_unflatten([None if type(leaf) is tuple else leaf for leaf in leaves], layout)


class _NoData(TorchFunctionMode):
    """A fake tensor's address is null, and foreign code that was handed it would crash the process."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr:
            raise TunerError("it takes a tensor's address")
        return func(*args, **(kwargs or {}))


@dataclass
class _OpaqueCall:
    """The operator takes the tensors and the symbolic sizes among a call's leaves. This holds all the rest."""

    owner: Traceable
    layout: Any
    constants: list[Any]
    positions: list[int]  # among the leaves: of the written tensors, the other tensors, and the sizes
    dtypes: list[torch.dtype] = field(default_factory=list)  # of the operator's outputs
    launches: list[object] = field(default_factory=list)

    def run(self, method: Callable[..., Any], values: Sequence[Any]) -> Any:
        leaves = self.constants.copy()
        for position, value in zip(self.positions, values, strict=True):
            leaves[position] = value
        args, kwargs = tree_unflatten(leaves, self.layout)
        return method(*args, **kwargs)

    def run_on_fakes(self, values: Sequence[Any]) -> Any:
        token = skipped_launches.set(self.launches)
        try:
            with _NoData():
                return self.run(self.owner.run_on_fakes, values)
        finally:
            skipped_launches.reset(token)


def _new_tensors(result: Any, values: Sequence[Any]) -> list[Tensor]:
    """The result's tensors, but for arguments that it returns as they are."""
    return [x for x in tree_leaves(result) if isinstance(x, Tensor) and not any(x is value for value in values)]


def _perform(is_fake: bool, name: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> Any:
    call, values = _calls[name], [*written, *read, *sizes]
    result = call.run_on_fakes(values) if is_fake else call.run(call.owner.run_eagerly, values)
    outputs: list[Tensor] = []
    for tensor in _new_tensors(result, values):  # an operator's outputs may share memory with nothing
        is_shared = any(tensor.untyped_storage() is other.untyped_storage() for other in (*written, *read, *outputs))
        outputs.append(tensor.clone() if is_shared or tensor.storage_offset() else tensor)
    if (dtypes := [tensor.dtype for tensor in outputs]) != call.dtypes:
        raise TunerError(f"an own kernel returned {dtypes}, but its graph was compiled for {call.dtypes}")
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


@cache
def _operator(outputs: int, writes: bool) -> Any:
    """Torch cannot functionalise an operator that both writes arguments and returns a list, so each count has one."""
    name, returns = f"own_kernel_{outputs}{'_in_place' * writes}", ", ".join(["Tensor"] * outputs)
    schema = f"{name}(str name, Tensor{'(a!)' * writes}[] written, Tensor[] read, SymInt[] sizes) -> ({returns})"
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, partial(_perform, False), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuner::{name}", partial(_perform, True), lib=_LIBRARY)
    return getattr(torch.ops.tuner, name).default


def _trace(*arguments: Any) -> Any:
    """A graph cannot return None, so an empty tuple stands for it."""
    try:
        return tree_map(lambda leaf: () if leaf is None else leaf, _traced_call(*arguments))
    except TunerError as error:  # Dynamo reports any failure here as an unsupported output
        warnings.warn(str(error), TunerWarning, stacklevel=2)
        raise


def _traced_call(handle: str, plain: tuple[Sequence[Any], dict[str, Any]], objects: dict[int, int]) -> Any:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    owner, (leaves, layout) = _owners[handle], tree_flatten(plain)
    leaves = [_constants[objects[at]] if at in objects else leaf for at, leaf in enumerate(leaves)]
    leaves = [float(leaf) if isinstance(leaf, torch.SymFloat) else leaf for leaf in leaves]
    args, kwargs = tree_unflatten(leaves, layout)
    if not any(
        isinstance(leaf, Tensor) and is_fake(leaf) for leaf in leaves
    ):  # a back end that runs the graph as it is
        return owner.run_eagerly(*args, **kwargs)

    changed = set(map(id, owner.written(args, kwargs)))
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    written, read = ([at for at in tensors if (id(leaves[at]) in changed) == wanted] for wanted in (True, False))
    sizes = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.SymInt)]
    positions = written + read + sizes
    call = _OpaqueCall(owner, layout, [None if at in positions else x for at, x in enumerate(leaves)], positions)

    with disable_proxy_modes_tracing(), disable_functional_mode():
        stand_ins = [_stand_in(leaves[at]) for at in positions]
        results, result_layout = tree_flatten(call.run_on_fakes(stand_ins))
    made = _new_tensors(results, stand_ins)
    if any(tensor.requires_grad for tensor in made):  # torch's own operators made it, and know their gradients
        if call.launches:
            raise TunerError("a kernel has no gradient: call its function under no_grad, or in an autograd.Function")
        return owner.run_on_fakes(*args, **kwargs)
    if others := [leaf for leaf in results if not isinstance(leaf, Tensor | None)]:
        raise TunerError(f"inside a graph, an own kernel may return only tensors, not {type(others[0]).__name__}")

    # Inductor's cache knows the operator only by its arguments, so the name must tell what it returns.
    name = f"{len(_calls)}: {[(x.dtype, tuple(x.shape), x.stride()) for x in made]}"
    _calls[name], call.dtypes = call, [tensor.dtype for tensor in made]
    with torch.no_grad():
        outputs = _operator(len(made), bool(written))(
            name, *([leaves[at] for at in group] for group in (written, read, sizes))
        )
    real = dict(zip(map(id, stand_ins), (leaves[at] for at in positions), strict=True))
    fresh = iter(tree_leaves(outputs))
    results = [None if x is None else real[id(x)] if id(x) in real else next(fresh) for x in results]
    return tree_unflatten(results, result_layout)


def _stand_in(value: Any) -> Any:
    """A fake tensor like this one, which can be written and used without leaving a trace in the graph."""
    if not isinstance(value, Tensor):
        return value
    tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return tensor.requires_grad_().clone() if value.requires_grad and torch.is_grad_enabled() else tensor
