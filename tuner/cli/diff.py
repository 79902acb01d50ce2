from dataclasses import dataclass
from pathlib import Path

import click

from tuner.cli.common import (
    json_option,
    print_json,
)
from tuner.database.exchange import read_rows
from tuner.database.records import Record, record_of
from tuner.database.rows import Race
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
        same_winner = (self.before.template, self.before.schedule) == (self.after.template, self.after.schedule)
        return "retimed" if same_winner else "changed"

    def item(self) -> dict[str, object]:
        sides = {"before": self.before and vars(self.before), "after": self.after and vars(self.after)}
        return {"workload": self.workload, "device": self.device, "change": self.change, **sides}


def _records(path: Path) -> dict[tuple[str, str], Record]:
    races = [row for row in read_rows(path, records_only=True) if isinstance(row, Race)]
    newest = {(race.workload, race.device): race for race in sorted(races, key=lambda r: (r.created_at, r.id))}
    return {key: record_of(race) for key, race in newest.items()}


def _cell(record: Record | None, other: Record | None) -> str:
    """Of two schedules of one template, just the parameters that differ."""
    if record is None:
        return ""
    shared = other.schedule.items() if other and other.template == record.template else ()
    words = tables.schedule_words(
        {name: value for name, value in record.schedule.items() if (name, value) not in shared}
    )
    return f"{record.template} {words}\n{format_us(record.time_us)}, {record.speedup:.2f}×"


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
