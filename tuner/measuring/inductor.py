"""A problem's eager computation, compiled by Inductor, as a baseline."""

from typing import Any

from tuner.definitions import Arguments, Call, preparations_of
from tuner.workloads.workload import Workload


def races_inductor(workload: Workload) -> bool:
    """Whether Inductor's kernel is a baseline. Packed baselines stand for it, since frozen Inductor calls those."""
    problem = workload.operator.problem()
    return problem.gains_from_inductor(workload) and not any(map(preparations_of, problem.baselines(workload).values()))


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
    compiled = torch._inductor.compile(graph, list(examples), {"compile_threads": 1})
    return lambda *given: compiled(*[given[position] for position in positions])
