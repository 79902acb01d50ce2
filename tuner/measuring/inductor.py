"""A problem's eager computation, compiled by Inductor, as a baseline."""

import torch
from torch import Tensor

from tuner.definitions import Arguments, Call, preparations_of
from tuner.workloads.workload import Workload


def races_inductor(workload: Workload) -> bool:
    """Whether Inductor's kernel is a baseline. Packed baselines stand for it, since frozen Inductor calls those."""
    problem = workload.operator.problem()
    return problem.gains_from_inductor(workload) and not any(map(preparations_of, problem.baselines(workload).values()))


def compile_with_inductor(compute: Call, arguments: Arguments) -> Call:
    """Without Dynamo, whose guards a model pays once for a whole graph, not once for each operator."""
    from torch.fx.experimental.proxy_tensor import make_fx  # takes seconds to import

    def flat(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        return list(compute(*(next(remaining) if isinstance(x, Tensor) else x for x in arguments)))

    positions = [position for position, x in enumerate(arguments) if isinstance(x, Tensor)]
    examples = [arguments[position].clone() for position in positions]
    graph = make_fx(flat, tracing_mode="fake")(*examples)
    compiled = torch._inductor.compile(graph, list(examples), {"compile_threads": 1})
    return lambda *given: compiled(*[given[position] for position in positions])
