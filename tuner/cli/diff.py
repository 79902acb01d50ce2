from dataclasses import dataclass
from pathlib import Path

import click

from tuner.cli.common import json_option, print_json
from tuner.cli.row_progress import with_progress
from tuner.database.exchange import read_rows
from tuner.database.records import Record, record_of
from tuner.database.rows import Forget, Race
from tuner.database.store import Database
from tuner.report.ordering import size_order
from tuner.support.units import format_us
from tuner.terminal import tables
from tuner.terminal.output import console, say


@dataclass(frozen=True)
class _Difference:
    workload: str
    device: str
    before: Record | None
    after: Record | None

    @property
    def change(self) -> str:
        if not (self.before and self.after):
            return "added" if self.after else "removed"
        before, after = ((side.template, side.schedule, side.pinned) for side in (self.before, self.after))
        return "retimed" if before == after else "changed"

    def item(self) -> dict[str, object]:
        sides = {"before": self.before and vars(self.before), "after": self.after and vars(self.after)}
        return {"workload": self.workload, "device": self.device, "change": self.change, **sides}


def _records(path: Path) -> dict[tuple[str, str], Record]:
    with Database.private() as database:
        rows = with_progress(read_rows(path, records_only=True), str(path))
        database.add(row for row in rows if isinstance(row, Race | Forget))
        return {(race.workload, race.device): record_of(race) for race in database.newest_races()}


def _cell(record: Record | None, other: Record | None) -> str:
    """Describes a record. Where both sides use one template, only the parameters that differ are named."""
    if record is None:
        return ""
    shared = other.schedule.items() if other and other.template == record.template else ()
    words = tables.schedule_words(
        {name: value for name, value in record.schedule.items() if (name, value) not in shared}
    )
    return f"{record.template} {words}\n{format_us(record.time_us)}, {record.speedup:.2f}×{', pinned' * record.pinned}"


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@json_option
def command(a: Path, b: Path, as_json: bool) -> None:
    """Show the records that were added, removed, changed or retimed from A to B: databases or exports."""
    before, after = _records(a), _records(b)
    keys = sorted(before.keys() | after.keys(), key=lambda key: (key[1], size_order(key[0])))
    differences = [
        _Difference(*key, before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)
    ]
    if as_json:
        print_json(difference.item() for difference in differences)
    elif differences:
        rows = [
            [
                each.change,
                f"{each.workload}\n{each.device}",
                _cell(each.before, each.after),
                _cell(each.after, each.before),
            ]
            for each in differences
        ]
        console().print(tables.Listing(("change", "workload", "before", "after"), rows))
    say(f"{len(differences):,} of {len(keys):,} records differ.")
