"""Finds parameters of a space that change nothing, so that their trials only measure noise."""

import ast
import inspect
import itertools
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tuner.backends.cache import build
from tuner.errors import BuildError, MissingToolchainError
from tuner.own_kernels.compiled import Kernel
from tuner.space import Schedule, Space

_MOST_VARIANTS = 8  # that are built for one parameter and schedule


def _kernels_given(function: Callable[..., Any], name: str) -> list[Kernel] | None:
    """The kernels to which the function hands the parameter unchanged. None if it may do anything else with it."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
        closure = inspect.getclosurevars(function)
    except (OSError, SyntaxError, AttributeError, TypeError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.name != function.__code__.co_name:
        return None
    arguments, known = definition.args, ChainMap(dict(closure.nonlocals), dict(closure.globals))
    is_named = name in (each.arg for each in (*arguments.args, *arguments.kwonlyargs))
    variable = name if is_named or not arguments.kwarg else arguments.kwarg.arg
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    kernels = []
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        callee = call.func.value if isinstance(call.func, ast.Subscript) else call.func
        if isinstance(kernel := known.get(getattr(callee, "id", "")), Kernel):
            handed = (each for each in call.keywords if each.arg in (name, None))
            kernels += [kernel for each in handed if getattr(each.value, "id", "") == variable]
    uses = sum(isinstance(node, ast.Name) and node.id in (variable, "locals", "vars", "eval") for node in nodes)
    return kernels if uses == len(kernels) else None


def _variants(space: Space, schedule: Schedule, name: str) -> Iterator[Schedule]:
    values = space.parameters[name]
    others = ({**schedule, name: value} for value in reversed(values) if value != schedule[name])
    return itertools.islice(filter(space.allows, others), _MOST_VARIANTS)


def _same_binary(kernel: Kernel, schedules: Iterable[Schedule], target: str) -> bool:
    first, second = (kernel.source(schedule, target) for schedule in schedules)
    try:
        return first == second or build(first).data == build(second).data
    except (BuildError, MissingToolchainError):
        return False


def unused_parameters(
    function: Callable[..., Any], space: Space, schedules: Sequence[Schedule], target: str
) -> Iterator[str]:
    """Those that the function never reads, or only hands to kernels that compile the same whatever the value is."""
    for name, values in space.parameters.items():
        if len(values) > 1 and (kernels := _kernels_given(function, name)) is not None:
            pairs = [(schedule, other) for schedule in schedules for other in _variants(space, schedule, name)]
            if pairs and all(_same_binary(kernel, pair, target) for pair in pairs for kernel in kernels):
                yield name
