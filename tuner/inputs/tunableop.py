"""PyTorch TunableOp files, tuned or untuned. They have no header, and each row starts with a signature.

TunableOp writes each signature once, however often it was called. A count above 1 only means that files were joined.
"""

import re

from tuner.errors import BadInputError
from tuner.inputs.cells import find_row, refuse_swallowed_rows, rows
from tuner.inputs.job import Draft, located
from tuner.inputs.recorded import InexpressibleError, readers

_SIGNATURE = re.compile(r"([a-z0-9]*tunableop)_\S+")


def _is_row(cells: list[str]) -> bool:
    first = cells[0].lower()
    return len(cells) > 1 and (first == "validator" or _SIGNATURE.fullmatch(first) is not None)


def recognises(start: str) -> bool:
    return find_row(start, _is_row) is not None


def _read_row(cells: list[str], location: str, draft: Draft) -> None:
    signature, parameters, *_ = [*(cell.lower() for cell in cells), ""]
    try:
        with located(location):
            if not (match := _SIGNATURE.fullmatch(signature)):
                raise BadInputError(f"expected a TunableOp signature, not {cells[0][:80]!r}")
            if not (read_row := readers("TUNABLEOP_ROWS").get(match[1])):
                raise InexpressibleError(f"no operator matches {cells[0][:120]}")
            entry = read_row(signature, parameters)
    except InexpressibleError as reason:
        draft.skipped.append(f"{location}: {reason}")
    else:
        draft.add_entry(entry, location)


def read(text: str, name: str, draft: Draft) -> None:
    first_line, delimiter = find_row(text, _is_row) or (1, ",")
    with located(name):
        draft.require_room(sum(1 for _ in rows(text, name, delimiter, first_line)))
    for number, cells in rows(text, name, delimiter, first_line):
        with located(f"{name}:{number}"):
            refuse_swallowed_rows(cells, delimiter)
        if cells[0].lower() != "validator" and not cells[0].startswith("#"):
            _read_row(cells, f"{name}:{number}", draft)
