"""The job of `tuner pin`: check and time one schedule, and then serve it whatever the race says."""

from collections.abc import Iterator

from tuner import fields
from tuner.backends.device import Device
from tuner.database.rows import Run
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerError, unknown
from tuner.job import preflight
from tuner.job.clock import Clock
from tuner.job.progress import Progress
from tuner.job.session import Session, Summary
from tuner.job.settings import Settings
from tuner.job.task import Task
from tuner.space import Candidate, Schedule, Space
from tuner.workers.builders import Builders
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Request, Workload, parse_workload, split_text


def _read_schedule(text: str, space: Space) -> Schedule:
    """Values are matched as text against the space's own, so that nothing else can reach a compiler."""
    try:
        given = split_text(f":{text}")[1]
    except BadInputError as error:
        raise BadInputError(f"--schedule {str(error).replace(':', '', 1)}") from None
    names, schedule = {name.lower(): name for name in space.parameters}, {}
    for key, written in given.items():
        if key not in names:
            raise unknown("parameter", key, space.parameters)
        values = {fields.write(value).lower(): value for value in space.parameters[names[key]]}
        if written.lower() not in values:
            raise BadInputError(f"{names[key]} must be one of {', '.join(values)}, not {written[:80]!r}")
        schedule[names[key]] = values[written.lower()]
    if missing := [name for name in space.parameters if name not in schedule]:
        example = ",".join(f"{name}={fields.write(value)}" for name, value in (space.default() or {}).items())
        raise BadInputError(f"the schedule needs {missing[0]} and every other parameter, as in the default: {example}")
    if broken := space.broken_constraint(schedule):
        raise BadInputError(f"the schedule breaks the constraint: {broken}")
    return {name: schedule[name] for name in space.parameters}


def read_candidate(workload: Workload, device: Device, template_name: str, schedule_text: str) -> Candidate:
    """Raises BadInputError unless the template takes the workload on the device, and its space holds the schedule."""
    templates = registry.templates(workload.operator)
    if template_name not in templates:
        raise unknown(f"{workload.operator.name} template", template_name, templates)
    usable = {template.name: template for template in usable_templates(workload, device)}
    if template_name not in usable:
        others = f"choose from {', '.join(usable)}" if usable else preflight.why_untunable(workload, device)
        raise BadInputError(f"{template_name} does not take {workload} on {device.key}: {others}")
    space = usable[template_name].implementation().space(workload, device)
    return Candidate(template_name, _read_schedule(schedule_text, space))


class PinTask(Task):
    def __init__(self, request: Request, device: Device, candidate: Candidate) -> None:
        super().__init__(request, device)
        self._candidate = candidate

    def _find_pin(self) -> Candidate:
        return self._candidate

    def open(self, database: Database, toolchain: str | None) -> None:
        super().open(database, toolchain)
        if fault := self.withdrawn.get(self._candidate):
            advice = "pin another" if fault == "wrong" else "pin another, or run `tuner forget` first"
            raise TunerError(f"that schedule was withdrawn, because a check of it ended as {fault}: {advice}")
        self.queued = [self._candidate]
        self.times_us.pop(self._candidate, None)  # an earlier timeout or build error may have been the machine's
        self.first_fault = None
        if stored := self.stored_race:
            self.request = Request(self.workload, stored.count, stored.label)

    def is_up_to_date(self, toolchain: str | None) -> bool:
        return False

    def finish(self, failure: str | None = None) -> None:
        super().finish(failure or (None if self.has_new_race else "it was not pinned"))


def pin(workload_text: str, template_name: str, schedule_text: str, settings: Settings, started_at: float) -> Summary:
    """Pins the schedule on each device model that is present."""
    with Session(settings) as session:
        request = Request(parse_workload(workload_text, session.device_kind))

        def make_tasks(device: Device, database: Database, builders: Builders) -> Iterator[Task]:
            yield PinTask(request, device, read_candidate(request.workload, device, template_name, schedule_text))

        for device in session.local_devices:
            read_candidate(request.workload, device, template_name, schedule_text)
        if session.local_devices:
            preflight.require_tunable([request], session.local_devices)
        clock = Clock(started_at, None)
        return session.run(Run(command="pin", settings=settings.stored()), make_tasks, clock, Progress(clock))
