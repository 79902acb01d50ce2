"""Chooses which schedules to try next."""

from typing import TYPE_CHECKING, TypeAlias

from tuner.errors import BadInputError, unknown

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SAMPLERS = ("model", "tpe", "random", "exhaustive")
Sampler: TypeAlias = "str | BaseSampler"


def sampler_name(sampler: Sampler) -> str:
    """What a run stores for its sampler. Anything but one of SAMPLERS or an Optuna sampler is bad input."""
    if isinstance(sampler, str):
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        return sampler
    from optuna.samplers import BaseSampler

    if not isinstance(sampler, BaseSampler):
        raise BadInputError(
            f"sampler must be one of {', '.join(SAMPLERS)}, or an instance of an Optuna sampler, not {sampler!r:.80}"
        )
    return type(sampler).__name__
