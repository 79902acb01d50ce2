"""Chrome traces from `torch.profiler`, recorded with `record_shapes=True`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tuner import fields
from tuner.errors import BadInputError
from tuner.inputs.job import Draft
from tuner.inputs.recorded import InexpressibleError, RecordedTensor, is_of_interest, readers

_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16", "signed char": "int8"}
_COLUMNS = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")
_OTHER_CATEGORIES = ("kernel", "user_annotation", "gpu_user_annotation")  # their names may look like an operator's
_TORCHS_EVENT = re.compile(r'\{\s*"ph": "X",\s*"cat": "cpu_op",\s*"name": "([\w:]+)",')
_TORCHS_ENDING = re.compile(r'\]\s*,\s*("displayTimeUnit": "ms",\s*)?"traceName": ".*"[^\[]*\}\s*\Z')


@dataclass(frozen=True)
class _Event:
    name: str
    thread: str
    start_us: float
    duration_us: float
    inputs: str  # the `_COLUMNS` as JSON, so that equal calls are read once


def _keep_events_of_interest(item: dict[str, Any]) -> Any:
    """Dropping the other events while parsing keeps the memory near the size of the file."""
    if "ph" not in item:
        return item
    if item["ph"] != "X" or item.get("cat") in _OTHER_CATEGORIES or not is_of_interest(str(item.get("name"))):
        return None
    inputs = json.dumps([item.get("args", {}).get(column) for column in _COLUMNS])
    return _Event(item["name"], f"{item.get('pid')} {item.get('tid')}", float(item["ts"]), float(item["dur"]), inputs)


_DECODER = json.JSONDecoder(object_hook=_keep_events_of_interest, strict=False)


def _decoded(text: str) -> Any:
    """Torch does not escape the names that users give, so a whole trace of its own is not always valid JSON.

    The events of interest are then decoded one by one. A file that was cut short is still refused.
    """
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        starts = [found.start() for found in _TORCHS_EVENT.finditer(text) if is_of_interest(found[1])]
        if not (starts and _TORCHS_ENDING.search(text[-5000:])):
            raise
    return [_DECODER.raw_decode(text, start)[0] for start in starts]


def _events(text: str, name: str) -> list[_Event]:
    try:
        document = _decoded(text)
    except json.JSONDecodeError as error:
        raise BadInputError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise BadInputError(f"{name}: an event is malformed: {error!r:.200}") from None
    events = document.get("traceEvents") if isinstance(document, dict) else document
    if not isinstance(events, list):
        raise BadInputError(f"{name}: not a torch.profiler trace: it has no traceEvents")
    return [event for event in events if isinstance(event, _Event)]


def _outermost(events: list[_Event]) -> Iterator[_Event]:
    """Yields one event for each call: the operators that an operator calls are part of it.

    There are two exceptions. An event with no reader, such as aten::linear, gives way to those inside it. And under
    autocast an operator calls itself, and the inner call has the true dtype.
    """
    outer = None
    for event in sorted(events, key=lambda event: (event.thread, event.start_us, -event.duration_us)):
        # An event's middle decides whether it is inside another, as rounded times make neighbours overlap.
        middle_us = event.start_us + event.duration_us / 2
        if outer and (event.thread != outer.thread or middle_us >= outer.start_us + outer.duration_us):
            yield outer
            outer = None
        if outer is None or event.name == outer.name or outer.name not in readers("EVENTS"):
            outer = event
    if outer:
        yield outer


def _argument(kind: str, shape: list[int], strides: list[int] | None, value: str) -> Any:
    if kind in ("Scalar", "ScalarList"):
        if not value:
            raise InexpressibleError("the trace lacks its scalar arguments; record it with a newer torch")
        return json.loads(value.lower().rstrip("."))
    if not kind:
        return None
    if 0 in shape:
        raise InexpressibleError("an empty tensor")
    dtype = _DTYPES.get(kind, kind.removeprefix("c10::").lower())
    return RecordedTensor(tuple(shape), None if strides is None else tuple(strides), dtype)


def _arguments(inputs: str) -> list[Any]:
    kinds, shapes, strides, values = json.loads(inputs)
    columns = kinds, shapes, strides or [None] * len(kinds), values or [""] * len(kinds)
    return [_argument(*argument) for argument in zip(*columns, strict=True)]


def read(text: str, name: str, draft: Draft) -> None:
    calls = Counter((event.name, event.inputs) for event in _outermost(_events(text, name)))
    skipped: Counter[tuple[str, str]] = Counter()
    for (event, inputs), count in calls.items():
        if event not in readers("EVENTS"):
            skipped[event, "no workload is read from this operator"] += count
            continue
        if json.loads(inputs)[1] is None:
            raise BadInputError(f"{name}: {event} has no shapes; profile with record_shapes=True")
        try:
            entry = readers("EVENTS")[event](*_arguments(inputs))
            if entry["dtype"] not in fields.DTYPE_BYTES:
                raise InexpressibleError(f"dtype {entry['dtype']}")
            draft.add_entry({**entry, "count": count}, name)
        except (InexpressibleError, BadInputError) as reason:
            skipped[event, str(reason).removeprefix(f"{name}: ")] += count
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            skipped[event, f"unexpected arguments {inputs[:200]}"] += count
    for (event, cause), count in skipped.items():
        draft.skipped.append(f"{name}: {event}, {count} call{'s' * (count > 1)}: {cause}")
