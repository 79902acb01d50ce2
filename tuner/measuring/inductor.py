"""A problem's eager computation, compiled by Inductor, as a baseline."""

from typing import Any

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload


def races_inductor(workload: Workload, device: Device) -> bool:
    """Whether Inductor's kernel is a baseline.

    For frozen weights on a CPU, Inductor calls the same library kernels as the problem's own baselines do.
    """
    if workload.values.get("frozen") and backend(device.kind).USES_HOST_CORES:
        return False
    return workload.operator.problem().gains_from_inductor(workload)


def compile_with_inductor(compute: Call, arguments: Arguments) -> Call:
    """Compiles without Dynamo, whose guards a model pays once for a whole graph, not once for each operator."""
    import torch  # here, so that the driver can start Ray first
    from torch.fx.experimental.proxy_tensor import make_fx

    positions = [position for position, x in enumerate(arguments) if isinstance(x, torch.Tensor)]

    def flat(*tensors: Any) -> list[Any]:
        given = dict(zip(positions, tensors, strict=True))
        return list(compute(*(given.get(position, x) for position, x in enumerate(arguments))))

    examples = [arguments[position].clone() for position in positions]
    graph = make_fx(flat, tracing_mode="fake")(*examples)
    from tuner.torch_internals.inductor import compile_graph  # slow to import, and most races do without it

    compiled = compile_graph(graph, list(examples), {"compile_threads": 1})
    return lambda *given: compiled(*[given[position] for position in positions])
