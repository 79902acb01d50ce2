"""A model with its example inputs, which can be compiled and run many times without leaving a trace."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tuner.backends.discovery import resolve_kind
from tuner.errors import BadInputError
from tuner.models.copying import copy_around_tensors, tensors_in
from tuner.models.generation import Generation, is_generate
from tuner.models.inputs import Inputs, read_examples
from tuner.models.parts import Survey, many_compiles
from tuner.models.recipe import Model, Recipe
from tuner.models.state import Journal, journal
from tuner.torch_internals.core import (
    COMPILED_CALL,
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from tuner.torch_internals.dynamo import (
    pgo,
    register_bytecode_hook,
    reset_code,
    uncompiled,
    wrap_inline,
)

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


def _fake(tensor: Tensor, device_kind: str) -> Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device_kind)
    vars(fake).update({name: mark for name, mark in vars(tensor).items() if "dynamo" in name})  # from mark_dynamic
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


@contextmanager
def _private_compiles() -> Iterator[None]:
    """Dynamo would count our compiles against the caller's limit, and take our sizes as a sign of dynamic ones."""
    # All of torch's own modules share this frame, which Dynamo skips for good once one of them cannot be traced.
    compiled: list[CodeType] = [wrap_inline(len).__code__]
    try:
        with register_bytecode_hook(lambda code, _: compiled.append(code)), many_compiles():
            yield
    finally:
        for code in compiled:
            reset_code(code)
            pgo.get_code_state().pop(pgo.CodeId.make(code), None)


@contextmanager
def _failures_ignored() -> Iterator[None]:
    """Some eager code needs values, or refuses a type on fake tensors, where the code that is compiled does not."""
    with suppress(RuntimeError), patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True):
        yield


def _module_of(model: Model) -> Any:
    return model.module if isinstance(model, Generation) else model


@dataclass(frozen=True)
class Example:
    model: Model
    calls: Sequence[Inputs]
    changes: Journal
    recipe: Recipe = field(default_factory=Recipe)

    @property
    def name(self) -> str:
        module = _module_of(self.model)
        return getattr(module, "__name__", type(module).__name__)

    def describe(self, steps_timed: float) -> str:
        shapes = "; ".join(map(str, self.calls))
        return f"{shapes}, {self.model.steps.describe(steps_timed)}" if isinstance(self.model, Generation) else shapes

    def compiled(self, backend: Callable[..., Any]) -> Model:
        return self.recipe.compile(self.model, backend, {})

    def prepare(self, variant: Model, index: int = 0) -> Callable[[], Any]:
        """A call on the inputs and the state as they first were: a model may write to them, or add to a cache."""
        self.changes.rewind()
        call = self.calls[index]
        args, kwargs = copy_around_tensors((call.args, call.kwargs), lambda tensor: tensor)
        return partial(variant, *args, **kwargs)

    def run_eagerly(self) -> None:
        """Lets the journal see what each call changes."""
        self.changes.learn(partial(self.prepare, self.model), _module_of(self.model))
        for index in range(1, len(self.calls)):
            self.changes.watch(self.prepare(self.model, index))


def is_on_meta(*values: Any) -> bool:
    return any(tensor.is_meta for tensor in tensors_in(values))


@contextmanager
def running_calls(model: Model, calls: Sequence[Inputs], dynamic: bool, device: str = "auto") -> Iterator[Example]:
    """Yields the example once the model has run, and so has made whatever it makes on its first call.

    A model on the meta device is replaced by a copy with fake tensors, which take the code paths of `device`.
    """
    if not callable(model):
        raise BadInputError(f"the model must be a torch.nn.Module or a function, not {type(model).__name__}")
    model = uncompiled(model)
    on_meta = is_on_meta(model, [(call.args, call.kwargs) for call in calls])
    with ExitStack() as stack:
        owner = model.__self__ if is_generate(model) else model
        if getattr(owner, COMPILED_CALL, None):  # set by model.compile()
            stack.enter_context(patch.object(owner, COMPILED_CALL, None))
        if is_generate(model) or (isinstance(model, nn.Module) and not model.training):
            stack.enter_context(torch.no_grad())
        changes = stack.enter_context(journal())
        if on_meta:
            fake = partial(_fake, device_kind=resolve_kind(device))
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            model, calls = copy_around_tensors((model, calls), fake)
        model = Generation(model.__self__, on_meta) if is_generate(model) else model
        example, survey = Example(model, calls, changes), Survey(model)
        with _failures_ignored() if on_meta else nullcontext(), survey.watching():
            example.run_eagerly()
        stack.enter_context(_private_compiles())
        yield replace(example, recipe=Recipe.of(survey, calls, dynamic, changes.advances))


def running(
    model: Model, inputs: Any, kwargs: Mapping[str, Any] | None = None, examples: Sequence[Any] | None = None
) -> AbstractContextManager[Example]:
    """As `running_calls`, for inputs as a user gives them."""
    calls = read_examples(inputs, kwargs, examples)
    return running_calls(model, calls, dynamic=len(calls) > 1 or bool(calls[0].spans))
