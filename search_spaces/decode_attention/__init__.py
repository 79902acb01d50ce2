"""One token's attention over a cache of fixed size: it rotates q and k, appends k and v in place, and attends.

`keys` is the cache's capacity. The first `rotary` elements of a head are rotated: each with its neighbour if
`interleaved`, and else each of the first half with its counterpart in the second. `norm` comes before the rotation.
"""

from search_spaces.common import FLOAT_TYPES, NORMS, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_TEMPLATE = built_in_template(
    "cpu_decode",
    "decode_attention",
    "cpu",
    FLOAT_TYPES,
    "decode_attention.cpu.template",
    "rotation and cache append, then attention over the visible keys, which are read in place",
)


def timed_position(w: Workload) -> int:
    """A step is timed with the cache three quarters full, so that a kernel gains by skipping the rest."""
    return 3 * w["keys"] // 4


def _bytes_moved(w: Workload) -> float:
    rows = w["heads"] + w["kv_heads"] * (timed_position(w) + 1)
    return 2 * element_bytes(w) * w["batch"] * rows * w["dim"]


def _contradiction(w: Workload) -> str | None:
    if w["heads"] % w["kv_heads"]:
        return "kv_heads must divide heads"
    return "rotary must be even, and at most dim" if w["rotary"] % 2 or w["rotary"] > w["dim"] else None


OPERATORS = [
    Operator(
        "decode_attention",
        fields=(
            *map(fields.size, ("batch", "heads", "keys", "dim")),
            fields.size("kv_heads", lambda earlier: earlier["heads"]),
            fields.size("rotary", lambda earlier: earlier["dim"]),
            fields.flag("interleaved"),
            fields.choice("norm", *NORMS),
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.decode_attention.problem:PROBLEM"),
        flops=lambda w: 4.0 * w["batch"] * w["heads"] * (timed_position(w) + 1) * w["dim"],
        bytes_moved=_bytes_moved,
        templates=(_CPU_TEMPLATE, *gpu_templates("decode_attention")),
        contradiction=_contradiction,
        pattern=lazy("search_spaces.decode_attention.pattern"),
        left_to_torch="several new tokens; a cache that grows or rolls; a mask that is added, or differs by head",
    )
]
