"""Reductions along each row of a matrix: softmax, layer_norm and rms_norm.

A norm's `residual` is added before it. An RMS norm may instead have an `addend`, which is added after it, and with
`plus_one` it multiplies by 1 + weight. Gemma has both.
"""

from search_spaces.common import NORM_EXTENSIONS, built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_SUMMARIES = {
    "softmax": "a thread a row, in blocks against a running maximum",
    "layer_norm": "a thread a row; one pass for both moments, and a second where they cancel",
    "rms_norm": "a thread a row, fetching the next row meanwhile",
}


def _bytes_moved(w: Workload) -> float:
    matrices = 2 + 2 * w.values.get("residual", 0) + w.values.get("addend", 0)
    return matrices * element_bytes(w) * w["rows"] * w["cols"]


def _contradiction(w: Workload) -> str | None:
    return "a norm takes a residual or an addend, not both" if w.values.get("addend") and w["residual"] else None


def _operator(name: str, flops_per_element: float, *more_fields: fields.Field) -> Operator:
    return Operator(
        name,
        fields=(fields.size("rows"), fields.size("cols"), *more_fields, fields.DTYPE),
        problem=lazy(f"search_spaces.rows.problem:{name.upper()}"),
        flops=lambda w: flops_per_element * w["rows"] * w["cols"],
        bytes_moved=_bytes_moved,
        templates=(
            built_in_template(
                "cpu_rows",
                name,
                "cpu",
                ("float32", "bfloat16", "float16"),
                f"rows.cpu.template:{name.upper()}",
                _CPU_SUMMARIES[name],
                extensions=NORM_EXTENSIONS,
            ),
            *gpu_templates(name),
        ),
        contradiction=_contradiction,
        functions={name: lazy(f"search_spaces.rows.functions:{name}")},
        pattern=lazy(f"search_spaces.rows.pattern:{name.upper()}"),
        readers=lazy("search_spaces.rows.recorded"),
        left_to_torch="the backward pass; reductions over other than the last dimensions",
    )


OPERATORS = [
    _operator("softmax", 5),
    _operator("layer_norm", 8, fields.flag("residual")),
    _operator("rms_norm", 4, fields.flag("residual"), *(fields.flag(name, extension=True) for name in NORM_EXTENSIONS)),
]
