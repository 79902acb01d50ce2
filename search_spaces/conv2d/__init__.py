"""activation(conv2d(x, weight) + bias + residual), on channels-last tensors."""

import math

from search_spaces.common import EPILOGUE_FIELDS, FLOAT_TYPES, FROZEN, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

SIZES = tuple(map(fields.size, ("batch", "channels", "height", "width", "filters")))
GEOMETRY = (
    fields.pair("window"),
    fields.pair("stride", 1),
    fields.pair("padding", 0, least=0),
    fields.pair("end_padding", 0, least=0, extension=True),  # more zeros, only below and to the right
    fields.pair("dilation", 1),
)
_EXTENSIONS = ("residual", "end_padding")
_CPU_SUMMARIES = {
    "winograd": "3x3 windows of stride 1, with 2.25 or 4 times fewer multiplications",
    "direct": "implicit matmul: any window, stride, padding and dilation",
    "depthwise": "one filter for each channel",
}
_CPU_TEMPLATES = [
    built_in_template(
        f"cpu_{name}", "conv2d", "cpu", FLOAT_TYPES, f"conv2d.cpu.{name}", summary, extensions=_EXTENSIONS
    )
    for name, summary in _CPU_SUMMARIES.items()
]


def output_length(size: int, window: int, stride: int, padding: int, end_padding: int, dilation: int) -> int:
    return (size + 2 * padding + end_padding - dilation * (window - 1) - 1) // stride + 1


def output_size(w: Workload) -> tuple[int, int]:
    pairs = (w[name] for name in ("window", "stride", "padding", "end_padding", "dilation"))
    height, width = map(output_length, (w["height"], w["width"]), *pairs)
    return height, width


def is_depthwise(w: Workload) -> bool:
    return 1 < w["groups"] == w["channels"] == w["filters"]


def _weights(w: Workload) -> int:
    return w["filters"] * w["channels"] // w["groups"] * math.prod(w["window"])


def _bytes_moved(w: Workload) -> float:
    image = w["channels"] * w["height"] * w["width"] + (1 + w["residual"]) * w["filters"] * math.prod(output_size(w))
    return element_bytes(w) * (w["batch"] * image + _weights(w))


def _contradiction(w: Workload) -> str | None:
    if w["channels"] % w["groups"] or w["filters"] % w["groups"]:
        return "groups must divide channels and filters"
    return "the window is larger than the padded image" if min(output_size(w)) < 1 else None


OPERATORS = [
    Operator(
        "conv2d",
        fields=(
            *SIZES,
            *GEOMETRY,
            fields.size("groups", 1),
            *EPILOGUE_FIELDS,
            FROZEN,
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.conv2d.problem:PROBLEM"),
        flops=lambda w: 2.0 * w["batch"] * math.prod(output_size(w)) * _weights(w),
        bytes_moved=_bytes_moved,
        templates=(*_CPU_TEMPLATES, *gpu_templates("conv2d")),
        contradiction=_contradiction,
        functions={"conv2d": lazy("search_spaces.conv2d.functions:conv2d")},
        pattern=lazy("search_spaces.conv2d.pattern"),
        readers=lazy("search_spaces.conv2d.recorded"),
        left_to_torch="groups, unless depthwise on a CPU; transposed convolution; the backward pass",
    )
]
