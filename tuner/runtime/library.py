"""Defines `torch.ops.tuner.NAME` for each registered operator, on import, and the ops that stand for sites."""

from contextlib import nullcontext
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from tuner.definitions import Arguments, Operator
from tuner.runtime import settings
from tuner.runtime.dispatch import PLAIN_TENSORS, Kernel, as_declared, choose_kernel, find
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Policy
from tuner.runtime.runners import runner
from tuner.runtime.site import site
from tuner.runtime.stages import Link, View
from tuner.torch_internals.core import (
    OpOverload,
    any_requires_grad,
    below_autograd,
    detect_fake_mode,
    intercepted,
    schema_of,
)
from tuner.workloads import registry

_LIBRARY = torch.library.Library("tuner", "FRAGMENT")
_TRANSPARENT = PLAIN_TENSORS | {str, int, float, bool, list, type(None), torch.dtype}  # no dispatch key waits for these


def _choose(operator: Operator, arguments: Arguments) -> Kernel | None:
    return choose_kernel(operator, Policy(settings.served_database()), arguments)


def _define(operator: Operator) -> OpOverload:
    problem = operator.problem()
    _LIBRARY.define(operator.name + problem.schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    overload = getattr(torch.ops.tuner, operator.name).default
    defaults = tuple(argument.default_value for argument in schema_of(overload).arguments)

    def completed(given: Arguments) -> Arguments:
        """Torch's dispatcher leaves off the last arguments if they are at their defaults, and calls take them all."""
        return given + defaults[len(given) :]

    def run(*given: Any) -> list[Tensor]:
        call = find(operator, arguments := completed(given), _choose)
        return list(call(*arguments)) if call else as_declared(operator, arguments)

    def run_under_autograd(*given: Any) -> list[Tensor]:
        if torch.is_grad_enabled() and any_requires_grad(*given):
            return as_declared(operator, completed(given))
        if not intercepted() and _TRANSPARENT.issuperset(map(type, given)):
            return run(*given)  # saves a second trip through torch's dispatcher
        with below_autograd():
            return overload(*given)

    _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(operator.name, run_under_autograd, "Autograd")
    torch.library.register_fake(overload, lambda *given: list(problem.allocate(*completed(given))), lib=_LIBRARY)
    return overload


def _run_site(text: str, tensors: list[Tensor], sizes: list[int], *_written: list[Tensor]) -> list[Tensor]:
    """For a graph that is interpreted rather than lowered."""
    own, layouts = site(text), tuple(map(Layout.of, tensors))
    link = Link(own, tuple(starmap(View, enumerate(layouts))), (), tuple(sizes), (), waits=False)
    if kernel := own.choose(layouts, link.sizes, tensors[0].device):
        kernel.tally.calls.value += 1
    run = runner(link, kernel, lambda *arguments: as_declared(own.operator, arguments))
    return list(run(dict(enumerate(tensors))))


def _allocate_outputs(text: str, tensors: list[Tensor], sizes: list[int], *_written: list[Tensor]) -> list[Tensor]:
    mode = detect_fake_mode(tensors)
    with mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext():
        return list(site(text).operator.problem().allocate(*site(text).arguments(tensors, sizes)))


def _define_site(name: str, last_parameter: str = "") -> OpOverload:
    _LIBRARY.define(f"{name}(str site, Tensor[] tensors, SymInt[] sizes{last_parameter}) -> Tensor[]")
    _LIBRARY.impl(name, _run_site, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.tuner, name).default
    torch.library.register_fake(overload, _allocate_outputs, lib=_LIBRARY)
    return overload


OPS = {name: _define(operator) for name, operator in registry.operators().items()}
# The ops that the compiler puts into graphs. Inductor lowers them to direct calls, and any interpreter can run them.
SITE = _define_site("_site")
# A site that updates some of its tensors in place names them again, so that no pass moves their readers across it.
WRITING_SITE = _define_site("_site_", ", Tensor(a!)[] written")
# Has a package check all of its inputs. It takes one of them, so that it is not folded as a constant.
_LIBRARY.define("_check_inputs(Tensor x) -> ()")
_LIBRARY.impl("_check_inputs", lambda x: None, "CompositeExplicitAutograd")
CHECK_INPUTS = has_side_effect(torch.ops.tuner._check_inputs.default)
