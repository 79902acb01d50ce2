"""`tuner report`."""

from pathlib import Path

import click

from tuner.cli.common import db_option, say_why_empty
from tuner.database.exporting import output_file
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.page import report_html
from tuner.support.units import format_bytes
from tuner.terminal.output import say


def _is_page(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(14).lower()
    return file.suffix.lower() in (".html", ".htm") or start in (b"", b"<!doctype html")


def _check_target(target: Path) -> None:
    """`output_file` protects databases. A slip of -o must not cost an export or a log either."""
    if not target.parent.is_dir():
        raise BadInputError(f"cannot write {target}: there is no folder {target.parent}")
    if target.is_file() and not _is_page(target):
        raise BadInputError(f"cannot write {target}: it exists and is not a web page; choose another name with -o")


@click.command()
@click.option("-o", "--output", type=Path, metavar="FILE", default="report.html", help="Default: report.html.")
@db_option
def command(output: Path, db: Path) -> None:
    """Write one HTML file that works offline: what won, why, and what is left to gain."""
    target = output.resolve()
    _check_target(target)
    with output_file(target, db) as draft, Database.read(db, missing_ok=True) as database:
        draft.write_text(report_html(database), encoding="utf-8")
        if not database.workloads():
            say_why_empty(database, "records")
    say(f"Wrote {output} ({format_bytes(target.stat().st_size)}).")
