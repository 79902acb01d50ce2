"""The experts of a mixture: consecutive groups of A's rows, each times its own matrix of B.

`m` counts the rows of all groups together. `layout` is as for matmul.
"""

from search_spaces.common import FLOAT_TYPES, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_TEMPLATE = built_in_template(
    "cpu_grouped",
    "grouped_matmul",
    "cpu",
    FLOAT_TYPES,
    "grouped_matmul.cpu.template",
    "dot products for a group of few rows, and register tiles for the others",
)


def _bytes_moved(w: Workload) -> float:
    """The weights of an empty group are not read. This counts the groups that rows would reach at random."""
    reached = w["groups"] * (1 - (1 - 1 / w["groups"]) ** w["m"])
    return element_bytes(w) * (w["m"] * (w["k"] + w["n"]) + reached * w["k"] * w["n"])


OPERATORS = [
    Operator(
        "grouped_matmul",
        fields=(*map(fields.size, ("groups", "m", "n", "k")), fields.choice("layout", "nt", "nn"), fields.DTYPE),
        problem=lazy("search_spaces.grouped_matmul.problem:PROBLEM"),
        flops=lambda w: 2.0 * w["m"] * w["n"] * w["k"],
        bytes_moved=_bytes_moved,
        templates=(_CPU_TEMPLATE, *gpu_templates("grouped_matmul")),
        readers=lazy("search_spaces.grouped_matmul.recorded"),
        pattern=lazy("search_spaces.grouped_matmul.pattern"),
        left_to_torch="groups along k or n, as in the backward pass; quantised experts",
    )
]
