"""Carries a user's code to workers that may be unable to import it."""

import functools
import inspect
import io
import linecache
import os
import pickle
import sys
import textwrap
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from tuner.errors import BadInputError
from tuner.own_kernels.fingerprint import is_users
from tuner.support.files import fork_safe_lock
from tuner.torch_internals.core import DYNAMOS_GLOBALS

Contents = TypeVar("Contents")
_CACHED_FUNCTION = type(functools.cache(len))
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_JIT_DECORATORS = {
    "JITFunction": "triton:jit",
    "InterpretedFunction": "triton:jit",
    "ConstexprFunction": "triton:constexpr_function",
    "GluonJITFunction": "triton.experimental.gluon:jit",
}
_registry_lock = fork_safe_lock()  # cloudpickle's list of modules to send by value is the whole process's


def _jit_again(decorator: str, function: FunctionType, lines: list[str], options: dict[str, Any]) -> Any:
    """Triton compiles from source text, and the worker may lack the file."""
    code = function.__code__
    name = f"{code.co_filename}#{function.__qualname__}"
    linecache.cache[name] = (0, None, ["\n"] * (code.co_firstlineno - 1) + lines, name)
    function.__code__ = code.replace(co_filename=name)
    return resolve_name(decorator)(function, **options)


def _reduce_jit(kernel: Any) -> tuple[Any, ...]:
    """Triton's functions hold locks and compiled code, so each is sent as its source and decorated again."""
    options = {name: value for name, value in getattr(kernel, "kwargs", vars(kernel)).items() if name in _JIT_OPTIONS}
    lines = textwrap.dedent(inspect.getsource(kernel.fn)).splitlines(keepends=True)
    return _jit_again, (_JIT_DECORATORS[type(kernel).__name__], kernel.fn, lines, options)


def _reduce_module(module: ModuleType) -> tuple[Any, ...]:
    """Dynamo leaves its graphs, with their loaded kernels, among the globals of each function that it has compiled."""
    state = {name: value for name, value in vars(module).items() if not name.startswith(DYNAMOS_GLOBALS)}
    return ModuleType, (module.__name__,), state


def _pack(contents: object) -> bytes:
    from ray import cloudpickle

    by_value: set[ModuleType] = set()
    already = cloudpickle.list_registry_pickle_by_value()

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, _CACHED_FUNCTION):
                return functools.cache, (value.__wrapped__,)
            if type(value).__name__ in _JIT_DECORATORS:
                return _reduce_jit(value)
            module = sys.modules.get(value.__module__) if isinstance(value, FunctionType | type) else value
            if (
                isinstance(module, ModuleType)
                and module.__name__ in sys.modules.keys() - already
                and is_users(vars(module))
            ):
                cloudpickle.register_pickle_by_value(module)
                by_value.add(module)
                if value is module:
                    return _reduce_module(module)
            return super().reducer_override(value)

    packed = io.BytesIO()
    try:
        Pickler(packed).dump(contents)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise BadInputError(
            f"cannot send the function to a worker: {cause}; make such objects in a function under functools.cache"
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return packed.getvalue()


class PickledCode(Generic[Contents]):
    """A user's code. Once sealed, it pickles as plain bytes, which are opened only where they are needed."""

    def __init__(self, contents: Contents) -> None:
        self._opened: list[Contents] = [contents]
        self._packed = b""
        self._environment: dict[str, str] = {}

    def seal(self) -> None:
        with _registry_lock:
            self._packed = _pack(self.contents)
        self._environment = {name: value for name, value in os.environ.items() if name.startswith("TRITON_")}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": []}

    def fresh_copy(self) -> Contents:
        os.environ.update(self._environment)  # Triton reads them on import
        return pickle.loads(self._packed)

    @property
    def contents(self) -> Contents:
        if not self._opened:
            self._opened.append(self.fresh_copy())
        return self._opened[0]
