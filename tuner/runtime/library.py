"""Defines `torch.ops.tuner.NAME` for each registered operator, on import.

An op takes the arguments of the operator's schema and `Policy.text`, without which the served database is used. The
policy stands before the arguments that have defaults, so that it keeps its place as a schema gains more of those.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tuner.definitions import Arguments, Operator
from tuner.runtime.dispatch import PLAIN_TENSORS, Kernel, as_declared, choose_kernel, find
from tuner.runtime.policy import Policy
from tuner.runtime.site import site
from tuner.torch_internals.core import (
    OpOverload,
    any_requires_grad,
    below_autograd,
    detect_fake_mode,
    intercepted,
    parse_schema,
)
from tuner.workloads import registry

_LIBRARY = torch.library.Library("tuner", "FRAGMENT")
_TRANSPARENT = PLAIN_TENSORS | {str, int, float, bool, list, type(None), torch.dtype}  # no dispatch key waits for these


def _define(operator: Operator) -> OpOverload:
    problem = operator.problem()
    declared = parse_schema(operator.name + problem.schema).arguments
    count = sum(not argument.has_default_value() for argument in declared)
    defaults = tuple(argument.default_value for argument in declared)
    parameters, _, returns = problem.schema.removeprefix("(").rpartition(") ->")
    first_default = re.search(rf",[^,]*\b{declared[count].name}\s*=", parameters) if declared[count:] else None
    cut = first_default.start() if first_default else len(parameters)
    schema = f'{operator.name}({parameters[:cut]}, str policy=""{parameters[cut:]}) ->{returns}'
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    overload = getattr(torch.ops.tuner, operator.name).default

    def without_policy(given: Arguments) -> Arguments:
        """Torch's dispatcher leaves off the last arguments if they are at their defaults, and calls take them all."""
        arguments = given[:count] + given[count + 1 :]
        return arguments + defaults[len(arguments) :]

    def choose(owner: tuple[Operator, str], arguments: Arguments) -> Kernel | None:
        return choose_kernel(operator, Policy.from_text(owner[1]), arguments)

    def run(*given: Any) -> list[Tensor]:
        arguments, policy = without_policy(given), given[count] if len(given) > count else ""
        call = find((operator, policy), arguments, choose)
        return list(call(*arguments)) if call else as_declared(operator, arguments)

    def run_under_autograd(*given: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any_requires_grad(*given):
            return as_declared(operator, without_policy(given))
        if not intercepted() and _TRANSPARENT.issuperset(map(type, given)):
            return run(*given)  # saves a second trip through torch's dispatcher
        with below_autograd():
            return overload(*given)

    _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, run_under_autograd, "Autograd")
    torch.library.register_fake(overload, lambda *given: list(problem.allocate(*without_policy(given))), lib=_LIBRARY)
    return overload


def _allocate_outputs(text: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    mode = detect_fake_mode(tensors)
    with mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext():
        return list(site(text).operator.problem().allocate(*site(text).arguments(tensors, sizes)))


def _define_site(name: str, returns: str, pack: Callable[[Sequence[Tensor]], Any]) -> OpOverload:
    _LIBRARY.define(f"{name}(str site, Tensor[] tensors, SymInt[] sizes) -> {returns}")
    _LIBRARY.impl(name, lambda text, *given: pack(site(text)(*given)), "CompositeExplicitAutograd")
    overload = getattr(torch.ops.tuner, name).default
    torch.library.register_fake(overload, lambda *given: pack(_allocate_outputs(*given)), lib=_LIBRARY)
    return overload


OPS = {name: _define(operator) for name, operator in registry.operators().items()}
# The op that the compiler puts into graphs. Inductor lowers it to a direct call, and any interpreter can run it.
SITE = _define_site("_site", "Tensor[]", list)
# Inductor's C++ wrapper crashes on an op that returns a list of one tensor.
SITE_WITH_ONE_OUTPUT = _define_site("_site_with_one_output", "Tensor", itemgetter(0))
