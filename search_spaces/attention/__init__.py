"""Forward scaled dot-product attention. `causal` is aligned top-left, as in torch."""

from search_spaces.common import built_in_template, element_bytes
from search_spaces.gpu_templates import gpu_templates
from tuner import fields
from tuner.definitions import Operator, lazy
from tuner.workloads.workload import Workload

_CPU_SUMMARIES = {
    "decode": "few queries: split keys, and each KV head read once for its group",
    "tiled": "tiles of queries against blocks of keys, with an online softmax",
}
_CPU_TEMPLATES = [
    built_in_template(
        f"cpu_{name}",
        "attention",
        "cpu",
        ("float32", "bfloat16", "float16"),
        f"attention.cpu.{name}",
        summary,
    )
    for name, summary in _CPU_SUMMARIES.items()
]


def _visible_keys(w: Workload) -> int:
    return min(w["queries"], w["keys"]) if w["causal"] else w["keys"]


def _flops(w: Workload) -> float:
    keys = _visible_keys(w)
    scores = w["queries"] * keys - (keys * (keys - 1) // 2 if w["causal"] else 0)
    return 4.0 * w["batch"] * w["heads"] * scores * w["dim"]


def _bytes_moved(w: Workload) -> float:
    rows = w["heads"] * w["queries"] + w["kv_heads"] * _visible_keys(w)
    return 2 * element_bytes(w) * w["batch"] * rows * w["dim"]


def _contradiction(w: Workload) -> str | None:
    if w["heads"] % w["kv_heads"]:
        return "kv_heads must divide heads"
    return "torch takes causal or a mask, not both" if w["causal"] and w["mask"] != "none" else None


OPERATORS = [
    Operator(
        "attention",
        fields=(
            *map(fields.size, ("batch", "heads", "queries", "keys", "dim")),
            fields.size("kv_heads", lambda earlier: earlier["heads"]),
            fields.flag("causal"),
            fields.choice("mask", "none", "keys", "full"),
            fields.DTYPE,
        ),
        problem=lazy("search_spaces.attention.problem:PROBLEM"),
        flops=_flops,
        bytes_moved=_bytes_moved,
        templates=(*_CPU_TEMPLATES, *gpu_templates("attention")),
        contradiction=_contradiction,
        functions={"attention": lazy("search_spaces.attention.functions:attention")},
        pattern=lazy("search_spaces.attention.pattern"),
        readers=lazy("search_spaces.attention.recorded"),
        left_to_torch="dropout; the backward pass; on a GPU, head sizes that are no multiple of 8, or over 256",
    )
]
