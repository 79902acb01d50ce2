from pathlib import Path

import click

from tuner.cli.common import db_option, say_why_empty
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.page import report_html
from tuner.support.files import replace_atomically
from tuner.support.units import format_bytes
from tuner.terminal.output import say


def _check_target(target: Path, db: Path) -> None:
    if not target.parent.is_dir():
        raise BadInputError(f"cannot write {target}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise BadInputError(f"cannot write {target}: it is not an ordinary file")
    if str(target).removeprefix(str(db.resolve())) in ("", "-wal", "-shm", ".misses"):
        raise BadInputError(f"cannot write {target}: it belongs to the database")


@click.command()
@click.option("-o", "--output", type=Path, metavar="FILE", default="report.html", help="Default: report.html.")
@db_option
def command(output: Path, db: Path) -> None:
    """Write one HTML file that works offline: what won, why, and what is left to gain."""
    target = output.resolve()
    _check_target(target, db)
    with Database.read(db, missing_ok=True) as database:
        html = report_html(database)
        if not database.workloads():
            say_why_empty(database, "records")
    with replace_atomically(target) as draft:
        draft.write_text(html, encoding="utf-8")
    say(f"Wrote {output} ({format_bytes(target.stat().st_size)}).")
