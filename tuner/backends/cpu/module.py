"""A compiled C file, and the functions in it."""

import _ctypes
import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tuner.program import Buffer, Step


class CpuModule:
    device_kind = "cpu"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = ctypes.CDLL(str(path))

    @property
    def binary(self) -> bytes:
        return self.path.read_bytes()

    def function(self, name: str, *argument_types: Any, returns: Any = None) -> Callable[..., Any]:
        """The function runs without the GIL."""
        function = self._library[name]
        function.argtypes, function.restype = argument_types, returns
        return function

    def kernel(self, name: str, device_index: int) -> int:
        return ctypes.cast(self._library[name], ctypes.c_void_p).value or 0

    def step(self, plan: Any, buffers: Sequence[Buffer | None], entry: str = "run", may_fail: bool = False) -> Step:
        """A call of `void run(const Plan* plan, void* const* addresses)`. The plan is a ctypes value."""
        self.kernel(entry, 0)  # a missing function fails here, and not in the first call
        return Step(self, entry, (plan, *buffers), may_fail=may_fail)

    def unload(self) -> None:
        _ctypes.dlclose(self._library._handle)
