"""activation(A @ B + bias + residual), or when gated, activation(A @ B) * (A @ B2).

`layout` is torch's view of A then B: n is row-major, t is transposed. `dtype` is the type of the output. `inputs` and
`weights` are the types of A and B, and a quantised operand comes with its scales.
"""

from search_spaces.common import EPILOGUE_FIELDS, FLOAT_TYPES, FROZEN, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, Template, lazy
from tuner.workloads.workload import Workload

INT4_GROUPS = (32, 64, 128, 256)  # those that torch's int4 operators take


def _cpu_template(name: str, summary: str, *extensions: str) -> Template:
    every = ("residual", "relu6", "weights", *extensions)
    return built_in_template(
        f"cpu_{name}", "matmul", "cpu", FLOAT_TYPES, f"matmul.cpu.{name}", summary, extensions=every
    )


_CPU_TEMPLATES = (
    _cpu_template("dots", "few rows, layout nt: dot products over weights that are read in place", "gated", "inputs"),
    _cpu_template("int4", "few rows, int4 weights that are unpacked in registers", "gated"),
    _cpu_template("sweep", "few rows, layouts nn and tn: one sweep over weights that are read in place"),
    _cpu_template("tiled", "register tiles and cache blocks, with A or B packed", "gated", "inputs"),
)


def _read_group(text: str) -> int:
    if text not in map(str, INT4_GROUPS):
        raise ValueError(f"one of {', '.join(map(str, INT4_GROUPS))}")
    return int(text)


def is_quantised(w: Workload) -> bool:
    return w["weights"] != w["dtype"]


def _weight_matrices(w: Workload) -> int:
    return 2 if w["gated"] else 1


def _bytes_moved(w: Workload) -> float:
    m, n, k = w["m"], w["n"], w["k"]
    scales = 2 * n * k // w["group"] if w["weights"] == "int4" else n * is_quantised(w)
    weights = n * k * fields.TYPE_BITS[w["weights"]] // 8 + scales * element_bytes(w)
    inputs = m * k * fields.TYPE_BITS[w["inputs"]] // 8
    return w["batch"] * (inputs + _weight_matrices(w) * weights + (1 + w["residual"]) * m * n * element_bytes(w))


def _contradiction(w: Workload) -> str | None:
    int4 = w["weights"] == "int4"
    rules = {
        "tf32 needs dtype=float32": not w["tf32"] or (w["dtype"] == "float32" and not is_quantised(w)),
        "weights must be int8, int4, float8 or the dtype": w["weights"] in ("int8", "int4", "float8", w["dtype"]),
        "inputs must be int8, float8 or the dtype": w["inputs"] in ("int8", "float8", w["dtype"]),
        "quantised inputs need weights of the same type": w["inputs"] in (w["dtype"], w["weights"]),
        "group needs weights=int4": int4 or w["group"] == INT4_GROUPS[0],
        "int4 weights need layout=nt, n in eights, and k in whole groups": (
            not int4 or (w["layout"] == "nt" and w["n"] % 8 == 0 and w["k"] % w["group"] == 0)
        ),
        "a gated matmul has no bias and no residual": not (w["gated"] and (w["bias"] or w["residual"])),
        "a gated or quantised matmul has no batch": w["batch"] == 1 or not (w["gated"] or is_quantised(w)),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


OPERATORS = [
    Operator(
        "matmul",
        fields=(
            *map(fields.size, "mnk"),
            fields.size("batch", 1),
            fields.choice("layout", "nt", "nn", "tn", "tt"),
            *EPILOGUE_FIELDS,
            fields.flag("gated", extension=True),
            fields.flag("tf32"),
            fields.operand_type("weights"),
            fields.Field("group", _read_group, INT4_GROUPS[0]),
            fields.operand_type("inputs"),
            FROZEN,
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.matmul.problem:PROBLEM"),
        flops=lambda w: 2.0 * w["batch"] * w["m"] * w["n"] * w["k"] * _weight_matrices(w),
        bytes_moved=_bytes_moved,
        templates=(*_CPU_TEMPLATES, *gpu_templates("matmul")),
        contradiction=_contradiction,
        functions={name: lazy(f"search_spaces.matmul.functions:{name}") for name in ("matmul", "linear")},
        pattern=lazy("search_spaces.matmul.pattern"),
        readers=lazy("search_spaces.matmul.recorded"),
        left_to_torch="float64; float8 on a CPU; operands with no unit stride; int4 packings other than torch's",
    )
]
