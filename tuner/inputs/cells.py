"""Rows of cells, as spreadsheets save them."""

import csv
import re
from collections.abc import Callable, Iterator

from tuner.errors import BadInputError
from tuner.inputs.lines import Lines

_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 100


def column_names(cells: list[str]) -> list[str]:
    """`KV heads` names the column `kv_heads`."""
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def find_row(text: str, wanted: Callable[[list[str]], object]) -> tuple[int, str] | None:
    """The line near the top whose cells are wanted, and the delimiter that parts it into the most cells."""
    for number, line in Lines(text[: csv.field_size_limit()]).numbered():
        if number > _SEARCHED_LINES:
            break
        delimiter = max(_DELIMITERS, key=line.count)
        if any(wanted(cells) for _, cells in rows(line, "", delimiter)):
            return number, delimiter
    return None


def refuse_swallowed_rows(cells: list[str], delimiter: str, least: int = 0) -> None:
    """A stray quote runs on to the next one. Its cell then holds a line break and `least` delimiters or more."""
    for cell in cells:
        if "\n" in cell and cell.count(delimiter) >= least:
            raise BadInputError("a quote opens here and takes in the next row; close it or remove it")


def rows(text: str, name: str, delimiter: str, first_line: int = 1) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, stripped, with the line on which it starts."""
    lines, parting = Lines(text), re.escape(delimiter)
    for _ in range(first_line - 1):
        next(lines, "")
    empty_rows = re.compile(rf'(?:[\s{parting}]*\n|(?: *""{parting})* *""\n| *#[^\n{parting}]*+[\s{parting}]*\n)*+')
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        while (number := lines.skip(empty_rows)) and (row := next(reader, None)) is not None:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and sum(map(bool, cells)) == 1):
                yield number, cells
    except csv.Error as error:
        raise BadInputError(f"{name}:{number}: {error}") from None
