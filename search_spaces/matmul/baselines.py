"""Torch's other ways to a matmul, which are often faster than `torch.mm`. Those here refuse a GPU's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.epilogue import ACTIVATE, ONEDNN_ACTIVATIONS, PreparingCall, finished
from search_spaces.matmul import is_quantised
from search_spaces.matmul.gpu_baselines import gpu_baselines
from search_spaces.matmul.operands import WEIGHTS, Operands
from search_spaces.norms import normalised
from tuner.definitions import Call, Preparation, preparations_of
from tuner.workloads.workload import Workload

_INT8_K_MULTIPLE = 16  # with another k, torch's int8 kernel reads beyond a row
_INT8_ALIGNMENT_BYTES = 32


def _onednn(*arguments: Any) -> Sequence[Tensor]:
    """B is a plain matrix, or oneDNN's packed one."""
    x, linear = Operands(*arguments), torch.ops.mkldnn._linear_pointwise
    b = x.b if x.b.is_mkldnn else x.b.t()
    if x.residual is not None:
        return [ACTIVATE[x.activation](linear.binary(x.a, x.residual, b, x.bias, "add"))]
    result = linear.default(x.a, b, x.bias, *ONEDNN_ACTIVATIONS[x.activation])
    return [result if x.b2 is None else linear.binary(x.a, result, x.b2 if x.b2.is_mkldnn else x.b2.t(), None, "mul")]


def _packed_onednn(workload: Workload) -> Call:
    def packing(position: int) -> Preparation:
        reorder = torch.ops.mkldnn._reorder_linear_weight
        return Preparation(position, "oneDNN", lambda *given: reorder(given[position].t(), workload["m"]))

    return PreparingCall(_onednn, [packing(position) for position in WEIGHTS[: 1 + workload["gated"]]])


def _packed_mkl(workload: Workload) -> Call:
    m = workload["m"]
    plain = torch.empty(()).expand(workload["n"], workload["k"])  # only its shape is read, at the m that was packed for

    def run(*arguments: Any) -> Sequence[Tensor]:
        x, linear = Operands(*arguments), torch.ops.mkl._mkl_linear
        result = finished(linear(x.a, x.b, plain, x.bias, m), None, x.residual, x.activation)
        return [result if x.b2 is None else result.mul_(linear(x.a, x.b2, plain, None, m))]

    def packing(position: int) -> Preparation:
        reorder = torch.ops.mkl._mkl_reorder_linear_weight
        return Preparation(position, "MKL", lambda *given: reorder(given[position].t(), m))

    return PreparingCall(run, [packing(position) for position in WEIGHTS[: 1 + workload["gated"]]])


def _int8_weights(*arguments: Any) -> Sequence[Tensor]:
    x: Any = Operands(*arguments)
    if (
        any(t is not None and (t.data_ptr() % _INT8_ALIGNMENT_BYTES) for t in (x.a, x.b, x.b2))
        or not x.a.is_contiguous()
    ):
        raise RuntimeError("torch's int8 kernel would crash on these addresses")
    linear = torch.ops.aten._weight_int8pack_mm
    result = finished(linear(x.a, x.b.t(), x.b_scale.to(x.a.dtype)), x.bias, x.residual, x.activation)
    return [result if x.b2 is None else result.mul_(linear(x.a, x.b2.t(), x.b2_scale.to(x.a.dtype)))]


def _composed(plain: Call) -> Call:
    """A baseline that knows no norm and no joined weights, made to take them."""

    def run(*arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        x = x._replace(a=normalised(x.a, x.norm, x.gain, x.eps))
        return [torch.cat([plain(*part)[0] for part in x.parts()], 1)] if x.joined else plain(*x)

    return PreparingCall(run, preparations_of(plain))


def other_baselines(workload: Workload) -> Mapping[str, Call]:
    if workload["norm"] == "none" and not workload["n2"]:
        return {**_plain_baselines(workload), **gpu_baselines(workload)}
    # Packing knows only the weights of one plain or gated matmul.
    plain = _plain_baselines(workload.replace(frozen=False) if workload["n2"] else workload)
    return {name: _composed(call) for name, call in plain.items()}


def _plain_baselines(workload: Workload) -> Mapping[str, Call]:
    if workload["weights"] == "int8" and workload["inputs"] != "int8":
        usable = workload["layout"] == "nt" and workload["k"] % _INT8_K_MULTIPLE == 0
        return {"int8pack": _int8_weights} if usable else {}
    if is_quantised(workload) or workload["batch"] > 1 or not torch.backends.mkldnn.is_available():
        return {}
    if not workload["frozen"]:
        return {"oneDNN": _onednn}
    with_mkl = workload["dtype"] == "float32" and torch.backends.mkl.is_available()
    return {"packed oneDNN": _packed_onednn(workload)} | ({"packed MKL": _packed_mkl(workload)} if with_mkl else {})
