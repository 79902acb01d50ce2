"""The kinds of field that a workload has: how each is read from text and written back."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

MAX_SIZE = 2**31 - 1  # kernels take each size as a 32-bit integer
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
TYPE_BITS = {name: 8 * size for name, size in DTYPE_BYTES.items()} | {"int8": 8, "float8": 8, "int4": 4}
_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp8", "e4m3", "float8_e4m3fn"), "float8"),
}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
SYNONYMS = _DTYPE_ALIASES | {word: str(flag).lower() for word, flag in _FLAGS.items()}  # each with how it is written


@dataclass(frozen=True)
class Field:
    """`read` raises ValueError with what it expected. A field with no default is required.

    A callable default is computed from the fields before it, and from those that were stated.
    An extension changes what a kernel computes, so only templates that list it take workloads that set it.
    """

    name: str
    read: Callable[[str], Any] = str
    default: Any = None
    extension: bool = False

    def default_given(self, earlier: Mapping[str, Any]) -> Any:
        return self.default(earlier) if callable(self.default) else self.default


def write(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return str(value[0]) if len(set(value)) == 1 else "x".join(map(str, value))
    return str(value)


def _whole_number(text: str, least: int) -> int:
    # Spreadsheets write 1024 as 1024.0. Three zeros are refused: 1.000 may mean a thousand.
    match = re.fullmatch(r"\+?([0-9]{1,18})(\.00?)?", text)
    if not match or not least <= int(match[1]) <= MAX_SIZE:
        raise ValueError(f"a whole number from {least} to {MAX_SIZE}")
    return int(match[1])


def read_size(text: str) -> int:
    return _whole_number(text, 1)


def read_count(text: str) -> int:
    return _whole_number(text, 0)


def read_flag(text: str) -> bool:
    word = re.sub(r"(?<=[01])\.00?$", "", text.lower())
    if word not in _FLAGS:
        raise ValueError("true or false")
    return _FLAGS[word]


def _type_name(text: str, known: Container[str], expected: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in known:
        raise ValueError(expected)
    return name


def read_dtype(text: str) -> str:
    return _type_name(text, DTYPE_BYTES, "float32, bfloat16 or float16")


def operand_type(name: str) -> Field:
    """The type of one operand, which may be quantised. By default it is the workload's `dtype`."""
    read = partial(_type_name, known=TYPE_BITS, expected="int8, int4, float8 or the dtype")
    return Field(name, read, lambda given: given["dtype"], extension=True)


def size(name: str, default: Any = None) -> Field:
    return Field(name, read_size, default)


def flag(name: str, extension: bool = False) -> Field:
    return Field(name, read_flag, False, extension)


def choice(name: str, *options: str, extension: bool = False) -> Field:
    """The first option is the default."""

    def read(text: str) -> str:
        if text.lower() not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return text.lower()

    return Field(name, read, options[0], extension)


def pair(name: str, default: int | None = None, least: int = 1, extension: bool = False) -> Field:
    """A height and a width, written `3` or `3x5`."""

    def read(text: str) -> tuple[int, int]:
        height, separator, width = text.lower().partition("x")
        return _whole_number(height.strip(), least), _whole_number((width if separator else height).strip(), least)

    return Field(name, read, None if default is None else (default, default), extension)


DTYPE = Field("dtype", read_dtype)
