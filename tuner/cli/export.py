import sys
from collections.abc import Callable
from pathlib import Path

import click

from tuner.cli.common import db_option, filter_argument
from tuner.cli.row_progress import with_progress
from tuner.database.exchange import stored_rows
from tuner.database.exporting import export, export_lines, is_snapshot_name, output_file
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.terminal.output import say
from tuner.workloads.filters import parse_filter


def _filter(database: Database, text: str) -> Callable[[str], bool]:
    workloads = database.workloads()
    matches = parse_filter(text, workloads)
    if not any(map(matches, workloads)):
        raise BadInputError(f"no workload in {database.path} matches {text[:200]!r}, so there is nothing to export")
    return matches


def _export_studies(database: Database, file: Path, matches: Callable[[str], bool]) -> None:
    from tuner.search.studies import export_studies  # only this option is worth the import of Optuna

    with output_file(file, database.path) as draft:
        if not (studies := export_studies(database, draft, matches)):
            raise BadInputError(f"{database.path} has no trials to export")
    say(f"Wrote {file}. Studies: {studies:,}. View them with: optuna-dashboard sqlite:///{file}")


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@filter_argument
@click.option("--records", "records_only", is_flag=True, help="Leave out trials, runs and superseded races.")
@click.option("--optuna", "as_studies", is_flag=True, help="Write the trials as an Optuna storage.")
@db_option
def command(file: Path, filter_text: str | None, records_only: bool, as_studies: bool, db: Path) -> None:
    """Write the database to FILE as sorted JSON Lines, gzipped if FILE ends in .gz; - is standard output.

    A FILE that ends in .db gets a snapshot of the records instead: one small SQLite file to serve from.
    FILTER is a partial workload, such as matmul or matmul:k=768.
    """
    if as_studies and (records_only or str(file) == "-"):
        raise BadInputError("--optuna writes trials to an SQLite file, so it takes neither --records nor -")
    with Database.read(db) as database:
        matches = _filter(database, filter_text) if filter_text else None
        if as_studies:
            _export_studies(database, file, matches or bool)
            return
        rows = with_progress(stored_rows(database, records_only or is_snapshot_name(file), matches), str(db))
        if str(file) == "-":
            sys.stdout.writelines(export_lines(rows))
            sys.stdout.flush()
        else:
            export(rows, file, db)
            say(f"Wrote {file}.")
