"""activation(A @ B + bias). `layout` is torch's view of A then B: n is row-major, t is transposed."""

from search_spaces.common import EPILOGUE_FIELDS, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_SUMMARIES = {
    "cpu_dots": "few rows, layout nt: dot products over weights that are read in place",
    "cpu_sweep": "few rows, layouts nn and tn: one sweep over weights that are read in place",
    "cpu_tiled": "register tiles and cache blocks, with A or B packed",
}
_CPU_TEMPLATES = [
    built_in_template(name, "matmul", "cpu", ("float32",), f"matmul.{name}", summary)
    for name, summary in _CPU_SUMMARIES.items()
]


def _bytes_moved(w: Workload) -> float:
    return element_bytes(w) * w["batch"] * (w["m"] * w["k"] + w["k"] * w["n"] + w["m"] * w["n"])


OPERATORS = [
    Operator(
        "matmul",
        fields=(
            *map(fields.size, "mnk"),
            fields.size("batch", 1),
            fields.choice("layout", "nt", "nn", "tn", "tt"),
            *EPILOGUE_FIELDS,
            fields.flag("tf32"),
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.matmul.problem:PROBLEM"),
        flops=lambda w: 2.0 * w["batch"] * w["m"] * w["n"] * w["k"],
        bytes_moved=_bytes_moved,
        templates=(*_CPU_TEMPLATES, *gpu_templates("matmul")),
        contradiction=lambda w: "tf32 needs dtype=float32" if w["tf32"] and w["dtype"] != "float32" else None,
        functions={name: lazy(f"search_spaces.matmul.functions:{name}") for name in ("matmul", "linear")},
        pattern=lazy("search_spaces.matmul.pattern"),
        readers=lazy("search_spaces.matmul.recorded"),
        left_to_torch="float64; 16-bit types on a CPU; operands with no unit stride",
    )
]
