"""Reads the operands of a matmul from a graph: plain, or quantised as torch and torchao spell it.

Quantised operands are passed as they are stored, with their scales. A spelling that is not known here stays with torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType

from search_spaces.common import ceil_div
from search_spaces.matmul import SCALE_BLOCK
from search_spaces.matmul.operands import Operands
from search_spaces.nodes import (
    aten,
    broadcasts_as,
    converted,
    expands_weights,
    has_shape,
    is_dequantised,
    next_step,
    parts,
    prims,
    reshaped,
    sizes_of,
    sole_user,
)
from tuner.compiler.matching import Computed, InFormat, Term, is_gathered, value_of

_QUANTISED = (torch.int8, torch.float8_e4m3fn)
_RECIPES = (  # how `scaled_mm` may scale A and B
    (ScalingType.TensorWise, ScalingType.TensorWise),
    (ScalingType.RowWise, ScalingType.RowWise),
    (ScalingType.BlockWise1x128, ScalingType.BlockWise128x128),
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Linear:
    """A node whose value is the output of a matmul with these operands, reshaped to `sizes` if those are given."""

    source: Node  # the graph's own A, which matmuls of one input share
    operands: Operands  # of terms
    node: Node
    sizes: Sequence[Term] | None = None

    def given(self, output: Term) -> Term:
        """The node's value in terms of the matmul's output."""
        return output if self.sizes is None else reshaped(output, self.sizes)

    def taking(self, node: Node, **operands: Any) -> "Linear":
        """The matmul that also computes a later node, thanks to more operands."""
        return replace(self, node=node, operands=self.operands._replace(**operands))

    def after_reshapes(self) -> "Linear":
        user = sole_user(self.node)
        if user and user.target is aten.reshape.default:
            return replace(self, node=user, sizes=parts(user)[2]).after_reshapes()
        return self

    def after_narrowing(self) -> "Linear":
        """Quantised inputs are scaled in float32, and the matmul can round its output to 16 bits itself."""
        last = self.after_reshapes()
        match parts(user := sole_user(last.node)):
            case (prims.convert_element_type.default, _, torch.bfloat16 | torch.float16 as dtype) if user:
                return last.taking(user, dtype=dtype) if self.operands.dtype == torch.float32 else self
        return self

    @property
    def columns(self) -> Any:
        return Operands(*value_of(self.operands)).output_shape[-1]

    def is_by_column(self, vector: Node) -> bool:
        """Whether the vector, broadcast against the node, gives each of the matmul's columns one value."""
        keeps_columns = has_shape(self.node, (*value_of(self.node).shape[:-1], self.columns))
        return keeps_columns and broadcasts_as(vector, (self.columns,), self.node)


def flattened(vector: Node) -> Term:
    return vector if value_of(vector).ndim == 1 else reshaped(vector, [-1])


def _plain(a: Node, b: Term, node: Node, **operands: Any) -> Linear:
    return Linear(a, Operands(a, b, None, "none")._replace(**operands), node)  # type: ignore[arg-type]


def _scales(scale: Any, shapes: Sequence[tuple[Any, ...]], size: Term, dtype: torch.dtype) -> Term:
    """A vector of `size` scales, if `scale` has one of the shapes or is one value for the whole tensor. Else None."""
    while scale.target is aten.expand.default:
        scale = scale.args[0]
    if not value_of(scale).is_floating_point():
        return None
    if any(has_shape(scale, (1,) * rank) for rank in range(3)):
        return Computed(aten.expand.default, converted(flattened(scale), dtype), [size])
    return InFormat(converted(flattened(scale), dtype)) if any(has_shape(scale, one) for one in shapes) else None


def _column_scale(scale: Node, b: Node, dtype: torch.dtype) -> Term:
    columns = value_of(b).shape[-1]
    return _scales(scale, [(columns,), (1, columns)], sizes_of(b)[-1], dtype)


def _row_scale(scale: Node, a: Node) -> Term:
    return _scales(scale, [(value_of(a).shape[0], 1)], sizes_of(a)[0], torch.float32)


def _stored_weights(b: Node) -> tuple[Term, Node | None] | None:
    """The int8 or float8 matrix that B was converted from, and the scale that it was multiplied by, if it was."""
    match parts(b):
        case (prims.convert_element_type.default, source, dtype) if dtype.is_floating_point and dtype.itemsize > 1:
            return (source, None) if value_of(source).dtype in _QUANTISED else _stored_weights(source)
        case (aten.permute.default, source, [1, 0]) if found := _stored_weights(source):
            weights, scale = found
            return None if scale else (Computed(aten.permute.default, weights, [1, 0]), None)
        case (aten.mul.Tensor, source, Node() as scale) if (found := _stored_weights(source)) and not found[1]:
            return found[0], scale
    return None


def _with_float_inputs(a: Node, b: Node, node: Node, can_scale_after: bool) -> Linear | None:
    if expands_weights(a) or is_gathered(a) or is_gathered(b):
        return None
    if value_of(b).ndim != 2 or not is_dequantised(b):
        return None if expands_weights(b) else _plain(a, b, node)
    if not (stored := _stored_weights(b)):
        return None
    weights, scale = stored
    linear, dtype = _plain(a, weights, node), value_of(a).dtype
    if scale is None:
        linear = linear.after_reshapes()
        step = next_step(linear.node, aten.mul.Tensor)
        if not (step and can_scale_after and value_of(step[1]).dtype == dtype):
            return None
        if not has_shape(linear.node, (*value_of(linear.node).shape[:-1], linear.columns)):
            return None
        linear, scale = linear.taking(step[0]), step[1]
    elif dtype == torch.float16 and value_of(scale).dtype != dtype:
        # The graph rounds each scaled weight and we round the scale, which is as exact unless the scale is subnormal.
        return None
    vector = _column_scale(scale, b, dtype)
    return vector and linear.taking(linear.node, b_scale=InFormat(vector))


def _with_int8_inputs(a: Node, b: Node, node: Node) -> Linear | None:
    """The int32 sums are converted, and multiplied by a scale for the rows and one for the columns, in any order."""
    signed: Term = a
    if value_of(a).dtype == torch.uint8:
        # For VNNI, torchao adds 128 to A, and subtracts 128 times the sums of B's columns from the result.
        if not (step := next_step(node, aten.sub.Tensor)):
            return None
        match parts(step[1]):
            case (aten.mul.Tensor, sums, 128) if parts(sums) == (aten.sum.dim_IntList, b, [0], True, torch.int32):
                shifted = Computed(aten.sub.Tensor, converted(a, torch.int32), 128)
                node, signed = step[0], converted(shifted, torch.int8)
            case _:
                return None
    scales: dict[str, Term] = {}
    while len(scales) < 2:
        user, step = sole_user(node), next_step(node, aten.mul.Tensor)
        if user and user.target is prims.convert_element_type.default and value_of(user).dtype in _FLOATS:
            node = user
        elif step and "a_scale" not in scales and (scale := _row_scale(step[1], a)):
            node, scales["a_scale"] = step[0], scale
        elif step and "b_scale" not in scales and (scale := _column_scale(step[1], b, torch.float32)):
            node, scales["b_scale"] = step[0], scale
        else:
            return None
    return _plain(a, b, node).taking(node, a=signed, dtype=value_of(node).dtype, **scales).after_narrowing()


def _block_scales(a: Node, b: Node, a_scale: Node, b_scale: Node) -> tuple[Term, Term] | None:
    """For blocks of 1×128 in A and 128×128 in B. cuBLASLt wants B's padded along k, to a multiple of four."""
    (m, k), n = value_of(a).shape, value_of(b).shape[1]
    if not (type(k) is type(n) is int and has_shape(a_scale, (m, blocks := ceil_div(k, SCALE_BLOCK)))):
        return None
    if not any(has_shape(b_scale, (rows, ceil_div(n, SCALE_BLOCK))) for rows in (blocks, 4 * ceil_div(blocks, 4))):
        return None
    return a_scale, Computed(aten.slice.Tensor, b_scale, 0, 0, blocks)


def _with_float8_inputs(a: Node, b: Node, node: Node, a_scale: Node, b_scale: Node, fast: bool) -> Linear | None:
    if {value_of(scale).dtype for scale in (a_scale, b_scale)} != {torch.float32}:
        return None
    scales = _row_scale(a_scale, a), _column_scale(b_scale, b, torch.float32)
    if not all(scales):
        if not (by_blocks := _block_scales(a, b, a_scale, b_scale)):
            return None
        scales, fast = by_blocks, False  # the sums of each block are scaled in float32
    return _plain(a, b, node, a_scale=scales[0], b_scale=scales[1], dtype=value_of(node).dtype, fast_accum=fast)


def linear_at(node: Node) -> tuple[Linear | None, Node | None]:
    """The matmul that starts at a node, with its scales, and the tensor that the node itself adds to it, if any."""
    match parts(node):
        case (aten.mm.default | aten.bmm.default, a, b):
            return _with_float_inputs(a, b, node, can_scale_after=True), None
        case (aten.addmm.default | aten.baddbmm.default, addend, a, b, 1, 1):
            return _with_float_inputs(a, b, node, can_scale_after=False), addend
        case (aten._weight_int8pack_mm.default, a, weights, scale):
            return _plain(a, Computed(aten.permute.default, weights, [1, 0]), node, b_scale=InFormat(scale)), None
        case (aten._weight_int4pack_mm_for_cpu.default | aten._weight_int4pack_mm.default, a, packed, group, scales):
            if type(group) is int and has_shape(scales, (value_of(a).shape[1] // group, value_of(node).shape[1], 2)):
                return _plain(a, packed, node, b_scale=InFormat(scales)), None
        case (aten._int_mm.default, a, b):
            return _with_int8_inputs(a, b, node), None
        case (aten._scaled_mm.default, a, b, a_scale, b_scale, bias, None, _, fast):
            return _with_float8_inputs(a, b, node, a_scale, b_scale, fast), bias
        case (aten._scaled_mm_v2.default, a, b, [a_scale], [of_a], _, [b_scale], [of_b], _, bias, _, [] | None, fast):
            if (ScalingType(of_a), ScalingType(of_b)) in _RECIPES:
                return _with_float8_inputs(a, b, node, a_scale, b_scale, fast), bias
    return None, None
