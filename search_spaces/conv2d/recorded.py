"""Convolutions in profiler traces."""

from collections.abc import Sequence
from typing import Any

from tuner.inputs.recorded import Entry, InexpressibleError, RecordedTensor, shared_dtype


def _convolution(x: RecordedTensor, weight: RecordedTensor, bias: RecordedTensor | None, *options: Any) -> Entry:
    stride, padding, dilation, transposed, _, groups = options[:6]
    if transposed or len(x.shape) not in (3, 4):
        raise InexpressibleError("a transposed convolution" if transposed else "more than two dimensions")

    def in_two_dimensions(values: Sequence[int], along_height: int = 1) -> Sequence[int]:
        """A conv1d is a conv2d of height 1."""
        return values if len(x.shape) == 4 else (along_height, *values)

    image = *x.shape[:2], *in_two_dimensions(x.shape[2:])
    return {
        "op": "conv2d",
        **dict(zip(("batch", "channels", "height", "width"), image, strict=True)),
        "filters": weight.shape[0],
        "window": in_two_dimensions(weight.shape[2:]),
        "stride": in_two_dimensions(stride),
        "padding": in_two_dimensions(padding, along_height=0),
        "dilation": in_two_dimensions(dilation),
        "groups": groups,
        "bias": bias is not None,
        "dtype": shared_dtype(x, weight),
    }


EVENTS = {"aten::convolution": _convolution, "aten::_convolution": _convolution}
RELATED_EVENTS = r"(?!.*(pack|reorder))\w+::(\w*_)?q?conv(olution|[123]d)?(_\w*)?"
