"""A convolution and the depthwise one that follows it, as in MobileNet's and EfficientNet's blocks.

The fields are conv2d's. Those of the second convolution begin with `depthwise_`.
"""

import math
from dataclasses import replace

from search_spaces import conv2d
from search_spaces.common import EPILOGUE_FIELDS, FLOAT_TYPES, FROZEN, built_in_template, element_bytes
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.errors import BadInputError
from tuner.workloads.workload import Workload, make_workload

(_CONV2D,) = conv2d.OPERATORS
_LAYER_FIELDS = [replace(f, extension=False) for f in (*conv2d.GEOMETRY, *EPILOGUE_FIELDS) if f.name != "residual"]
LAYER_NAMES = [field.name for field in _LAYER_FIELDS]
_CPU_TEMPLATE = built_in_template(
    "cpu_bands",
    "expanded_depthwise",
    "cpu",
    FLOAT_TYPES,
    "expanded_depthwise.cpu.template",
    "both convolutions, with the rows between them passing through a ring in L2",
)


def layers(w: Workload) -> tuple[Workload, Workload]:
    """The two convolutions as workloads of their own."""
    first = make_workload(_CONV2D, {name: value for name, value in w.values.items() if "depthwise" not in name})
    height, width = conv2d.output_size(first)
    own = {name: w[f"depthwise_{name}"] for name in LAYER_NAMES}
    return first, first.replace(channels=w["filters"], groups=w["filters"], height=height, width=width, **own)


def _bytes_moved(w: Workload) -> float:
    first, second = layers(w)
    between = element_bytes(w) * math.prod(second[size] for size in ("batch", "channels", "height", "width"))
    return _CONV2D.bytes_moved(first) + _CONV2D.bytes_moved(second) - 2 * between


def _contradiction(w: Workload) -> str | None:
    try:
        layers(w)
    except BadInputError:
        return "a window is larger than its padded image"
    return None


OPERATORS = [
    Operator(
        "expanded_depthwise",
        fields=(
            *conv2d.SIZES,
            *_LAYER_FIELDS,
            *(replace(field, name=f"depthwise_{field.name}") for field in _LAYER_FIELDS),
            FROZEN,
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.expanded_depthwise.problem:PROBLEM"),
        flops=lambda w: sum(map(_CONV2D.flops, layers(w))),
        bytes_moved=_bytes_moved,
        templates=(_CPU_TEMPLATE,),
        contradiction=_contradiction,
        pattern=lazy("search_spaces.expanded_depthwise.pattern"),
        left_to_torch="a residual sum after either convolution; an image between them that is used elsewhere",
    )
]
