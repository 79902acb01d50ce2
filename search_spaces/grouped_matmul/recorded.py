"""The experts of a mixture in profiler traces."""

from typing import Any

from search_spaces.matmul.recorded import recorded_layout
from tuner.inputs.recorded import Entry, InexpressibleError, RecordedTensor, shared_dtype


def _grouped(a: RecordedTensor, b: RecordedTensor, offsets: RecordedTensor | None, *options: Any) -> Entry:
    if (len(a.shape), len(b.shape)) != (2, 3) or offsets is None:
        raise InexpressibleError("its groups are not ranges of rows, each with its own matrix")
    if any(isinstance(option, RecordedTensor) for option in options):
        raise InexpressibleError("it adds a bias")
    return {
        "op": "grouped_matmul",
        **dict(zip(("groups", "k", "n"), b.shape, strict=True)),
        "m": a.shape[0],
        "layout": recorded_layout(a, b),
        "dtype": shared_dtype(a, b),
    }


EVENTS = {"aten::_grouped_mm": _grouped, "transformers::grouped_mm_fallback": _grouped}
