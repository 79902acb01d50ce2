"""The call path: from a call's geometry to a bound kernel, through one dictionary."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from tuner.backends import DEVICE_KINDS, backend
from tuner.backends.discovery import device_at
from tuner.checking.check import Check
from tuner.definitions import Arguments, Call, Operator, preparations_of
from tuner.errors import BadInputError, TunerError
from tuner.program import Program
from tuner.runtime import kernels, settings
from tuner.runtime.catalog import choices, lock, remember
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.runtime.settings import fingerprint
from tuner.runtime.traffic import Tally
from tuner.torch_internals.core import without_autocast
from tuner.workloads.workload import Workload, make_workload

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SCALARS = frozenset({type(None), str, int, float, bool, torch.Size, torch.dtype, torch.device, torch.memory_format})
_UNSEEN: Any = object()


class Verifier:
    """Checks each call as a trial is checked. After one fault, such calls go to torch."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._fault: str | None = None

    def __call__(self, call: Call, arguments: Arguments) -> Sequence[Tensor]:
        operator = self._workload.operator
        if not self._fault and not kernels.capturing(arguments[0].device):  # a check waits for the device
            with torch.no_grad(), without_autocast():
                self._fault = Check(operator.problem(), arguments).fault(call)
        if not self._fault:
            return call(*arguments)
        cause = f"the kernel for {self._workload} differs from torch: {self._fault}"
        settings.fall_back(("wrong", self._workload), TunerError(cause))
        return as_declared(operator, arguments)


class Kernel(NamedTuple):
    """What calls of one geometry run."""

    resolution: Resolution
    tally: Tally
    call: Call | None = None  # None where torch runs
    misalignment: int = 0  # the bits that must be clear in every address
    verifier: Verifier | None = None


def workload_of(operator: Operator, arguments: Arguments) -> Workload | None:
    described = operator.problem().describe(*arguments)
    try:
        return None if described is None else make_workload(operator, described)
    except BadInputError:  # torch has its own words for it
        return None


def _refuse(argument: Any) -> Any:
    raise TypeError(f"no key holds a {type(argument).__name__}")


def call_key(arguments: Iterable[Any], parts: list[Any], other: Callable[[Any], Any] = _refuse) -> tuple[Any, ...]:
    """A flat key that starts with `parts`, differs wherever the choice of a kernel could, and keeps no tensor alive.

    `other` gives the part for whatever is no plain tensor, scalar or sequence.
    """
    for argument in arguments:
        kind = type(argument)
        if kind in PLAIN_TENSORS:
            torch_device = argument.is_cpu or argument.device  # a device is slow to make and to compare
            parts += argument.shape, argument.stride(), argument.dtype, argument.is_neg(), torch_device
        elif kind in _SCALARS:
            parts += kind, argument
        elif kind is list or kind is tuple:
            parts.append(call_key(argument, [], other))
        else:
            parts.append(other(argument))
    return tuple(parts)


def find(owner: Any, arguments: Arguments, choose: Callable[[Any, Arguments], Kernel | None]) -> Call | None:
    """The call of the kernel that `choose` gave for arguments like these, counted. None if torch must run."""
    first = arguments[0]
    if type(first) not in PLAIN_TENSORS:
        return None
    # Besides the arguments, a CPU's records depend on its threads, and a GPU's workload on whether TF32 is allowed.
    parts = [owner, get_num_threads() if first.is_cpu else torch.backends.cuda.matmul.fp32_precision, *fingerprint()]
    try:
        key = call_key(arguments, parts)
    except (RuntimeError, TypeError):  # sparse or nested tensors, and subclasses
        return None
    if (kernel := choices.get(key, _UNSEEN)) is _UNSEEN:
        with lock:
            try:
                kernel = choose(owner, arguments)
            except kernels.NotLoadedError:
                return None
            remember(key, kernel)
    if kernel is None:
        return None
    _, tally, call, misalignment, _ = kernel
    if misalignment:
        for argument in arguments:
            if type(argument) in PLAIN_TENSORS and argument.data_ptr() & misalignment:
                return None
    tally.calls.value += 1
    return call


def left_to_torch(resolution: Resolution, log_to: Path | None = None) -> Kernel:
    """A record whose kernel cannot run counts as a miss."""
    resolution = replace(resolution, outcome=Outcome.MISS, template=None) if resolution.template else resolution
    return Kernel(resolution, Tally(resolution, log_to))


def kernel_for(resolution: Resolution, arguments: Arguments, log_to: Path | None = None) -> Kernel:
    """`log_to` is the database whose miss log gets the calls, if the workload has no record."""
    torch_device = arguments[0].device
    if not (resolution.template and (call := kernels.bind(resolution, arguments))):
        return left_to_torch(resolution, log_to)
    if not (isinstance(call, Program) or backend(torch_device.type).USES_HOST_CORES):
        call = _on_card(call, torch_device.index)
    verifier = Verifier(resolution.workload) if settings.verifying() else None
    return Kernel(resolution, Tally(resolution, log_to), call, resolution.template.alignment_bytes - 1, verifier)


def choose_kernel(operator: Operator, policy: Policy, arguments: Arguments) -> Kernel | None:
    """For a call outside a compiled graph. `arguments` follow the operator's schema."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    torch_device = tensors[0].device
    if torch_device.type not in DEVICE_KINDS or any(t.layout != torch.strided or t.is_neg() for t in tensors):
        return None
    if not (workload := workload_of(operator, arguments)):
        return None
    kernel = kernel_for(policy.resolve(workload, device_at(torch_device)), arguments, policy.database)
    if kernel.call and kernel.verifier:
        verified = partial(kernel.verifier, kernel.call)
        return kernel._replace(call=lambda *given: verified(given))
    return kernel


def _on_card(call: Call, index: int) -> Call:
    def run(*arguments: Any) -> Sequence[Tensor]:
        if torch.cuda.current_device() == index:
            return call(*arguments)
        with torch.cuda.device(index):
            return call(*arguments)

    vars(run)["preparations"] = preparations_of(call)
    return run


def as_declared(operator: Operator, arguments: Arguments) -> list[Tensor]:
    """Torch's outputs, with the types and strides that a kernel would have given them."""
    problem = operator.problem()
    with without_autocast():
        pairs = zip(problem.compute(*arguments), problem.allocate(*arguments), strict=True)
    return [output if output.stride() == declared.stride() else declared.copy_(output) for output, declared in pairs]
