"""Reads a function's parameters from its source, because a scalar passed as the wrong type is silent garbage."""

import ctypes
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tuner.errors import BadInputError

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "signed", "register"}
_C_VALUES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Array)
_FLOATS = {"float": ctypes.c_float, "double": ctypes.c_double}
_TYPES: dict[str, Any] = {
    **_FLOATS,
    **dict.fromkeys(("bool", "_Bool"), ctypes.c_bool),
    **dict.fromkeys(("long", "long int", "long long", "long long int", "ptrdiff_t", "ssize_t"), ctypes.c_int64),
    **dict.fromkeys(("unsigned long", "unsigned long long", "size_t"), ctypes.c_uint64),
    **dict.fromkeys(("unsigned", "unsigned int"), ctypes.c_uint32),
    **{"int": ctypes.c_int32, "short": ctypes.c_int16, "unsigned short": ctypes.c_uint16},
    **{f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Parameter:
    declaration: str
    is_pointer: bool
    type_name: str  # of what it points to, for a pointer

    def convert(self, argument: Any, device_kind: str) -> Any:
        """The tensor itself, or a ctypes value."""
        c_type = _TYPES.get(self.type_name)
        if isinstance(argument, Tensor) and (self.is_pointer or not c_type):
            if not (argument.is_cuda if device_kind == "cuda" else argument.is_cpu):
                raise self._refusal(f"a tensor on {argument.device} in a {device_kind} kernel")
            if not self._can_point_to(argument):
                raise self._refusal(f"a tensor of {argument.dtype}")
            return argument
        if isinstance(argument, _C_VALUES):
            return argument
        if self.is_pointer and argument is None:
            return ctypes.c_void_p()
        if self.is_pointer or not c_type:
            raise self._refusal(f"{argument!r}: pass a tensor or a ctypes value")
        try:
            value = c_type(argument)
        except TypeError:
            raise self._refusal(f"a value of type {type(argument).__name__}") from None
        if self.type_name not in _FLOATS and value.value != argument:
            raise self._refusal(f"{argument}, which does not fit")
        return value

    @property
    def words(self) -> list[str]:
        return re.findall(r"\w+", self.declaration.partition("[")[0])

    @property
    def may_be_written(self) -> bool:
        is_opaque = self.type_name not in _TYPES  # it may be a pointer under another name
        return (self.is_pointer or is_opaque) and not re.match(r"[^*\[]*\bconst\b", self.declaration)

    def _can_point_to(self, tensor: Tensor) -> bool:
        """Bytes may stand for anything, and integers for the bits of floating-point values."""
        if self.type_name in _FLOATS and not tensor.is_floating_point():
            return False
        return self.type_name not in _TYPES or ctypes.sizeof(_TYPES[self.type_name]) in (1, tensor.itemsize)

    def _refusal(self, what: str) -> BadInputError:
        return BadInputError(f"`{self.declaration}` cannot take {what}")


def _parameter(declaration: str) -> Parameter:
    words = [word for word in re.findall(r"\w+", declaration.partition("[")[0]) if word not in _QUALIFIERS]
    levels = declaration.count("*") + declaration.count("[")
    return Parameter(" ".join(declaration.split()), levels > 0, " ".join(words[:-1]) if levels < 2 else "")


def read_prototype(text: str, function: str, file_name: str) -> list[Parameter]:
    definition = re.search(rf"\b{re.escape(function)}\s*\(([^(){{}};]*)\)\s*\{{", COMMENT.sub(" ", text))
    if not definition:
        raise BadInputError(f"{file_name} defines no function {function!r} with a plain list of parameters")
    return [_parameter(part) for part in definition[1].split(",") if part.strip() not in ("", "void")]
