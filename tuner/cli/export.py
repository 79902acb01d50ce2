import sys
from pathlib import Path

import click

from tuner.cli.common import db_option
from tuner.database.exchange import export, export_lines, stored_rows
from tuner.database.store import Database
from tuner.terminal.output import say


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--records", "records_only", is_flag=True, help="Leave out trials, runs and superseded races.")
@db_option
def command(file: Path, records_only: bool, db: Path) -> None:
    """Write the database to FILE as sorted JSON Lines; - is standard output.

    A FILE that ends in .db gets a snapshot of the records instead: one SQLite file, which opens in a read-only folder.
    """
    with Database.read(db) as database:
        if str(file) == "-":
            sys.stdout.writelines(export_lines(stored_rows(database, records_only)))
            sys.stdout.flush()
        else:
            export(database, file, records_only)
            say(f"Wrote {file}.")
