"""Finds the modules that a pipeline or `generate` calls, such as an encoder, and runs each of them compiled."""

import inspect
import threading
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tuner.models.generation import Generation
from tuner.models.heavy import heavy_operator
from tuner.torch_internals.core import TorchDispatchMode
from tuner.torch_internals.dynamo import dynamo_config

_MOST_COMPILES = 256  # of one function, which all of transformers' models share, as do a model's variants
_MOST_OUTSIDE = 0.05  # of a pipeline's FLOPs
_locks = weakref.WeakKeyDictionary[nn.Module, Any]()  # held while a module has stand-ins


def _is_generating(module: nn.Module) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "generate")
    return any(frame.f_locals.get("self") is module for frame in frames)


class Survey(TorchDispatchMode):
    """Notes where an eager run does its arithmetic. A part is a module that no other module called."""

    supports_higher_order_operators = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._running: list[nn.Module] = []
        self._flops: Counter[nn.Module | None] = Counter()  # None for those outside any module
        self.extents: defaultdict[nn.Module, set[Any]] = defaultdict(set)  # of the caches of the parts that generate
        self.uses_gpu = self.uses_gradients = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if heavy := heavy_operator(func, args, result):
            self._flops[self._running[0] if self._running else None] += round(heavy.flops)
            operands = [each for each in args if isinstance(each, Tensor)]
            self.uses_gpu |= any(each.is_cuda for each in operands)
            self.uses_gradients |= torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        return result

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._running.append(module)

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._running.pop()
        if not self._running and hasattr(module, "generation_config") and _is_generating(module):
            from tuner.models import decoding, static_cache  # these import transformers

            extents, name = self.extents[module], decoding.cache_name(output)
            if name and decoding.takes_a_static_cache(module) and (extent := static_cache.extent_of(output[name])):
                left_out = self._model.steps.left_out if isinstance(self._model, Generation) else 0
                extents.add(extent._replace(tokens=extent.tokens + left_out))

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
            self,
        ):
            yield

    @property
    def parts(self) -> list[nn.Module]:
        """Empty where the model is better compiled as a whole, as a module and most functions are."""
        model, parts = self._model, [part for part in self._flops if part is not None]
        if isinstance(model, Generation):
            return list(dict.fromkeys([model.module, *parts]))
        is_function = inspect.isfunction(model.func if isinstance(model, partial) else model)
        is_pipeline = not is_function and self._flops[None] <= _MOST_OUTSIDE * self._flops.total()
        is_module = isinstance(model, nn.Module) or getattr(model, "__name__", "") == "forward"
        return parts if (self.extents or is_pipeline) and not is_module else []


def many_compiles() -> Any:
    return dynamo_config.patch(recompile_limit=_MOST_COMPILES, accumulated_recompile_limit=_MOST_COMPILES**2)


class StandIn(NamedTuple):
    module: nn.Module
    name: str  # of the attribute that it replaces
    call: Callable[..., Any]
    usual: Callable[..., Any]  # what other threads get meanwhile


def in_parts(run: Callable[..., Any], stand_ins: Sequence[StandIn]) -> Callable[..., Any]:
    """`run`, with the stand-ins in place during each call.

    Calls take turns, since they share a cache. So do the compiled forms of one module, which replace the same names.
    """
    modules = sorted({each.module for each in stand_ins}, key=id)  # in one order, so that no two calls deadlock
    locks = [_locks.setdefault(module, threading.Lock()) for module in modules]

    def dispatch(stand_in: StandIn, thread: int, /, *args: Any, **kwargs: Any) -> Any:
        return (stand_in.call if threading.get_ident() == thread else stand_in.usual)(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        with ExitStack() as stack:
            for context in (*locks, many_compiles()):
                stack.enter_context(context)
            for each in stand_ins:
                stack.enter_context(patch.object(each.module, each.name, partial(dispatch, each, thread)))
            return run(*args, **kwargs)

    return call
