"""Chooses the programs that an AOTInductor package carries for a site: one for every size of its range.

A package has no Python and cannot fall back to torch. So where a record does not give it a program, it borrows from
the nearest size at which our kernel won, and a site for which that would not pay is left to Inductor whole.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import sympy
from torch import SymInt, Tensor

from tuner.compiler.formulas import function_source, symbols_in
from tuner.definitions import Arguments, Call, preparations_of
from tuner.program import Program
from tuner.runtime import kernels
from tuner.runtime.chain import evaluated
from tuner.runtime.dispatch import workload_of
from tuner.runtime.layouts import Layout
from tuner.runtime.neighbours import size_names
from tuner.runtime.policy import Policy, Resolution, is_frozen
from tuner.runtime.site import resolve
from tuner.torch_internals.core import detect_fake_mode, tree_flatten, tree_unflatten
from tuner.torch_internals.exporting import program_being_packaged
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import Workload

MOST_SIZES = 65536  # of one site
_MOST_UNTUNED = 0.1  # the share of those that no record may cover
Point = tuple[int, ...]


@dataclass(frozen=True)
class Programs:
    symbols: Sequence[sympy.Symbol] = ()
    at: Mapping[Point, Program] = field(default_factory=dict)  # by the values of the symbols
    misalignment: int = 0  # the bits that must be clear in every address
    why_not: str = ""  # why the package cannot carry the site


def least_of(symbol: sympy.Symbol, shape_env: Any) -> int:
    """Torch traces a size as at least 2. The graph is known to hold at 1 only if the program was exported for that."""
    traced, program = int(shape_env.var_to_range[symbol].lower), program_being_packaged()
    for size, bounds in program.range_constraints.items() if program and traced <= 2 else ():
        if (size := shape_env.replace(size)).free_symbols == {symbol} and size.subs(symbol, 1) >= bounds.lower:
            return 1
    return max(traced, 2)


def range_of(symbol: sympy.Symbol, shape_env: Any) -> range | None:
    """None if it has no upper bound."""
    most = shape_env.var_to_range[symbol].upper
    return range(least_of(symbol, shape_env), int(most) + 1) if isinstance(most, sympy.Integer) else None


def alignment_bytes(served: Sequence[Resolution]) -> int:
    return max(found.template.alignment_bytes for found in served if found.template)


def _forms(call: Call) -> set[tuple[int, str]]:
    return {(preparation.position, preparation.layout) for preparation in preparations_of(call)}


def _options(own: Resolution, workload: Workload, served: Sequence[Resolution]) -> Iterator[Resolution]:
    names = size_names(workload.operator)
    yield own
    for found in sorted(served, key=lambda x: sum(abs(math.log(x.workload[name] / workload[name])) for name in names)):
        here = workload.replace(frozen=is_frozen(found.workload)) if is_frozen(workload) else workload
        if found.race and (template := template_allowing(here, found.race.candidate, own.device, heuristics=False)):
            yield replace(found, workload=here, template=template)


class Packager:
    """Serves the layers that share a decision. The graph holds the weights in the forms that `calls` take."""

    def __init__(self, policy: Policy, example: Workload, served: Sequence[Resolution], calls: Sequence[Call]) -> None:
        self._policy, self._example, self._served = policy, example, served
        self._lenders = [found for found in served if found.race and policy.may_lend(found.race)]
        self._forms = list(map(_forms, calls))
        self._known: dict[str, Programs] = {}

    def _choose(self, arguments: Arguments) -> tuple[Resolution | None, Program | None]:
        if not (workload := workload_of(self._example.operator, arguments)):
            return None, None
        workload = workload.replace(frozen=True) if is_frozen(self._example) else workload
        own = resolve(self._policy, workload, self._served[0].device)
        calls = (kernels.bind(option, arguments) for option in _options(own, workload, self._lenders))
        return own, next((call for call in calls if isinstance(call, Program) and _forms(call) in self._forms), None)

    def programs(self, arguments: Arguments) -> Programs:
        """The arguments are fake, and their sizes symbolic."""
        leaves, structure = tree_flatten(arguments)
        numbers = [Layout.of(x) if isinstance(x, Tensor) else x if isinstance(x, SymInt) else None for x in leaves]
        symbols = symbols_in(numbers)
        if (source := function_source(numbers, symbols)) in self._known:
            return self._known[source]
        ranges = [range_of(symbol, detect_fake_mode(arguments).shape_env) for symbol in symbols]  # type: ignore[union-attr]
        if None in ranges:
            return Programs(why_not="a dynamic size has no upper bound; give its Dim a max")
        if (count := math.prod(map(len, filter(None, ranges)))) > MOST_SIZES:
            return Programs(why_not=f"its range has {count:,} sizes, and a package takes {MOST_SIZES:,}")
        numbers_at, chosen, by_point = evaluated(source), {}, {}
        for point in product(*filter(None, ranges)):
            if (values := numbers_at(*point)) not in chosen:
                given = [
                    value.fake(leaf.device) if isinstance(value, Layout) else leaf if value is None else value
                    for leaf, value in zip(leaves, values, strict=True)
                ]
                chosen[values] = self._choose(tree_unflatten(given, structure))
            by_point[point] = chosen[values]
        at = {point: program for point, (_, program) in by_point.items() if program}
        return self._known.setdefault(
            source, Programs(symbols, at, alignment_bytes(self._served) - 1, _why_not(by_point))
        )


def _why_not(chosen: Mapping[Point, tuple[Resolution | None, Program | None]]) -> str:
    """A size of 1 that makes no workload, as where a slice is then empty, is refused when the package runs."""
    for point, (own, program) in chosen.items():
        if not program and (own or 1 not in point):
            return f"no tuned schedule can run {own.workload if own else 'some of its sizes'}"
    resolutions = [own for own, _ in chosen.values() if own]
    if len(untuned := [own for own in resolutions if not own.race]) > _MOST_UNTUNED * len(resolutions):
        return f"no record covers {len(untuned):,} of its sizes, such as {untuned[-1].workload}; tune the whole range"
    races = [own.race for own in resolutions if own.race]
    if not all(own.template for own in resolutions) and sum(race.baseline_us - race.own_us for race in races) < 0:
        return "torch is faster over its range as a whole"
    return ""
