"""Stored trials as Optuna studies, for `optuna.visualization` and optuna-dashboard."""

import sqlite3
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from tuner.database.evidence import standing_trials
from tuner.database.rows import Trial
from tuner.database.store import Database
from tuner.errors import BadInputError, unknown
from tuner.runtime.settings import served_database
from tuner.space import Schedule, Value
from tuner.support.paths import PathLike
from tuner.workloads import registry
from tuner.workloads.workload import Workload, parse_workload

DISTURBED = "disturbed"  # a trial's user attribute: other load on the device may have made its time too long
_LONGEST_NAME = 500  # that an Optuna storage holds


def quiet_study(**options: Any) -> optuna.Study:
    """Creating a study is the only step here that logs. The caller's own use of Optuna keeps its verbosity."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(pruner=optuna.pruners.NopPruner(), **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _numbers_first(value: Value) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, str(value))


def distributions_of(schedules: Iterable[Schedule]) -> dict[str, BaseDistribution]:
    """The values that each parameter took, with numbers in order, so that a plot's axes are."""
    values: defaultdict[str, set[Value]] = defaultdict(set)
    for schedule in schedules:
        for name, value in schedule.items():
            values[name].add(value)
    return {name: CategoricalDistribution(sorted(taken, key=_numbers_first)) for name, taken in values.items()}


def _optuna_trial(trial: Trial, previous: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A row says only when its trial ended, so the trial is taken to start when the one before it ended."""
    attributes = {"status": trial.status, "log": trial.log, DISTURBED: bool(trial.disturbed), **trial.resources}
    converted = optuna.trial.create_trial(
        state=TrialState.COMPLETE if trial.time_us else TrialState.FAIL,
        value=trial.time_us,
        params=dict(trial.schedule),
        distributions={name: distributions[name] for name in trial.schedule},
        user_attrs={name: value for name, value in attributes.items() if value},
    )
    converted.datetime_start, converted.datetime_complete = (  # Optuna keeps local times
        datetime.fromisoformat(row.created_at).astimezone().replace(tzinfo=None)
        for row in (previous if previous.run == trial.run and previous.created_at < trial.created_at else trial, trial)
    )
    return converted


def study_of(
    trials: Sequence[Trial], distributions: dict[str, BaseDistribution] | None = None, **options: Any
) -> optuna.Study:
    """A study of one template's trials, whose value is `time_us`. `options` go to `optuna.create_study`."""
    distributions = distributions or distributions_of(trial.schedule for trial in trials)
    found = quiet_study(**options)
    found.add_trials(_optuna_trial(trial, trials[max(at - 1, 0)], distributions) for at, trial in enumerate(trials))
    return found


def _by_template(database: Database, workload: str, device: str) -> dict[str, list[Trial]]:
    """Each template's trials, of the version of its kernel that was tuned last. Older times are not comparable.

    A schedule that is known to fail keeps no time, so that it cannot be a study's best.
    """
    trials = database.rows(Trial, workload=workload, device=device)
    versions = {trial.template: trial.source_hash for trial in trials}
    races = (r for r in database.newest_races(workload, device) if r.source_hash == versions.get(r.template))
    current = [trial for trial in trials if trial.source_hash == versions[trial.template]]
    timed = {trial.id for trial in standing_trials(current, next(races, None)) if trial.time_us}
    shown = [trial for trial in current if trial.id in timed or not trial.time_us]
    return {template: [trial for trial in shown if trial.template == template] for template in versions}


def _named_study(trials: Sequence[Trial], storage: RDBStorage | None = None, number: int = 0) -> optuna.Study:
    labels = {name: getattr(trials[0], name) for name in ("workload", "template", "device")}
    name = " · ".join(labels.values())
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]} {number}"
    found = study_of(trials, study_name=name, storage=storage)
    for label, text in labels.items():
        found.set_user_attr(label, text)
    if storage:  # optuna-dashboard labels its axes with this
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            found.set_metric_names(["time_us"])
    return found


def _last_tuned(database: Database, text: str, device: str | None) -> tuple[str, str]:
    """The workload's canonical text, and the key of the matching device on which it was tuned last."""
    is_built_in = text.partition(":")[0].strip().lower() in registry.operators()
    found = []
    for key, described in database.devices().items():
        if device in (None, "auto", key) or str(device).partition(":")[0] == described.kind:
            canonical = parse_workload(text, described.kind).text if is_built_in else text
            statement = "SELECT max(created_at) AS last FROM trials WHERE workload = ? AND device = ?"
            found += [
                (row["last"], canonical, key) for row in database.query(statement, (canonical, key)) if row["last"]
            ]
    if not found:
        raise BadInputError(f"{database.path} has no trials of {text[:200]}" + (f" on {device}" if device else ""))
    return max(found)[1:]


def study(
    workload: str | Workload, template: str | None = None, device: object = None, db: PathLike | None = None
) -> optuna.Study:
    """One template's trials of a workload, as an in-memory Optuna study. Values are microseconds.

    By default the template is that of our best schedule, and the device is the one on which it was tuned last.
    `device` is "cpu", "cuda", a torch.device or a record's `device`.
    """
    with Database.read(served_database(db)) as database:
        text, key = _last_tuned(database, str(workload), None if device is None else str(device))
        trials = _by_template(database, text, key)
        raced = [race.template for race in database.newest_races(text, key) if race.template in trials]
    if template is None:
        fastest = min(trials, key=lambda name: min(trial.time_us or float("inf") for trial in trials[name]))
        template = raced[0] if raced else fastest
    if template not in trials:
        raise unknown("template", template, trials)
    return _named_study(trials[template])


def export_studies(database: Database, target: Path, matches: Callable[[str], bool]) -> int:
    """Write an Optuna storage with a study for each workload, device and template, and count the studies."""
    tuned = list(database.query("SELECT DISTINCT workload, device FROM trials ORDER BY 1, 2"))

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(target)
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")  # Optuna commits each trial
        return connection

    storage, count = RDBStorage("sqlite://", engine_kwargs={"creator": connect}), 0
    try:
        for row in tuned:
            if matches(row["workload"]):
                for trials in _by_template(database, row["workload"], row["device"]).values():
                    _named_study(trials, storage, count := count + 1)
    finally:
        storage.remove_session()
        storage.engine.dispose()
    return count
