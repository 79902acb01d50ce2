"""A user's function as an operator, a template and a problem."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.backends.device import Device
from tuner.checking.check import copy_arguments
from tuner.checking.regions import span
from tuner.definitions import Arguments, Call, Operator, Template
from tuner.fields import Field
from tuner.own_kernels.compiled import Kernel
from tuner.own_kernels.examples import Caller, Example
from tuner.own_kernels.fingerprint import SourceFingerprint
from tuner.own_kernels.pickling import PickledCode
from tuner.problem import Problem
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.torch_internals.core import tree_leaves
from tuner.workloads.workload import Workload

_BASELINE = "baseline"
# A user's reference has no more precise twin to scale a margin from, and kernels sum in many orders.
_NARROW_ERROR_IN_EPS, _WIDE_ERROR_IN_EPS = 4, 500


@dataclass(frozen=True)
class UserCode:
    function: Callable[..., Any]  # takes the call's arguments, and a schedule as keywords
    space: Space
    reference: Callable[..., Any] | None = None
    baseline: Callable[..., Any] | None = None
    tolerance: tuple[float, float] | None = None
    kernels: tuple[Kernel, ...] = ()  # built ahead, with the schedule as defines
    caller: Caller | None = None  # only while tuning


def _returned(result: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """The outputs that are not merely the written arguments again."""
    leaves = (result,) if isinstance(result, Tensor) else () if result is None else tree_leaves(result)
    outputs = [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]
    for argument in written:
        outputs = [x for x in outputs if x.data_ptr() != argument.data_ptr() or x.shape != argument.shape]
    return outputs


def widest_float(arguments: Sequence[Tensor]) -> torch.dtype:
    """References often compute in float64. Unless an argument is float64 too, that is no demand on the kernel."""
    floats = [tensor.dtype for tensor in arguments if tensor.is_floating_point() and tensor.itemsize > 1]
    return max(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)


def own_template(name: str, device_kind: str, version: str, implementation: Any = None) -> Template:
    return Template(name, name, device_kind, (), lambda: implementation, (), version=version)


class OwnProblem(Problem):
    """Both the problem and its one template's implementation. Outputs are what is returned, then what is written."""

    schema = ""
    baseline_name = _BASELINE

    def __init__(self, code: PickledCode[UserCode], example: Example | None, builds_on_first_call: bool) -> None:
        self._code, self._example = code, example or Example()
        self.builds_on_first_call = builds_on_first_call

    def declines(self, workload: Workload, device: Device) -> str | None:
        return None

    def space(self, workload: Workload, device: Device) -> Space:
        return self._code.contents.space

    def _kernels(self, code: UserCode, device: Device) -> list[Kernel]:
        return [kernel for kernel in code.kernels if kernel.device_kind == device.kind]

    def sources(self, workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
        return [kernel.source(schedule, device.target) for kernel in self._kernels(self._code.contents, device)]

    def bind(
        self, modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
    ) -> Call:
        # The modules are unloaded after the trial, so they are lent to a copy that goes with them.
        code = self._code.fresh_copy() if modules else self._code.contents
        for kernel, module in zip(self._kernels(code, device), modules, strict=True):
            kernel.lend(kernel.source(schedule, device.target), module)
        return self._bound(code, schedule)

    def _bound(self, code: UserCode, schedule: Schedule) -> Call:
        return self._as_call(code, partial(code.function, **schedule))

    def _as_call(self, code: UserCode, function: Callable[..., Any]) -> Call:
        caller, positions = code.caller, self._example.written
        assert caller

        def call(*arguments: Tensor) -> list[Tensor]:
            written = [arguments[position] for position in positions]
            outputs = _returned(caller(function, arguments), written)
            if code.reference and any(output.dtype == torch.float64 for output in outputs):
                outputs = self._narrowed(outputs, arguments)
            return outputs + written

        return call

    def _narrowed(self, outputs: Sequence[Tensor], arguments: Arguments) -> list[Tensor]:
        return [x.to(widest_float(arguments)) if x.dtype == torch.float64 else x for x in outputs]

    def describe(self, *arguments: Any) -> None:
        """The front that made this problem has named its one workload."""

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        return self._example.arguments(generator.device)

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        return [torch.empty_like(output) for output in self.compute(*copy_arguments(arguments))]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """The user's reference may write arguments as the kernel does, or return their new values last."""
        code, positions = self._code.contents, self._example.written
        assert code.caller
        copies = copy_arguments(arguments)
        written = [copies[position] for position in positions]
        function = code.reference or partial(code.function, **code.space.default() or {})
        result = code.caller(function, copies)
        outputs = _returned(result, written)
        untouched = all(torch.equal(span(copies[position]), span(arguments[position])) for position in positions)
        in_place = not (code.reference and untouched and len(outputs) >= len(written))
        outputs = outputs + written if in_place else outputs
        if not outputs:
            raise ValueError("there is nothing to check: return the outputs, or name them in `outputs` or `mutates`")
        return outputs

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        """The reference, in the types that the kernel must give."""
        outputs, positions = self.reference(*arguments), self._example.written
        returned = len(outputs) - len(positions)
        written = [x.to(arguments[position].dtype) for x, position in zip(outputs[returned:], positions, strict=True)]
        first = outputs[:returned]
        return [*(self._narrowed(first, arguments) if self._code.contents.reference else first), *written]

    def least_error(self, dtype: torch.dtype) -> float:
        return torch.finfo(dtype).eps * (_NARROW_ERROR_IN_EPS if dtype.itemsize < 4 else _WIDE_ERROR_IN_EPS)

    def tolerance(self) -> tuple[float, float] | None:
        return self._code.contents.tolerance

    def mutated(self) -> Sequence[int]:
        return self._example.written

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        code = self._code.contents
        return {_BASELINE: self._as_call(code, code.baseline)} if code.baseline else {}

    @property
    def baseline_version(self) -> str:
        """Changes when the baseline must be raced again. Its name counts, since a built-in function has no code."""
        baseline = self._code.contents.baseline
        name = getattr(baseline, "__name__", type(baseline).__name__)
        return "" if baseline is None else SourceFingerprint([name, baseline]).digest[:16]

    def notes(self) -> Sequence[str]:
        return () if self._code.contents.reference else ("checked against the default schedule, with no reference",)

    def workload(self, name: str, values: Mapping[str, str], device_kind: str, version: str) -> Workload:
        moved = sum(region.size for region in self._example.regions)
        template = own_template(name, device_kind, version, self)
        operator = Operator(name, tuple(map(Field, values)), lambda: self, lambda _: 0.0, lambda _: moved, (template,))
        return Workload(f"{name}:{','.join(f'{field}={text}' for field, text in values.items())}", operator, values)
