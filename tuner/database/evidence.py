"""Which trials still hold, where a schedule was tried more than once with different results."""

from collections import defaultdict
from collections.abc import Sequence

from tuner.database.rows import Race, Trial
from tuner.space import Candidate


def _raced(record: Race | None) -> dict[Candidate, str]:
    """When the record's finalists passed their checks."""
    if not record or record.withdrawn:
        return {}
    finalists = (Candidate(each["template"], each["schedule"]) for each in record.finalists)
    return dict.fromkeys([record.candidate, *finalists], record.created_at)


def standing_trials(trials: Sequence[Trial], record: Race | None) -> list[Trial]:
    """Leaves out the failures that a later success overturned, and the times of schedules that still fail.

    The trials come oldest first. A wrong result may show only in a finalist's checks, so only a race overturns it.
    """
    raced_at = defaultdict(str, _raced(record))
    passed_at = defaultdict(str, {trial.candidate: trial.created_at for trial in trials if trial.time_us})

    def is_overturned(failure: Trial) -> bool:
        retried_at = "" if failure.status == "wrong" else passed_at[failure.candidate]
        return failure.created_at < max(retried_at, raced_at[failure.candidate])

    kept = [trial for trial in trials if trial.time_us or not is_overturned(trial)]
    failing = {trial.candidate for trial in kept if not trial.time_us}
    return [trial for trial in kept if not (trial.time_us and trial.candidate in failing)]
