"""A model with its example inputs, which can be compiled and run many times without leaving a trace."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import pgo
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule, reset_code
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tuner.backends.discovery import resolve_kind
from tuner.compiler.state import Journal, journal
from tuner.errors import BadInputError

Model = Callable[..., Any]
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_MOST_COMPILES = 256  # of one function; each variant of a model counts


class _Copying(TorchFunctionMode):
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._convert(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _weights(model: object) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []


def _copy_around_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy of the Python objects, with `convert` in place of a copy of each tensor."""
    leaves = tree_leaves(value)
    parameters = [x for leaf in leaves for x in (leaf, *_weights(leaf)) if isinstance(x, nn.Parameter)]
    converted = {id(parameter): convert(parameter) for parameter in parameters}  # the mode does not see these
    with _Copying(convert):
        return copy.deepcopy(value, converted)


def _fake(tensor: Tensor, device_kind: str) -> Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device_kind)
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


@contextmanager
def _private_compiles() -> Iterator[None]:
    """Dynamo would count our compiles against the caller's limit, and take our sizes as a sign of dynamic ones."""
    compiled: list[CodeType] = []
    limits = {"recompile_limit": _MOST_COMPILES, "accumulated_recompile_limit": _MOST_COMPILES**2}
    try:
        with register_bytecode_hook(lambda code, _: compiled.append(code)), torch._dynamo.config.patch(limits):
            yield
    finally:
        for code in compiled:
            reset_code(code)
            pgo.get_code_state().pop(pgo.CodeId.make(code), None)


@dataclass(frozen=True)
class Example:
    model: Model
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    changes: Journal

    def compiled(self, backend: Callable[..., Any]) -> Model:
        return torch.compile(self.model, backend=backend, dynamic=False)

    def prepare(self, variant: Model) -> Callable[[], Any]:
        """A call on the inputs and the state as they first were: a model may write to them, or add to a cache."""
        self.changes.rewind()
        args, kwargs = _copy_around_tensors((self.args, self.kwargs), lambda tensor: tensor)
        return partial(variant, *args, **kwargs)


def split_inputs(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping) and kwargs is None:
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(kwargs or {})


def is_on_meta(*values: Any) -> bool:
    tensors = [x for leaf in tree_leaves(values) for x in (leaf, *_weights(leaf)) if isinstance(x, Tensor)]
    return any(tensor.is_meta for tensor in tensors)


@contextmanager
def running(model: Model, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> Iterator[Example]:
    """The model has run, and so has made whatever it makes on its first call.

    On the meta device it is replaced by a copy with fake tensors, which take the code paths of a real device.
    """
    if not callable(model):
        raise BadInputError(f"the model must be a torch.nn.Module or a function, not {type(model).__name__}")
    model = model._orig_mod if isinstance(model, OptimizedModule) else model
    args, named = split_inputs(inputs, kwargs)
    with ExitStack() as stack:
        if isinstance(model, nn.Module) and not model.training:
            stack.enter_context(torch.no_grad())
        changes = stack.enter_context(journal())
        if is_on_meta(model, args, named):
            fake = partial(_fake, device_kind=resolve_kind())
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            model, args, named = _copy_around_tensors((model, args, named), fake)
            example = Example(model, args, named, changes)
            with suppress(*NEEDS_VALUES):  # models skip many such checks once they are being compiled
                changes.settle(partial(example.prepare, model), model)
        else:
            example = Example(model, args, named, changes)
            changes.settle(partial(example.prepare, model), model)
        stack.enter_context(_private_compiles())
        yield example
