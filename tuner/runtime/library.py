"""Defines `torch.ops.tuner.NAME` for each registered operator, on import.

An op takes the arguments of the operator's schema, and then `Policy.text`. Without it, the served database is used.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.definitions import Arguments, Operator
from tuner.runtime.dispatch import PLAIN_TENSORS, Kernel, as_declared, choose_kernel, find, intercepted
from tuner.runtime.policy import Policy
from tuner.workloads import registry

_LIBRARY = torch.library.Library("tuner", "FRAGMENT")
_TRANSPARENT = PLAIN_TENSORS | {str, int, float, bool, list, type(None)}  # types that no dispatch key waits for


def _define(operator: Operator) -> torch._ops.OpOverload:
    problem = operator.problem()
    parameters, _, returns = problem.schema.rpartition(") ->")
    schema = f'{operator.name}{parameters}, str policy="") ->{returns}'
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    overload = getattr(torch.ops.tuner, operator.name).default
    count = len(overload._schema.arguments) - 1

    def choose(owner: tuple[Operator, str], arguments: Arguments) -> Kernel | None:
        return choose_kernel(operator, Policy.from_text(owner[1]), arguments)

    def run(*given: Any) -> list[Tensor]:
        arguments, policy = given[:count], given[count] if len(given) > count else ""
        call = find((operator, policy), arguments, choose)
        return list(call(*arguments)) if call else as_declared(operator, arguments)

    def run_under_autograd(*given: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*given):
            return as_declared(operator, given[:count])
        if not intercepted() and _TRANSPARENT.issuperset(map(type, given)):
            return run(*given)  # saves a second trip through torch's dispatcher
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*given)

    _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, run_under_autograd, "Autograd")
    torch.library.register_fake(overload, lambda *given: list(problem.allocate(*given[:count])), lib=_LIBRARY)
    return overload


OPS = {name: _define(operator) for name, operator in registry.operators().items()}
