"""Decides what each argument is, and which reader a file needs."""

import gzip
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from tuner.errors import BadInputError
from tuner.inputs import shape_table, suites, text_list, toml_job, trace, tunableop
from tuner.inputs.job import Draft, Job
from tuner.support.units import format_bytes
from tuner.workloads import registry
from tuner.workloads.workload import Request, Workload, parse_workload

MAX_TRACE_BYTES = 1 << 30
MAX_OTHER_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 20
_SNIFFED_CHARACTERS = 20_000
Reader = Callable[[str, str, Draft], None]  # takes a file's text and its name


def _plain_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    limit = MAX_TRACE_BYTES if _plain_suffix(path) == ".json" else MAX_OTHER_BYTES
    data = bytearray()
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > limit:
                    raise BadInputError(f"{path}: its content is larger than the limit of {format_bytes(limit)}")
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        hint = "" if path.suffix or path.parent.name else f" (operators: {', '.join(registry.operators())})"
        raise BadInputError(f"{path}: no such file{hint}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _reader(path: Path, text: str) -> Reader:
    """The content helps to choose the reader: a pipe has no suffix, and .txt or .csv may hold three formats."""
    suffix, start = _plain_suffix(path), text[:_SNIFFED_CHARACTERS]
    if suffix == ".json" or start.lstrip().startswith("{"):
        return trace.read
    if suffix == ".toml" or toml_job.TABLE_HEADER.search(start):
        return toml_job.read
    if tunableop.recognises(start):
        return tunableop.read
    if shape_table.has_header(start) or (suffix in (".csv", ".tsv") and not text_list.recognises(start)):
        return shape_table.read
    return text_list.read


def _read_file(path: Path, draft: Draft) -> None:
    text = read_text(path)
    before = draft.added, len(draft.skipped)
    if text.strip():
        _reader(path, text)(text, str(path), draft)
    if (draft.added, len(draft.skipped)) == before:
        raise BadInputError(f"{path}: holds no workloads")


def _is_workload_text(argument: str) -> bool:
    name = argument.partition(":")[0].strip().lower()
    return name in registry.operators() or bool(re.match(r"[\w\s]+[:,][^/]*=", argument))


def read_inputs(arguments: Sequence[str | os.PathLike[str] | Workload | Request], device_kind: str) -> Job:
    """All of the input is validated before any of it is returned. `device_kind` only decides an omitted dtype."""
    draft = Draft(device_kind)
    for argument in arguments:
        if isinstance(argument, Request):
            draft.add(argument)
        elif isinstance(argument, Workload):
            draft.add(Request(argument))
        elif not isinstance(argument, str | os.PathLike) or not str(argument).strip():
            raise BadInputError(f"expected a workload, a file or suite:NAME, not {argument!r:.80}")
        elif isinstance(argument, str) and argument.lower().startswith("suite:"):
            suites.read(argument.partition(":")[2], draft)
        elif isinstance(argument, str) and _is_workload_text(argument):
            draft.add(Request(parse_workload(argument, device_kind)))
        else:
            _read_file(Path(argument).expanduser(), draft)
    if draft.skipped and not draft.added:
        raise BadInputError(f"nothing can be tuned: {draft.skipped[0]}")
    return draft.job()
