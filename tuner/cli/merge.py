from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from tuner.cli.common import db_option, json_option, print_json
from tuner.cli.row_progress import with_progress
from tuner.database.exchange import read_rows
from tuner.database.merging import merge
from tuner.terminal.output import say


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@json_option
@db_option
def command(files: tuple[Path, ...], as_json: bool, db: Path) -> None:
    """Add the rows of other databases or exports to this one. If any row is invalid, nothing is added.

    A FILE that ends in .gz is unzipped, and - is standard input.
    """
    tallies = merge(db, ((str(file), with_progress(read_rows(file), str(file))) for file in files))
    soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    for tally in tallies:
        say(f"{tally.file}: {tally.added:,} of {tally.rows:,} rows were new.")
        if tally.newest > soon:
            say(f"warning: {tally.file} has rows dated {tally.newest}; until then, they outrank what is tuned here")
    if as_json:
        print_json({"file": tally.file, "rows": tally.rows, "added": tally.added} for tally in tallies)
