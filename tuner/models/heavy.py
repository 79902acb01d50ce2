"""The torch operators that carry a model's arithmetic, with their FLOPs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Node

from tuner.compiler.matching import is_gathered, value_of
from tuner.torch_internals.core import name_of, tree_leaves

# Each matmul-like operator, with the position of the operand whose last size is summed over.
_MATMULS = {
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "_addmm_activation"), 1),
    **dict.fromkeys(("mm", "bmm", "mv", "linear", "linear_dynamic", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
    **dict.fromkeys(("_dyn_quant_matmul_4bit", "_grouped_mm", "_scaled_grouped_mm", "grouped_mm_fallback"), 0),
}
_WHOLE_LAYERS = ("mkldnn_rnn_layer", "_cudnn_rnn", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
# Other packages' matmuls, by a pattern for `package::name`, with the setting that reaches us. The first match counts.
_FOREIGN_MATMULS = {
    r"mslk::\w+i4bf16": "a kernel of mslk; torchao's int4_packing_format='tile_packed_to_4d' can be tuned",
    r"mslk::f8f8": "a kernel of mslk; torchao's kernel_preference=KernelPreference.TORCH can be tuned",
    r"ao::blockwise_fp8_gemm": "torchao's own kernel for blocks; its granularity PerRow or PerTensor can be tuned",
    r"(?!aten::|tuner::)(?!.*(pack|reorder))\w+::(\w*_)?(gemm|gemv|matmul|mm|marlin)(_|$)": (
        "another package's kernel, which no setting replaces; the same model quantised by torchao can be tuned"
    ),
}
TO_BE_TRACED = {"aten._scaled_mm_v2": "; torch 2.11 traces it after torch.compiler.allow_in_graph(torch._scaled_mm_v2)"}
_GATHERED = "it multiplies gathered copies of experts; transformers' experts_implementation='grouped_mm' can be tuned"
_SCALED = "only float8_e4m3fn is tuned, with float32 scales for each tensor, each row, or blocks of 1×128 and 128×128"


@dataclass(frozen=True)
class HeavyOperator:
    name: str  # torch's, such as aten.convolution
    flops: float
    reason: str  # why no workload describes it, if none does


def _shape(tensor: Tensor) -> list[int]:
    """At the traced sizes. A size that depends on data counts as 1."""
    return [(size.node.hint or 1) if isinstance(size, SymInt) else size for size in tensor.shape]


def _why_foreign(target: Any) -> str | None:
    name = f"{getattr(target, 'namespace', '')}::{name_of(target)}"
    return next((reason for pattern, reason in _FOREIGN_MATMULS.items() if re.match(pattern, name)), None)


def _flops_and_reason(target: Any, arguments: Sequence[Any], output: Tensor) -> tuple[float, str] | None:
    name, outputs = name_of(target), prod(_shape(output))
    if name in _MATMULS:
        reason = _SCALED if name.startswith("_scaled_mm") else "no workload has these types, scales or strides"
        return 2 * outputs * _shape(arguments[_MATMULS[name]])[-1], reason
    if (foreign := _why_foreign(target)) and isinstance(arguments[0], Tensor):
        return 2 * outputs * prod(_shape(arguments[0])[-1:]), foreign
    if name == "convolution":
        image, weight, transposed = arguments[0], arguments[1], arguments[6]
        flops = 2 * (prod(_shape(image)) if transposed else outputs) * prod(_shape(weight)[1:])
        kind = "transposed" if transposed else f"this {weight.ndim - 2}-dimensional"
        return flops, f"no workload describes {kind} convolution"
    if name == "convolution_backward":
        return 4 * prod(_shape(arguments[0])) * prod(
            _shape(arguments[2])[1:]
        ), "no workload describes its backward pass"
    if name.startswith("_scaled_dot_product") and "backward" in name:
        return 10 * prod(_shape(arguments[1])) * _shape(arguments[2])[-2], "no workload describes its backward pass"
    if name.startswith("_scaled_dot_product"):
        flops = 4 * prod(_shape(arguments[0])) * _shape(arguments[1])[-2]
        return flops, "no workload has dropout, gradients, or this mask or head size"
    if name in _WHOLE_LAYERS:
        weights = [leaf for leaf in tree_leaves(arguments[1:]) if isinstance(leaf, Tensor) and leaf.ndim == 2]
        flops = 2 * prod(_shape(arguments[0])[:-1]) * sum(prod(_shape(weight)) for weight in weights)
        return flops, "torch runs the whole layer as one operator"
    return None


def is_heavy(target: Any) -> bool:
    name = name_of(target)
    is_torchs = name in _MATMULS or name in _WHOLE_LAYERS or name.startswith(("convolution", "_scaled_dot_product"))
    return is_torchs or _why_foreign(target) is not None


def heavy_operator(target: Any, arguments: Sequence[Any], result: Any) -> HeavyOperator | None:
    """Describes one call of a torch operator, on real or fake tensors."""
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)) if is_heavy(target) else iter(())
    if (output := next(tensors, None)) is None or not (found := _flops_and_reason(target, arguments, output)):
        return None
    flops, reason = found
    operands = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if any(isinstance(size, SymInt) and size.node.hint is None for tensor in operands for size in tensor.shape):
        reason = "its sizes depend on data"
    return HeavyOperator(str(target.overloadpacket), float(flops), reason)


def heavy_node(node: Node) -> HeavyOperator | None:
    """Describes a node that no match took."""
    found = heavy_operator(node.target, value_of(node.args), value_of(node)) if is_heavy(node.target) else None
    is_of_experts = name_of(node.target) == "bmm" and any(map(is_gathered, node.all_input_nodes))
    return replace(found, reason=_GATHERED) if found and is_of_experts else found
