"""CSV shape lists: a header of field names, then a workload a row."""

import re
from decimal import Decimal
from difflib import get_close_matches
from functools import cache

from tuner.errors import BadInputError, unknown
from tuner.inputs.cells import column_names, find_row, refuse_swallowed_rows, rows
from tuner.inputs.job import COMMENT_KEYS, COMMON_KEYS, LABEL_KEYS, OPERATOR_KEYS, Draft, located
from tuner.workloads import registry

_MISSPELLING = 0.65  # the least likeness to a known column
# As other tuners' shape lists name them. Beside `outdtype`, their `dtype` is the type of both operands.
_ALIASES = {"b": "batch", "q_dtype_w": "weights", "q_dtype_a": "inputs", "out_dtype": "outdtype"}
_COMMENT = re.compile(r"#+(?![#\d]).")  # "#" may head a column, and "#1" may be a label
_DECIMAL_COMMA = re.compile(r"^(\d+),(00?)$")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]{1,30})?e\+?[0-9]{1,2}", re.IGNORECASE)


@cache
def _known_columns() -> tuple[str, ...]:
    names = [field.name for operator in registry.operators().values() for field in operator.fields]
    return tuple(dict.fromkeys([*COMMON_KEYS, *names, "outdtype"]))


def _columns(cells: list[str]) -> list[str]:
    return [_ALIASES.get(column, column) for column in column_names(cells)]


def _is_header(cells: list[str]) -> bool:
    """A header names several known columns; one or two may also occur in a title or a comment."""
    if _COMMENT.match(cells[0]):
        return False
    columns = set(_columns(cells)) - {""}
    known = columns.intersection(_known_columns())
    least = 3 if known != columns else 2
    return len(known) + ("workload" in known) >= least


def has_header(start: str) -> bool:
    return find_row(start, _is_header) is not None


def _implied_operator(columns: list[str]) -> str:
    """The one operator that has all of its required fields in the table, and the most of the table's columns."""
    shared = {
        operator.name: sum(field.name in columns for field in operator.fields)
        for operator in registry.operators().values()
        if all(field.name in columns for field in operator.fields if field.default is None and field.name != "dtype")
    }
    fitting = [name for name, count in shared.items() if count == max(shared.values())]
    if len(fitting) != 1:
        raise BadInputError(f"add an op column: these columns fit {' and '.join(fitting) or 'no operator'}")
    return fitting[0]


def _foreign_columns(columns: list[str]) -> list[str]:
    """The columns that are not fields, and so are left out. One that looks like a misspelt field is refused."""
    foreign = [column for column in columns if column and column not in _known_columns()]
    for column in filter(None, columns):
        if column in foreign and re.search("._dtype|dtype_.", column):
            raise BadInputError(f"the column {column[:80]!r} holds a type, and only dtype, weights and inputs can")
        if column in foreign and get_close_matches(column, _known_columns(), cutoff=_MISSPELLING):
            raise unknown("column", column, _known_columns())
        if column not in foreign and columns.count(column) > 1:
            raise BadInputError(f"the column {column} is given twice")
    return foreign


def _plain_number(column: str, cell: str) -> str:
    """Spreadsheets write 128 as 128,0 or 1.28E+02. They also round 1024 to 1.02E+03, which cannot be undone."""
    if column not in _known_columns() or column in (*LABEL_KEYS, *COMMENT_KEYS):
        return cell
    if not _SCIENTIFIC.fullmatch(cell):
        return _DECIMAL_COMMA.sub(r"\1.\2", cell)
    number = Decimal(cell.replace(",", "."))
    if int(number.as_tuple().exponent) > 0:
        raise BadInputError(f"{column} is {cell}, which may have been rounded; write all of its digits")
    return str(int(number)) if number == int(number) else cell


def _entry(columns: list[str], cells: list[str]) -> dict[str, str]:
    """A blank cell leaves its field at the default, so that operators can share a table."""
    if any(columns[len(cells) :]) or any(cells[len(columns) :]):
        raise BadInputError(f"the row has {len(cells)} cells, and the header has {len(columns)}")
    if _COMMENT.match(cells[0]):
        raise BadInputError(f"{cells[0][:80]!r} may be a label or a comment; remove the # or the row")
    entry = {column: _plain_number(column, cell) for column, cell in zip(columns, cells, strict=False) if cell}
    if "" in entry:
        raise BadInputError(f"{entry[''][:80]!r} is in a column with no name")
    if output := entry.pop("outdtype", None):
        entry = dict.fromkeys(("weights", "inputs") if "dtype" in entry else (), entry.get("dtype", "")) | entry
        entry["dtype"] = output
    return entry


def read(text: str, name: str, draft: Draft) -> None:
    if not (found := find_row(text, _is_header)):
        raise BadInputError(f"{name}:1: expected a header of field names, such as op, the sizes, dtype and count")
    header_line, delimiter = found
    with located(name):
        draft.require_room(sum(1 for _ in rows(text, name, delimiter, header_line)) - 1)
    table = rows(text, name, delimiter, header_line)
    columns = _columns(next(table)[1])
    numbered = not columns[0]  # pandas writes its index under a blank heading
    with located(f"{name}:{header_line}"):
        foreign = _foreign_columns(columns)
        implied = {} if set(columns).intersection(OPERATOR_KEYS) else {"op": _implied_operator(columns)}
    draft.skipped += [f"{name}:{header_line}: the column {column[:80]!r}, which is no field" for column in foreign]
    for number, cells in table:
        if _columns(cells[:1]) == columns[:1] and _columns(cells) == columns:
            continue  # files were joined
        with located(f"{name}:{number}"):
            refuse_swallowed_rows(cells, delimiter, len(cells) - 1)  # a label may have several lines
            entry = _entry(columns, ["", *cells[1:]] if numbered and cells[0].isdecimal() else cells)
        draft.add_entry(implied | {key: cell for key, cell in entry.items() if key not in foreign}, f"{name}:{number}")
