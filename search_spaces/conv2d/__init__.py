"""activation(conv2d(x, weight) + bias), on channels-last tensors."""

import math

from search_spaces.common import EPILOGUE_FIELDS, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_SUMMARIES = {
    "cpu_winograd": "3x3 windows of stride 1, with 16 multiplications in place of 36",
    "cpu_direct": "implicit matmul: any window, stride, padding and dilation",
}
_CPU_TEMPLATES = [
    built_in_template(name, "conv2d", "cpu", ("float32",), f"conv2d.{name}", summary)
    for name, summary in _CPU_SUMMARIES.items()
]


def output_size(w: Workload) -> tuple[int, int]:
    height, width = (
        (size + 2 * w["padding"][axis] - w["dilation"][axis] * (w["window"][axis] - 1) - 1) // w["stride"][axis] + 1
        for axis, size in enumerate((w["height"], w["width"]))
    )
    return height, width


def _weights(w: Workload) -> int:
    return w["filters"] * w["channels"] // w["groups"] * math.prod(w["window"])


def _bytes_moved(w: Workload) -> float:
    image = w["channels"] * w["height"] * w["width"] + w["filters"] * math.prod(output_size(w))
    return element_bytes(w) * (w["batch"] * image + _weights(w))


def _contradiction(w: Workload) -> str | None:
    if w["channels"] % w["groups"] or w["filters"] % w["groups"]:
        return "groups must divide channels and filters"
    return "the window is larger than the padded image" if min(output_size(w)) < 1 else None


OPERATORS = [
    Operator(
        "conv2d",
        fields=(
            *map(fields.size, ("batch", "channels", "height", "width", "filters")),
            fields.pair("window"),
            fields.pair("stride", 1),
            fields.pair("padding", 0, least=0),
            fields.pair("dilation", 1),
            fields.size("groups", 1),
            *EPILOGUE_FIELDS,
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
        left_to_torch="grouped and transposed convolution; the backward pass",
    )
]
