"""Chooses a cover: a few sizes to tune, from which all the sizes between them can borrow a schedule."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product

from tuner.backends.device import Device
from tuner.errors import BadInputError
from tuner.runtime.neighbours import NEAR, size_names
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Workload

_WIDEST_STEP = NEAR * NEAR  # each size between two rungs is then near one of them
_OUTLIERS = 0.005  # the share of sampled traffic at each end that does not stretch a cover
Axis = Sequence[str]  # size fields that are always equal, such as the queries and keys of self-attention


def _round_size(least: float, ideal: float, greatest: float) -> int:
    """A size within the bounds with as few binary digits as can be, since tiles divide such sizes."""
    for shift in reversed(range(int(ideal).bit_length())):
        if least <= (size := round(ideal / 2**shift) << shift) <= greatest:
            return size
    return int(greatest)


def _ladder(rungs: Collection[int]) -> list[int]:
    """Adds the fewest sizes that leave no step too wide."""
    ladder = [min(rungs)]
    for _, top in pairwise(sorted(rungs)):
        while top > _WIDEST_STEP * (last := ladder[-1]):
            steps = math.ceil(math.log(top / last, _WIDEST_STEP) - 1e-9)
            ideal = last * (top / last) ** (1 / steps)
            ladder.append(_round_size(top / _WIDEST_STEP ** (steps - 1), ideal, last * _WIDEST_STEP))
        ladder.append(top)
    return ladder


def _axes(workloads: Collection[Workload]) -> list[Axis]:
    by_values = defaultdict(list)
    for name in size_names(next(iter(workloads)).operator):
        by_values[tuple(workload[name] for workload in workloads)].append(name)
    return [names for values, names in by_values.items() if len(set(values)) > 1]


def _templates(workload: Workload, device: Device) -> frozenset[str]:
    return frozenset(template.name for template in usable_templates(workload, device))


def _resized(workload: Workload, sizes: Mapping[str, int]) -> Workload | None:
    with suppress(BadInputError):  # sizes that contradict each other
        return workload.replace(**sizes)
    return None


def _template_boundaries(by_templates: Collection[Sequence[Workload]], name: str) -> set[int]:
    """The sizes at which other templates take over. A schedule from below such a size may be of no use above it."""
    spans = [(min(sizes), max(sizes)) for group in by_templates if (sizes := [workload[name] for workload in group])]
    return {least for least, _ in spans if any(greatest < least for _, greatest in spans)}


def _sampled_ends(calls: Mapping[Workload, float], axis: Axis, device: Device) -> set[int]:
    """Leaves out the rarest extremes, and then rounds outwards, because later calls will pass the ends of a sample."""
    ordered = sorted(calls, key=lambda workload: workload[axis[0]])
    totals = list(accumulate(calls[workload] for workload in ordered))
    first, last = (ordered[bisect_left(totals, share * totals[-1])] for share in (_OUTLIERS, 1 - _OUTLIERS))
    least, greatest = first[axis[0]], last[axis[0]]
    lower, unit = 1 << least.bit_length() - 1, 1 << max(0, greatest.bit_length() - 2)
    smaller = _resized(first, dict.fromkeys(axis, lower))
    may_lower = smaller and _templates(smaller, device) == _templates(first, device)
    return {lower if may_lower else least, math.ceil(greatest / unit) * unit}


def _rungs_around(ladder: Sequence[int], size: int) -> tuple[int, ...]:
    """The nearer rung comes first. A size on a rung has one, and a size beyond the ladder none."""
    if not ladder[0] <= size <= ladder[-1]:
        return ()
    above = ladder[at := bisect_left(ladder, size)]
    if above == size:
        return (size,)
    below = ladder[at - 1]
    return (below, above) if size * size < below * above else (above, below)


def cover(
    calls: Mapping[Workload, float], device: Device, exact: Collection[Workload] = (), sampled: bool = False
) -> dict[Workload, int]:
    """The workloads to tune, each with the calls that will use its schedule. `calls` differ only in their sizes.

    Each varying size gets a ladder. The ladders form a grid, and the cover is the corners of the cells that have calls,
    and the `exact` workloads. With `sampled`, the calls are a sample of traffic rather than a whole range.
    """
    by_templates = defaultdict(list)
    for workload in calls:
        by_templates[_templates(workload, device)].append(workload)
    axes, ladders = _axes(calls), []
    sample = {workload: count for workload, count in calls.items() if sampled and workload not in exact}
    for axis in axes:
        sizes = [workload[axis[0]] for workload in calls]
        ends = _sampled_ends(sample, axis, device) if sample else {min(sizes), max(sizes)}
        boundaries = _template_boundaries(by_templates.values(), axis[0])
        rungs = ends | {size for size in boundaries if min(ends) < size < max(ends)}
        ladders.append(_ladder(rungs | {workload[axis[0]] for workload in exact if len(axes) == 1}))

    weights: defaultdict[tuple[int, ...], float] = defaultdict(float)
    for workload, count in calls.items():
        corners = product(*(_rungs_around(rungs, workload[axis[0]]) for axis, rungs in zip(axes, ladders, strict=True)))
        for position, corner in enumerate(corners):
            weights[corner] += count if position == 0 and workload not in exact else 0
    chosen = Counter({workload: round(calls[workload]) for workload in exact})
    for corner, weight in sorted(weights.items()):
        fields = {name: size for axis, size in zip(axes, corner, strict=True) for name in axis}
        if (resized := _resized(next(iter(calls)), fields)) and usable_templates(resized, device):
            chosen[resized] += round(weight)
    return {workload: max(1, count) for workload, count in chosen.items()}
