"""What many tests share: running the command, and planting records without a search."""

import json
from dataclasses import dataclass

from click.testing import CliRunner

from tuner.backends import toolchain
from tuner.backends.cpu.hardware import cpu_device
from tuner.cli.main import run
from tuner.database.rows import DeviceModel, Race
from tuner.database.store import Database
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def tuner_command(*arguments):
    """Run `tuner` in this process."""
    with CliRunner().isolation() as (stdout, stderr, _):
        status = run([str(argument) for argument in arguments])
        return Finished(status, stdout.getvalue().decode(), stderr.getvalue().decode())


def made_up_race(text, device=None, won=True, **changes):
    """A race with invented times, for the default schedule of the first template that takes the workload."""
    device = device or cpu_device()
    workload = parse_workload(text, device.kind)
    template = usable_templates(workload, device)[0]
    schedule = dict(changes.pop("schedule", None) or template.implementation().space(workload, device).default())
    own_us = 100.0 if won else 400.0
    columns = {
        "run": "planted",
        "workload": workload.text,
        "device": device.key,
        "template": template.name,
        "schedule": schedule,
        "source_hash": template.source_hash,
        "toolchain": toolchain(device.kind),
        "own_us": own_us,
        "baseline": "eager",
        "baseline_us": 200.0,
        "speedup_low": 190.0 / own_us,
        "speedup_high": 210.0 / own_us,
        "winner": template.name if won else "torch",
        "winner_schedule": schedule if won else {},
        "wins_eagerly": won,
        "flops": workload.operator.flops(workload),
        "bytes_moved": workload.operator.bytes_moved(workload),
    }
    return Race(**columns | changes)


def plant(db, *texts, device=None, **changes):
    """Store a made-up race for each workload."""
    races = [made_up_race(text, device, **changes) for text in texts]
    with Database.write(db) as database:
        database.add([DeviceModel.of(device or cpu_device()), *races])
    return races
