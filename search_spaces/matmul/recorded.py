"""Matmuls in profiler traces and TunableOp files."""

import math
import re
from functools import partial
from typing import Any

from search_spaces.matmul.layouts import layout_of
from tuner.errors import BadInputError
from tuner.inputs.recorded import Entry, InexpressibleError, RecordedTensor, shared_dtype

_TUNABLEOP_DTYPES = {
    "float": "float32",
    "tf32": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
}
_SCALAR_TYPES = {5: "float16", 6: "float32", 15: "bfloat16"}  # as a trace numbers a dtype argument
_FLOAT8 = {"inputs": "float8", "weights": "float8"}
_SIZE = "_([0-9]{1,18})"
_PARAMETERS = re.compile(f"([nt])([nt]){_SIZE * 3}(?:_b{_SIZE})?(?:_ld{_SIZE * 3})?")
_SCALED_PARAMETERS = re.compile(r"(.*?)(?:_rw_([01]))?(?:_bias_(\w+))?")


def _layout(matrix: RecordedTensor, usual: str) -> str:
    if matrix.strides is None:
        raise InexpressibleError("the trace lacks strides, which decide the layout; record it with a newer torch")
    if layout := layout_of(matrix.shape, matrix.strides, usual):
        return layout
    raise InexpressibleError("an operand that is neither row-major nor transposed")


def recorded_layout(a: RecordedTensor, b: RecordedTensor) -> str:
    return _layout(a, "n") + _layout(b, "t")


def _matmul(a: RecordedTensor, b: RecordedTensor, *_: Any) -> Entry:
    return {
        "op": "matmul",
        "m": a.shape[-2],
        "n": b.shape[-1],
        "k": a.shape[-1],
        "batch": a.shape[0] if len(a.shape) == 3 else 1,
        "layout": recorded_layout(a, b),
        "dtype": shared_dtype(a, b),
    }


def _added(addend: RecordedTensor, a: RecordedTensor, b: RecordedTensor, beta: float, alpha: float, *_: Any) -> Entry:
    if beta == 0:  # the addend is not even read; attention is often written so, with its scale as alpha
        return _matmul(a, b)
    if (beta, alpha) != (1, 1):
        raise InexpressibleError("beta or alpha is not 1")
    strides = addend.strides or (1,) * len(addend.shape)
    varying = [size if stride else 1 for size, stride in zip(addend.shape, strides, strict=True)]
    if varying[-1:] == [b.shape[-1]] and set(varying[:-1]) <= {1}:
        return {**_matmul(a, b), "bias": True}
    if varying == [*a.shape[:-1], b.shape[-1]]:
        return {**_matmul(a, b), "residual": True}
    raise InexpressibleError("it adds neither one value a column nor a full tensor")


def _activated(bias: RecordedTensor, a: RecordedTensor, b: RecordedTensor, *options: Any) -> Entry:
    beta, alpha, use_gelu = options[:3]
    return {**_added(bias, a, b, beta, alpha), "activation": "gelu" if use_gelu else "relu"}


def _quantised_weights(a: RecordedTensor, n: int, **weights: Any) -> Entry:
    return {"op": "matmul", "m": a.shape[0], "n": n, "k": a.shape[1], **weights, "dtype": a.dtype}


def _int8_weights(a: RecordedTensor, weight: RecordedTensor, *_: Any) -> Entry:
    return _quantised_weights(a, weight.shape[0], weights="int8")


def _int4_weights(a: RecordedTensor, packed: RecordedTensor, group: int, scales_and_zeros: RecordedTensor) -> Entry:
    return _quantised_weights(a, scales_and_zeros.shape[1], weights="int4", group=group)


def _int8_inputs(*_: Any) -> Entry:
    raise InexpressibleError("a trace does not show the scales or the output's dtype; tuner.tune_model finds them")


def _float8_inputs(a: RecordedTensor, b: RecordedTensor, *options: Any) -> Entry:
    a_scale, b_scale, bias, _, output_type = options[:5]
    if (dtype := shared_dtype(a, b)) != "float8_e4m3fn":
        raise InexpressibleError(f"dtype {dtype}")
    if a_scale.dtype != "float32" or any(sum(size > 1 for size in scale.shape) > 1 for scale in (a_scale, b_scale)):
        raise InexpressibleError("it has a scale for each block")
    if output_type not in _SCALAR_TYPES:
        raise InexpressibleError("its output is quantised")
    scaling = "tensor" if math.prod((*a_scale.shape, *b_scale.shape)) == 1 else "row"
    fields = {"bias": bias is not None, "scaling": scaling, "fast_accum": options[5:6] == (True,)}
    return {**_matmul(a, b), **_FLOAT8, **fields, "dtype": _SCALAR_TYPES[output_type]}


def _tunableop_row(signature: str, parameters: str, bias: bool = False, batched: bool = False) -> Entry:
    """BLAS is column-major, so torch's C = A B is written as C' = B' A'. Both pairs below are swapped for that."""
    dtype, _, letters = signature.partition("_")[2].rpartition("_")
    if dtype not in _TUNABLEOP_DTYPES:
        raise InexpressibleError(f"dtype {dtype[:80]}")
    match = _PARAMETERS.fullmatch(parameters)
    if not match or (match[6] is not None) != batched:
        example = f"tn_512_72_1376{'_B_12' * batched}_ld_1376_1376_512"
        raise BadInputError(f"expected sizes such as {example}, not {parameters[:80]!r}")
    b_layout, a_layout = match[1], match[2]
    if b_layout + a_layout != letters:
        raise BadInputError(f"the signature says {letters[:80]}, but the sizes say {b_layout}{a_layout}")
    n, m, k = map(int, match.group(3, 4, 5))
    if 0 in (m, n, k):
        raise InexpressibleError("an empty matrix")
    if match[7]:  # Padded rows need no workload of their own, since kernels take their strides at run time.
        stored = (k, n) if b_layout == "n" else (n, k), (m, k) if a_layout == "n" else (k, m), (m, n)
        leading = map(int, match.group(7, 8, 9))
        if any(rows > 1 and stride < columns for (rows, columns), stride in zip(stored, leading, strict=True)):
            raise InexpressibleError(f"a leading dimension is shorter than its rows in {parameters}")
    sizes = {"m": m, "n": n, "k": k, "batch": match[6] or 1}
    options = {"layout": a_layout + b_layout, "bias": bias, "tf32": dtype == "tf32"}
    return {"op": "matmul", **sizes, **options, "dtype": _TUNABLEOP_DTYPES[dtype]}


def _scaled_tunableop_row(signature: str, parameters: str) -> Entry:
    """The signature names the types of both operands, and then the output's. The parameters end with the bias's."""
    plain_signature = signature.replace("_float8_e4m3fn" * 2 + "_", "_", 1)
    match = _SCALED_PARAMETERS.fullmatch(parameters)
    if plain_signature == signature or not match:
        raise InexpressibleError(f"operands other than float8_e4m3fn in {signature[:120]}")
    row = _tunableop_row(plain_signature, match[1], bias=match[3] not in (None, "none"))
    return {**row, **_FLOAT8, "scaling": "row" if match[2] == "1" else "tensor"}


EVENTS = {
    **dict.fromkeys(("aten::mm", "aten::bmm"), _matmul),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"), _added),
    "aten::_addmm_activation": _activated,
    "aten::_weight_int8pack_mm": _int8_weights,
    **dict.fromkeys(("aten::_weight_int4pack_mm", "aten::_weight_int4pack_mm_for_cpu"), _int4_weights),
    "aten::_int_mm": _int8_inputs,
    "aten::_scaled_mm": _float8_inputs,
}
# Recurrent layers are among them, and so are the matmuls that Inductor generates. Packing a weight is not.
RELATED_EVENTS = (
    r"(?!.*(prepack|unpack(?!ed)|reorder|_pack_|_flatten_|_quantize_|_cell))(\w+::|triton_tem_)(\w*_)?"
    r"((b?add|sspadd|hsp|s|int4)?b?mm|matmul|gemm|(q|bi|tri)?linear|(add)?mv|v?dot|rnn|lstm|gru)(_\w*)?"
)
TUNABLEOP_ROWS = {
    "gemmtunableop": _tunableop_row,
    "gemmandbiastunableop": partial(_tunableop_row, bias=True),
    "gemmstridedbatchedtunableop": partial(_tunableop_row, batched=True),
    "scaledgemmtunableop": _scaled_tunableop_row,
}
