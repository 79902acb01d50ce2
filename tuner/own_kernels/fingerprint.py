"""A digest of a user's code, which changes when earlier measurements stop being evidence.

It follows the names that a function reads: to the user's other functions and classes, kernels and plain constants.
Decorators, comments and line numbers do not count, so a space can grow and its trials stay.
"""

import ast
import dataclasses
import dis
import hashlib
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tuner.own_kernels.compiled import Kernel, read_source
from tuner.own_kernels.examples import is_tritons

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_SOURCE_SUFFIXES = (".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cuh", ".ptx")
_LIBRARIES = ("tuner", "search_spaces", "torch", "triton", "ray")  # wherever they are installed


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a Python module that is not installed."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if not file:
        return namespace.get("__spec__") is None
    is_installed = file.startswith(_INSTALLED) or "/site-packages/" in file or "/dist-packages/" in file
    return name.partition(".")[0] not in _LIBRARIES and file.endswith(".py") and not is_installed


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=1024)
def code_text(code: CodeType) -> str:
    """The source where it can be had, since bytecode differs between versions of Python."""
    with suppress(OSError, SyntaxError):
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name:
            definition.decorator_list = []
            return ast.unparse(definition)
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return repr([_operand(step.argval, step.opname) for step in steps if step.opname not in ("PUSH_NULL", "NOP")])


def _operand(value: Any, operation: str) -> Any:
    if "JUMP" in operation or operation == "FOR_ITER" or isinstance(value, CodeType):
        return operation
    # A method of a module is loaded in one of two ways, depending on where the module was imported.
    return operation.replace("METHOD", "ATTR"), sorted(map(repr, value)) if isinstance(value, frozenset) else value


@lru_cache(maxsize=1024)
def _names_read(code: CodeType) -> tuple[list[str], list[str]]:
    """Variables from outside, and attributes. A variable that the code assigns is state, and no constant."""
    steps = [step for part in _nested(code) for step in dis.get_instructions(part)]

    def names(*operations: str) -> set[str]:
        return {step.argval for step in steps if step.opname in operations}

    variables = (names("LOAD_GLOBAL") | set(code.co_freevars)) - names("STORE_GLOBAL", "STORE_DEREF")
    return sorted(variables), sorted(names("LOAD_ATTR", "LOAD_METHOD"))


def _package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def namespace_of(defined: type | FunctionType) -> dict[str, Any]:
    return getattr(sys.modules.get(defined.__module__), "__dict__", {"__spec__": "unknown"})


def _members(kind: type) -> Iterator[Any]:
    """A class's methods and named constants. The methods that a dataclass is given differ between Pythons."""
    for name, member in vars(kind).items():
        if dataclasses.is_dataclass(kind) and name.startswith("__") and name not in ("__call__", "__post_init__"):
            continue
        if isinstance(member, property | cached_property):
            yield member.fget if isinstance(member, property) else member.func
        elif name.isupper() or callable(member) or isinstance(member, classmethod):
            yield getattr(member, "__func__", member)


def _values_read(function: FunctionType, is_followed: Callable[[dict[str, Any]], bool]) -> Iterator[Any]:
    variables, attributes = _names_read(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for name in variables:
        with suppress(ValueError):  # a cell that is still empty
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name)
            if isinstance(value, ModuleType):
                yield from (vars(value).get(attribute) for attribute in attributes if is_followed(vars(value)))
            else:
                yield value


class SourceFingerprint:
    """The parts of a user's code that can be reached from some values. `parameters` are the space's names."""

    def __init__(self, roots: Iterable[Any], parameters: Iterable[str] = ()) -> None:
        self._lower_case = {name for name in parameters if name != name.upper()}
        self._parts: list[object] = []
        self._seen: set[int] = set()
        self._packages: set[str] = set()  # of the roots; these are the user's code even if they are installed
        self.uses_triton = False
        for root in roots:
            self._visit(root, is_root=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self._parts).encode()).hexdigest()

    def _is_followed(self, namespace: dict[str, Any]) -> bool:
        return is_users(namespace) or _package_of(namespace) in self._packages

    def _visit(self, value: Any, is_root: bool = False) -> None:
        if isinstance(value, str | Path):
            self._visit_text(str(value))
        elif isinstance(value, int | float):
            self._parts.append(value)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            self._visit_object(value, is_root)

    def _visit_text(self, text: str) -> None:
        if text.endswith(_SOURCE_SUFFIXES) and "\n" not in text and Path(text).is_file():
            self._parts.append(read_source(text))
        elif not text.startswith("/") or "\n" in text:  # other paths differ between machines, and are not code
            self._parts.append(text)

    def _visit_object(self, value: Any, is_root: bool) -> None:
        if isinstance(value, Kernel):
            self._parts += value.files, value.function, value.defines
            # Records from before such macros were defined timed the source's own defaults, and must be stale.
            self._parts += sorted(self._lower_case & value.macros.tested)
        elif isinstance(value, FunctionType) and (is_root or self._is_followed(value.__globals__)):
            self._packages |= {_package_of(value.__globals__)} - {*_LIBRARIES, *sys.stdlib_module_names}
            self._parts.append(code_text(value.__code__))
            self._visit(tuple(_values_read(value, self._is_followed)))
        elif isinstance(value, partial):
            self._visit((value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__))
        elif isinstance(value, type):
            followed = (kind for kind in value.__mro__ if self._is_followed(namespace_of(kind)))
            self._visit(tuple(member for kind in followed for member in _members(kind)))
        elif isinstance(value, list | dict):  # what they hold may be state, so only code counts
            self._visit(tuple(filter(callable, value.values() if isinstance(value, dict) else value)))
        elif is_tritons(value):
            held = getattr(value, "__dict__", {})  # a kernel's function, a constexpr's value, or heuristics
            self.uses_triton |= "fn" in held
            self._visit(held.get("fn"), is_root)
            self._visit((held.get("value"), held.get("values")))
        else:
            self._visit(type(value))
        if callable(value) and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")):
            self._visit(wrapped, is_root)
