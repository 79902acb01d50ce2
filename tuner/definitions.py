"""Declarations of operators and templates.

They import no torch, so that workloads can be parsed and records listed without it.
Whatever needs torch is named through `lazy`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from tuner.source import Source, with_headers
from tuner.support.code_digest import WHOLE, Code, c_digest, python_digest

if TYPE_CHECKING:
    from torch import Tensor

    from tuner.backends.device import Device
    from tuner.fields import Field
    from tuner.problem import Problem
    from tuner.space import Schedule, Space
    from tuner.workloads.workload import Workload

Arguments = tuple[Any, ...]
Call = Callable[..., Sequence["Tensor"]]  # takes a problem's arguments, and allocates and returns its outputs

# What of the engine decides a kernel's results, by the kernel's suffix: how it is compiled, and how it is launched.
_TRITON_CODE = [(f"tuner.backends.cuda.triton_{part}", WHOLE) for part in ("source", "compiler", "module")]
_ENGINE_CODE = {
    ".c": [("tuner.backends.cpu.compiler", "flags")],
    ".cu": [("tuner.backends.cuda.compiler", "_options")],
    ".py": _TRITON_CODE,
}
_GPU_LAUNCH = Path(__file__).with_name("program") / "launch.h"
_TENSOR_MAPS = "tuner.backends.cuda.tensor_maps"  # counts for the templates that import it


def lazy(name: str) -> Callable[[], Any]:
    """Defer the import of `package.module` or `package.module:object`."""
    return partial(resolve_name, name)


@dataclass(frozen=True)
class Preparation:
    """Work on constant operands, such as packing, that is done once and outside the timed call.

    A call lists these in its `preparations` attribute, and then takes each result in place of one argument.
    """

    position: int  # of the argument that the result replaces
    layout: str  # names the result's form; for the same constants, calls that name the same layout share one result
    pack: Callable[..., Tensor]  # takes the problem's arguments, and reads only the constant ones


def preparations_of(call: Call) -> Sequence[Preparation]:
    return getattr(call, "preparations", ())


def prepared(call: Call, arguments: Arguments) -> Arguments:
    """The problem's arguments as this call takes them."""
    results = {preparation.position: preparation.pack(*arguments) for preparation in preparations_of(call)}
    return tuple(results.get(position, argument) for position, argument in enumerate(arguments))


class Implementation(Protocol):
    """A template's space and launch code: a module or an object with these four functions.

    It may have a fifth, `suits_constants(workload, arguments)`, which sees the real weights when they are frozen, and
    returns False if the template must not be used with those values.
    """

    def declines(self, workload: Workload, device: Device) -> str | None:
        """Why the template cannot take this workload on this device, if it cannot."""

    def space(self, workload: Workload, device: Device) -> Space: ...

    def sources(self, workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
        """What to compile. Sizes are run-time arguments, so that a binary serves many workloads."""

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call | None:
        """A call for any arguments with these shapes, strides and scalars; None if it cannot take the strides.

        `modules` are the loaded `sources`. The arguments may be fake, and the call must not keep them.
        For a workload with `frozen=true`, the call may have `preparations`.
        """


@dataclass(frozen=True, eq=False)
class Template:
    """One way to compute an operator on one kind of device."""

    name: str
    operator: str
    device_kind: str
    dtypes: tuple[str, ...]
    implementation: Callable[[], Implementation]
    files: tuple[Path, ...] = ()  # only those that `source_files` cannot find
    summary: str = ""
    alignment_bytes: int = 1  # of every tensor argument's address; checked on each call
    version: str = ""  # stands for code that is in no file
    kernel_folder: Path | None = None  # where kernels lie, if not beside the launch code
    extensions: tuple[str, ...] = ()  # the operator's extension fields that the template implements

    def _code(self) -> tuple[Code, Code]:
        """The template's own code, and the engine's code for its kinds of kernel."""
        loader = self.implementation
        if not (isinstance(loader, partial) and loader.func is resolve_name):
            return Code([], []), Code([], [])
        module = loader.args[0].partition(":")[0]
        own = Code([(module, WHOLE)], [module.partition(".")[0], _TENSOR_MAPS], self.kernel_folder)
        engine = [name for path in own.kernels for name in _ENGINE_CODE[path.suffix]]
        return own, Code(engine, [module for module, _ in engine])

    @property
    def source_files(self) -> tuple[Path, ...]:
        """The launch code, with what it imports from its own package, and the kernels that they name."""
        own, _ = self._code()
        return tuple(dict.fromkeys([*self.files, *own.modules.values(), *own.kernels]))

    @cached_property
    def modules(self) -> tuple[str, ...]:
        """Those whose code counts in the hash."""
        return tuple(module for code in self._code() for module in code.modules)

    @cached_property
    def source_hash(self) -> str:
        """Changes whenever earlier measurements of the template stop being evidence. Comments do not count."""
        own, engine = self._code()
        parts, files = [self.version], [*self.files, *own.kernels]
        if own.modules:
            parts += [own.digest, engine.digest]
            files += [_GPU_LAUNCH] if self.device_kind == "cuda" else []
        for path in files:
            parts += [python_digest(path)] if path.suffix == ".py" else [c_digest(t) for _, t in with_headers(path)]
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Operator:
    """What to compute."""

    name: str
    fields: tuple[Field, ...]
    problem: Callable[[], Problem]
    flops: Callable[[Workload], float]
    bytes_moved: Callable[[Workload], float]  # each input read once, and each output written once
    templates: tuple[Template, ...] = ()
    contradiction: Callable[[Workload], str | None] = lambda workload: None
    functions: Mapping[str, Callable[[], Callable[..., Any]]] = field(default_factory=dict)  # offered in tuner.ops
    pattern: Callable[[], Any] | None = None  # finds the operator in a compiler graph
    left_to_torch: str = ""
    readers: Callable[[], Any] | None = None  # finds the operator in traces and TunableOp files; see inputs.recorded
