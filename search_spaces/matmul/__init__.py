"""activation(A @ B + bias + residual), or when gated, activation(A @ B) * (A @ B2).

`layout` is torch's view of A then B: n is row-major, t is transposed. `dtype` is the type of the output. `inputs` and
`weights` are the types of A and B, and a quantised operand comes with its scales.

With `norm`, A's rows first go through an RMS norm. With `n2`, and perhaps `n3`, the output's last columns come from
a second and a third weight, which are read where they lie. `scaling` says what one scale of 8-bit inputs covers, and
`fast_accum` allows float8 products to be summed in the tensor cores' own, lower precision. 8-bit weights
alone have scales of the dtype, unless `float32_scales`.
"""

from search_spaces.common import EPILOGUE_FIELDS, FLOAT_TYPES, FROZEN, NORMS, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, Template, lazy
from tuner.workloads.workload import Workload

INT4_GROUPS = (32, 64, 128, 256)  # those that torch's int4 operators take
SCALE_BLOCK = 128  # with scaling=block, a scale covers this many elements of k, and of B as many columns


def _cpu_template(name: str, summary: str, *extensions: str) -> Template:
    every = ("residual", "weights", "float32_scales", *extensions)
    return built_in_template(
        f"cpu_{name}", "matmul", "cpu", FLOAT_TYPES, f"matmul.cpu.{name}", summary, extensions=every
    )


_FUSIONS = ("gated", "norm", "n2", "n3")
_QUANTISED = ("inputs", "scaling")
_CPU_TEMPLATES = (
    _cpu_template(
        "dots", "few rows, layout nt: dot products over weights that are read in place", *_FUSIONS, *_QUANTISED
    ),
    _cpu_template("int4", "few rows, int4 weights that are unpacked in registers", *_FUSIONS),
    _cpu_template("sweep", "few rows, layouts nn and tn: one sweep over weights that are read in place"),
    _cpu_template("tiled", "register tiles and cache blocks, with A or B packed", *_FUSIONS, *_QUANTISED),
)


def _read_group(text: str) -> int:
    if text not in map(str, INT4_GROUPS):
        raise ValueError(f"one of {', '.join(map(str, INT4_GROUPS))}")
    return int(text)


def is_quantised(w: Workload) -> bool:
    return w["weights"] != w["dtype"]


def widths(w: Workload) -> list[int]:
    """The columns of each weight whose product stands in the output."""
    return [w["n"] - w["n2"] - w["n3"], *filter(None, (w["n2"], w["n3"]))]


def _weight_matrices(w: Workload) -> int:
    return 2 if w["gated"] else 1


def _bytes_moved(w: Workload) -> float:
    m, n, k = w["m"], w["n"], w["k"]
    scales = 2 * n * k // w["group"] if w["weights"] == "int4" else n * is_quantised(w)
    weights = n * k * fields.TYPE_BITS[w["weights"]] // 8 + scales * element_bytes(w)
    inputs = m * k * fields.TYPE_BITS[w["inputs"]] // 8
    return w["batch"] * (inputs + _weight_matrices(w) * weights + (1 + w["residual"]) * m * n * element_bytes(w))


def _contradiction(w: Workload) -> str | None:
    int4, float_inputs = w["weights"] == "int4", w["inputs"] == w["dtype"]
    rules = {
        "tf32 needs dtype=float32": not w["tf32"] or (w["dtype"] == "float32" and not is_quantised(w)),
        "weights must be int8, int4, float8 or the dtype": w["weights"] in ("int8", "int4", "float8", w["dtype"]),
        "inputs must be int8, float8 or the dtype": w["inputs"] in ("int8", "float8", w["dtype"]),
        "quantised inputs need weights of the same type": w["inputs"] in (w["dtype"], w["weights"]),
        "group needs weights=int4": int4 or w["group"] == INT4_GROUPS[0],
        "int4 weights need layout=nt, n in eights, and k in whole groups": (
            not int4 or (w["layout"] == "nt" and all(n % 8 == 0 for n in widths(w)) and w["k"] % w["group"] == 0)
        ),
        "a gated matmul has no bias and no residual": not (w["gated"] and (w["bias"] or w["residual"])),
        "a gated or quantised matmul has no batch": w["batch"] == 1 or not (w["gated"] or is_quantised(w)),
        "n3 needs n2, and n counts both": widths(w)[0] > 0 and (w["n2"] or not w["n3"]),
        "joined weights have no activation, residual or gate": (
            not w["n2"] or (w["activation"] == "none" and not (w["residual"] or w["gated"]))
        ),
        "a norm or joined weights need batch=1, and inputs of the dtype": (
            (w["norm"] == "none" and not w["n2"]) or (w["batch"] == 1 and float_inputs)
        ),
        "float32_scales needs 8-bit weights, and inputs of a 16-bit dtype": (
            not w["float32_scales"] or (float_inputs and is_quantised(w) and not int4 and w["dtype"] != "float32")
        ),
        "scaling needs quantised inputs": w["scaling"] == "row" or not float_inputs,
        "scaling=block needs inputs=float8, and k in whole blocks": (
            w["scaling"] != "block" or (w["inputs"] == "float8" and w["k"] % SCALE_BLOCK == 0)
        ),
        "fast_accum needs inputs=float8, and no scaling=block": (
            not w["fast_accum"] or (w["inputs"] == "float8" and w["scaling"] != "block")
        ),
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
            *(fields.Field(name, fields.read_count, 0, extension=True) for name in ("n2", "n3")),
            fields.choice("norm", *NORMS, extension=True),
            fields.flag("tf32"),
            fields.operand_type("weights"),
            fields.Field("group", _read_group, INT4_GROUPS[0]),
            fields.flag("float32_scales", extension=True),
            fields.operand_type("inputs"),
            fields.choice("scaling", "row", "tensor", "block", extension=True),
            fields.flag("fast_accum"),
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
