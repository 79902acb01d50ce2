"""Which schedules of a search go on to its race."""

from collections.abc import Mapping

from tuner.space import Candidate

_LEADERS, _UNLIKE = 3, 2
_MARGIN = 1.25  # a noisy moment can make a trial read this much too slow


def _is_unlike(first: Candidate, second: Candidate) -> bool:
    return first.template != second.template or len(first.schedule.items() - second.schedule.items()) > 1


def diverse_leaders(times_us: Mapping[Candidate, float | None], best_us: float) -> list[Candidate]:
    """Of those close to the best: the fastest few, each template's fastest, and a few that are unlike the others.

    A schedule ranks otherwise alone or among a model's other kernels, and near copies of the leader move with it.
    """
    timed = {each: time_us for each, time_us in times_us.items() if time_us and time_us <= _MARGIN * best_us}
    close = sorted(timed, key=timed.__getitem__)
    chosen, unlike = close[:_LEADERS], 0
    for candidate in close[_LEADERS:]:
        if all(candidate.template != other.template for other in chosen):
            chosen.append(candidate)
        elif unlike < _UNLIKE and all(_is_unlike(candidate, other) for other in chosen):
            chosen.append(candidate)
            unlike += 1
    return chosen
