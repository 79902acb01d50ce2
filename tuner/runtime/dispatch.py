"""The call path: from a call's geometry to a bound kernel, through one dictionary."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from tuner.backends.discovery import device_at
from tuner.checking.check import Check
from tuner.definitions import Arguments, Call, Operator
from tuner.errors import BadInputError, TunerError
from tuner.runtime import kernels, settings
from tuner.runtime.catalog import choices, lock, remember
from tuner.runtime.policy import Policy
from tuner.runtime.settings import fingerprint
from tuner.workloads.workload import Workload, make_workload

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_SCALARS = frozenset({type(None), str, int, float, bool, tuple, torch.Size})
_UNSEEN: Any = object()


class Kernel(NamedTuple):
    call: Call
    misalignment: int  # the bits that must be clear in every address


def intercepted() -> bool:
    """Whether something is tracing or transforming torch's operators, and would not see a kernel of ours."""
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def workload_of(operator: Operator, arguments: Arguments) -> Workload | None:
    described = operator.problem().describe(*arguments)
    try:
        return None if described is None else make_workload(operator, described)
    except BadInputError:  # torch has its own words for it
        return None


def find(owner: Any, arguments: Arguments, choose: Callable[[Any, Arguments], Kernel | None]) -> Call | None:
    """What `choose` gave for this owner and arguments like these, whose first is a tensor. None if torch must run.

    Every call comes through here, so it is one function that builds one flat key.
    """
    first = arguments[0]
    if type(first) not in PLAIN_TENSORS:
        return None
    # Besides the arguments, a CPU's records depend on its threads, and a GPU's workload on whether TF32 is allowed.
    parts = [owner, get_num_threads() if first.is_cpu else torch.backends.cuda.matmul.fp32_precision, *fingerprint()]
    try:
        for argument in arguments:
            kind = type(argument)
            if kind in PLAIN_TENSORS:
                torch_device = argument.is_cpu or argument.device  # a device is slow to make and to compare
                parts += argument.shape, argument.stride(), argument.dtype, argument.is_neg(), torch_device
            elif kind in _SCALARS:
                parts += kind, argument
            elif kind is list:
                parts.append(tuple(argument))
            else:
                return None
        key = tuple(parts)
        kernel = choices.get(key, _UNSEEN)
    except (RuntimeError, TypeError):  # sparse or nested tensors, and lists of lists
        return None
    if kernel is _UNSEEN:
        with lock:
            try:
                kernel = choose(owner, arguments)
            except kernels.NotLoadedError:
                return None
            remember(key, kernel)
    if kernel is None:
        return None
    call, misalignment = kernel
    if misalignment:
        for argument in arguments:
            if type(argument) in PLAIN_TENSORS and argument.data_ptr() & misalignment:
                return None
    return call


def choose_kernel(operator: Operator, policy: Policy, arguments: Arguments) -> Kernel | None:
    """`arguments` follow the operator's schema."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    torch_device = tensors[0].device
    if torch_device.type not in ("cpu", "cuda") or any(t.layout != torch.strided or t.is_neg() for t in tensors):
        return None
    if not (workload := workload_of(operator, arguments)):
        return None
    resolution = policy.resolve(workload, device_at(torch_device))
    if not (resolution.template and (call := kernels.bind(resolution, torch_device, arguments))):
        return None
    if torch_device.type == "cuda":
        call = _on_card(call, torch_device.index)
    if settings.verifying():
        call = _verified(call, workload, torch_device)
    return Kernel(call, resolution.template.alignment_bytes - 1)


def _on_card(call: Call, index: int) -> Call:
    def run(*arguments: Any) -> Sequence[Tensor]:
        if torch.cuda.current_device() == index:
            return call(*arguments)
        with torch.cuda.device(index):
            return call(*arguments)

    return run


def as_declared(operator: Operator, arguments: Arguments) -> list[Tensor]:
    """Torch's outputs, with the types and strides that a kernel would have given them."""
    problem = operator.problem()
    with torch._C._DisableAutocast():
        pairs = zip(problem.compute(*arguments), problem.allocate(*arguments), strict=True)
    return [output if output.stride() == declared.stride() else declared.copy_(output) for output, declared in pairs]


def _verified(call: Call, workload: Workload, torch_device: torch.device) -> Call:
    """Checks each call as a trial is checked. After one fault, such calls go to torch."""
    faults: list[str] = []

    def run(*arguments: Any) -> Sequence[Tensor]:
        if not faults and not kernels.capturing(torch_device):  # a check waits for the device
            with torch.no_grad(), torch._C._DisableAutocast():
                faults.extend(filter(None, [Check(workload.operator.problem(), arguments).fault(call)]))
        if not faults:
            return call(*arguments)
        settings.fall_back(
            ("wrong", workload), TunerError(f"the kernel for {workload} differs from torch: {faults[0]}")
        )
        return as_declared(workload.operator, arguments)

    return run
