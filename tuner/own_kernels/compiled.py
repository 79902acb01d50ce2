"""`tuner.Kernel`: one function of a C or CUDA C++ source, built with a schedule as defines."""

import ctypes
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tuner.backends.discovery import device_at
from tuner.errors import BadInputError
from tuner.own_kernels import tracing
from tuner.own_kernels.macros import Macros
from tuner.own_kernels.prototypes import read_prototype
from tuner.runtime.kernels import load_source
from tuner.source import Files, Source, with_headers
from tuner.space import Schedule
from tuner.support.paths import PathLike

_MOST_LAUNCHERS = 256
_CPU = torch.device("cpu")
launched_sources: ContextVar[list[Source] | None] = ContextVar("launched_sources", default=None)  # noted for a build


def read_source(path: PathLike) -> Files:
    try:
        return with_headers(Path(path).expanduser().absolute())
    except (OSError, UnicodeDecodeError) as error:
        raise BadInputError(f"cannot read the kernel source {path}: {error}") from None


class Kernel:
    """Call a C function as `kernel(x, y, n, tile=64)`, and a CUDA kernel as `kernel[grid, block](x, y, n, tile=64)`.

    Each keyword becomes a define. Tensors are passed as pointers, and scalars as the source declares them.
    """

    def __init__(self, path: PathLike, function: str, defines: Mapping[str, object] | None = None) -> None:
        """A file that ends in .cu is CUDA C++, and any other is C. `defines` are the same for every schedule."""
        self._set_up(read_source(path), function, defines)

    @classmethod
    def from_text(cls, text: str, function: str, defines: Mapping[str, object] | None = None) -> Self:
        """Text that has a `__global__` function is CUDA C++."""
        kernel = cls.__new__(cls)
        kernel._set_up(((function + (".cu" if "__global__" in text else ".c"), text),), function, defines)
        caller = sys._getframe(1).f_code.co_filename
        before, found, _ = "".join(linecache.getlines(caller)).partition(text)
        if found:  # errors then name the Python file and its line
            kernel._preamble = f'#line {len(before.split(chr(10)))} "{Path(caller).name}"\n'
        return kernel

    def _set_up(self, files: Files, function: str, defines: Mapping[str, object] | None) -> None:
        self.files, self.function, self.defines = files, function, dict(defines or {})
        self.device_kind = "cuda" if files[0][0].endswith(".cu") else "cpu"
        text = "\n".join(text for _, text in files)
        self._parameters = read_prototype(text, function, files[0][0])
        self.macros = Macros(text, {word for each in self._parameters for word in each.words})
        self._preamble, self._handle = "", tracing.register(self)
        self._lent: dict[str, Any] = {}  # modules that a trial has loaded, by source
        self._launchers: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lent": {}, "_launchers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=tracing.register(self))

    def source(self, schedule: Schedule, target: str) -> Source:
        """Parameters that the text never mentions are left out, so that such schedules share a binary."""
        given = {name: value for keyword, value in schedule.items() for name in self.macros.names_for(keyword)}
        defines = ((name, value) for name, value in (self.defines | given).items() if value is not None)
        written = sorted((name, str(int(value) if isinstance(value, bool) else value)) for name, value in defines)
        (name, text), *headers = self.files
        return Source(self.device_kind, target, ((name, self._preamble + text), *headers), tuple(written))

    def lend(self, source: Source, module: Any) -> None:
        self._lent[source.digest] = module

    def _module(self, schedule: Schedule, torch_device: torch.device) -> Any:
        source = self.source(schedule, device_at(torch_device).target)
        if (noted := launched_sources.get()) is not None:
            noted.append(source)
        return self._lent.get(source.digest) or load_source(source, torch_device)

    def _converted(self, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != len(self._parameters):
            raise BadInputError(f"{self.function} takes {len(self._parameters)} arguments, not {len(arguments)}")
        pairs = zip(self._parameters, arguments, strict=True)
        return [parameter.convert(argument, self.device_kind) for parameter, argument in pairs]

    def __call__(self, /, *arguments: Any, **schedule: Any) -> None:
        if self.device_kind == "cuda":
            raise BadInputError(f"{self.function} is a CUDA kernel: launch it as kernel[grid, block](...)")
        if torch.compiler.is_dynamo_compiling():
            return self._traced((), arguments, schedule)
        if tracing.is_skipped(self):
            return None
        values, key = self._converted(arguments), tuple(schedule.items())
        if not (function := self._launchers.get(key)) or launched_sources.get() is not None:
            function = self._launchers[key] = self._module(schedule, _CPU).function(self.function)
            function.argtypes = None
        function(*[ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else value for value in values])
        return None

    def __getitem__(self, launch: tuple[Any, ...]) -> Callable[..., None]:
        """`[grid, block]` or `[grid, block, shared_bytes]`. A grid or a block is a size, or a tuple of up to three."""
        if self.device_kind != "cuda" or not isinstance(launch, tuple) or len(launch) not in (2, 3):
            raise BadInputError("only a CUDA kernel takes [grid, block] or [grid, block, shared_bytes]")
        return partial(self._launch, launch)

    def _launch(self, launch: tuple[Any, ...], /, *arguments: Any, **schedule: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return self._traced(launch, arguments, schedule)
        if tracing.is_skipped(self):
            return None
        values = self._converted(arguments)
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len({tensor.device for tensor in tensors}) != 1:
            raise BadInputError(f"{self.function} needs at least one tensor, and all of them on one GPU")
        torch_device = tensors[0].device
        key = launch, torch_device, *schedule.items(), *[None if isinstance(v, Tensor) else bytes(v) for v in values]
        if not (launcher := self._launchers.get(key)) or launched_sources.get() is not None:
            from tuner.backends.cuda.launch import POINTER

            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            grid, block, shared_bytes = (*launch, 0)[:3]
            slots = [POINTER if isinstance(value, Tensor) else value for value in values]
            launcher = self._module(schedule, torch_device).launcher(
                self.function, grid, block, slots, shared_bytes=shared_bytes
            )
            self._launchers[key] = launcher
        launcher(*tensors)
        return None

    def _traced(self, launch: tuple[Any, ...], arguments: Sequence[Any], schedule: dict[str, Any]) -> None:
        if tracing.breaks_are_forbidden():
            tracing.in_the_graph(self._handle, (launch, *arguments), schedule)
        else:
            tracing.outside_the_graph(self.run_eagerly, launch, *arguments, **schedule)

    def run_eagerly(self, launch: tuple[Any, ...], /, *arguments: Any, **schedule: Any) -> None:
        (self[launch] if launch else self)(*arguments, **schedule)

    def run_on_fakes(self, /, *args: Any, **kwargs: Any) -> None:
        """A kernel returns no tensors."""

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        pairs = zip(self._parameters, args[1:], strict=False)
        return [value for parameter, value in pairs if isinstance(value, Tensor) and parameter.may_be_written]
