"""Which parameters set a template's fastest schedules apart, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

from tuner.database.rows import Trial
from tuner.search.studies import study_of
from tuner.space import Schedule

FEWEST_TRIALS = 10
_FEWEST_LEADERS = 5
_UNREAD: dict[str, Any] = dict.fromkeys(("id", "run", "workload", "device", "template", "source_hash", "toolchain"), "")


class _SharedChoices(CategoricalDistribution):
    """All trials share one instance, which Optuna would copy and compare value by value for each of them."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __deepcopy__(self, copied: object) -> "_SharedChoices":
        return self


def _trial(time_us: float, schedule: Schedule, varied: Mapping[str, BaseDistribution]) -> Trial:
    """The analysis reads only a trial's time and the parameters that vary."""
    return Trial(**_UNREAD, schedule={name: schedule[name] for name in varied}, status="ok", time_us=time_us)


def importance(timed: Sequence[tuple[float, Schedule]]) -> Mapping[str, float]:
    """Returns shares that add up to 1, largest first, or none where too few trials were timed or nothing varies.

    The fastest trials are compared with an even spread over the values tried, not with the other trials: a guided
    search settles first on what matters most, which would then seem to matter least.
    """
    names = timed[-1][1].keys()
    ranked = sorted((pair for pair in timed if pair[1].keys() == names), key=itemgetter(0))
    tried = {name: list({schedule[name]: None for _, schedule in ranked}) for name in names}
    varied: dict[str, BaseDistribution] = {name: _SharedChoices(tried[name]) for name in names if len(tried[name]) > 1}
    if len(ranked) < FEWEST_TRIALS or not varied or ranked[0][0] == ranked[-1][0]:
        return {}
    # Slower trials cannot change the result, and adding them to the study would cost far more than the analysis.
    leaders = max(_FEWEST_LEADERS, len(ranked) // 10)
    study = study_of([_trial(*pair, varied) for pair in ranked[: leaders + 1]], varied)
    evaluator = PedAnovaImportanceEvaluator(target_quantile=(leaders - 0.5) / (leaders + 1), evaluate_on_local=False)
    with warnings.catch_warnings(action="ignore"):
        return get_param_importances(study, evaluator=evaluator)
