"""Matmul in torch's terms. A is [m, k] and B is [k, n], both with a leading batch or both without."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from search_spaces.epilogue import finished, small_integers
from search_spaces.matmul import INT4_GROUPS, int4, is_quantised
from search_spaces.matmul.baselines import other_baselines
from search_spaces.matmul.layouts import layout_of
from search_spaces.matmul.operands import WEIGHTS, Operands
from tuner.definitions import Arguments, Call
from tuner.problem import Problem, alike, dtype_name, random_tensor, random_values, torch_dtype, type_name
from tuner.torch_internals.core import int_mm, scaled_mm
from tuner.workloads.workload import Workload

_TF32_ERROR = 2**-8  # four units in the last of its ten bits
_QUANTISED = (torch.int8, torch.float8_e4m3fn)
_TYPICAL_SIZES = {"int8": 74.0, "int4": 4.6}  # the root mean squares of uniform codes


def _has(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> bool:
    return tensor is not None and tensor.shape == shape and tensor.dtype == dtype and tensor.device == like.device


def _weight_fields(x: Operands, b: Tensor, scale: Tensor | None) -> dict[str, Any] | None:
    """The type and the layout of B or B2, if it and its scales fit A."""
    a, (n, k) = x.a, (x.output_shape[-1], x.a.shape[-1])
    if b.device != a.device or 0 in b.shape:
        return None
    if scale is not None and scale.ndim == 3:
        group = next((size for size in INT4_GROUPS if _has(scale, (k // size, n, 2), a.dtype, a) and k % size == 0), 0)
        fits = group and a.ndim == 2 and int4.is_packed(b, n, k) and b.is_contiguous()
        return {"weights": "int4", "group": group, "layout": "t"} if fits else None
    if b.dtype in _QUANTISED:
        fits = _has(scale, (n,), torch.float32 if a.dtype in _QUANTISED else a.dtype, a)
    else:
        fits = scale is None and b.dtype == a.dtype
    if not fits or b.shape != (*a.shape[:-2], k, n) or not (layout := layout_of(b.shape, b.stride(), "t")):
        return None
    return {"weights": type_name(b.dtype), "layout": layout}


def _quantised_product(x: Operands, b: Tensor, b_scale: Tensor, a_scale: Tensor) -> Tensor:
    """In the type of the scales, or in the output's."""
    (m, k), n = x.a.shape, b.shape[1]
    if x.a.dtype == torch.int8:
        native = not x.a.is_cuda or (m > 16 and k % 8 == n % 8 == 0)
        sums = int_mm(x.a, b) if native and b_scale.dtype == torch.float32 else x.a.double() @ b.double()
    elif x.a.is_cuda and x.dtype == torch.bfloat16 and k % 16 == n % 16 == 0 and x.a.stride(1) == b.stride(0) == 1:
        scales = a_scale.contiguous().view(m, 1), b_scale.contiguous().view(1, n)
        return scaled_mm(x.a, b, *scales, out_dtype=x.dtype)
    else:
        sums = x.a.to(b_scale.dtype) @ b.to(b_scale.dtype)
    return sums.to(b_scale.dtype) * a_scale.unsqueeze(1) * b_scale


def _product(x: Operands, b: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if scale is None:
        if bias is None:
            return torch.mm(x.a, b) if b.ndim == 2 else torch.bmm(x.a, b)
        return torch.addmm(bias, x.a, b) if b.ndim == 2 else torch.baddbmm(bias, x.a, b)
    if x.a_scale is not None:
        product = _quantised_product(x, b, scale, x.a_scale).to(x.dtype)
    else:
        product = int4.multiply(x.a, b, scale) if x.is_int4 else torch.mm(x.a, b.to(x.a.dtype)) * scale
    return product if bias is None else product + bias


class Matmul(Problem):
    schema = (
        "(Tensor a, Tensor b, Tensor? bias, str activation, Tensor? residual=None, Tensor? b_scale=None,"
        " Tensor? a_scale=None, Tensor? b2=None, Tensor? b2_scale=None, ScalarType? dtype=None) -> Tensor[]"
    )

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x = Operands(*arguments)
        a, dtype = x.a, x.dtype or x.a.dtype
        if a.ndim not in (2, 3) or x.b.ndim < 2 or not alike(a):
            return None
        if (a.ndim == 3 and x.b_scale is not None) or (x.dtype and a.dtype not in _QUANTISED):
            return None
        if not (_has(x.a_scale, a.shape[:1], torch.float32, a) if a.dtype in _QUANTISED else x.a_scale is None):
            return None
        weights, a_layout = _weight_fields(x, x.b, x.b_scale), layout_of(a.shape, a.stride(), "n")
        if not (weights and a_layout) or (x.b2 is not None and _weight_fields(x, x.b2, x.b2_scale) != weights):
            return None
        addends = (x.bias, x.output_shape[-1:]), (x.residual, x.output_shape)
        if not all(addend is None or _has(addend, shape, dtype, a) for addend, shape in addends):
            return None
        tf32 = a.is_cuda and x.b.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "m": a.shape[-2],
            "n": x.output_shape[-1],
            "k": a.shape[-1],
            "batch": a.shape[0] if a.ndim == 3 else 1,
            **weights,
            "layout": a_layout + weights["layout"],
            "bias": x.bias is not None,
            "activation": x.activation,
            "residual": x.residual is not None,
            "gated": x.b2 is not None,
            "tf32": tf32,
            "inputs": type_name(a.dtype),
            "dtype": dtype_name(dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        w, (m, n, k) = workload, (workload[size] for size in "mnk")
        batch = (w["batch"],) if w["batch"] > 1 else ()
        quantised_inputs = w["inputs"] != w["dtype"]

        def matrix(kind: str, rows: int, columns: int, layout: str) -> Tensor:
            if layout == "n":
                return random_values(kind, generator, *batch, rows, columns)
            return random_values(kind, generator, *batch, columns, rows).mT

        def scales(typical: float, *shape: int) -> Tensor:
            values = torch.rand(shape, generator=generator, device=generator.device).add_(0.5).mul_(typical)
            return values if quantised_inputs else values.to(torch_dtype(w["dtype"]))

        def weights() -> tuple[Tensor, Tensor | None]:
            typical = 1 / _TYPICAL_SIZES.get(w["weights"], 1)
            if w["weights"] != "int4":
                return matrix(w["weights"], k, n, w["layout"][1]), scales(typical, n) if is_quantised(w) else None
            scales_and_zeros = scales(typical, k // w["group"], n, 2)
            scales_and_zeros[..., 1] -= typical
            return int4.random_packed(n, k, generator), scales_and_zeros

        # Sums of unit spread keep an activation in the range where it bends.
        a = matrix(w["inputs"], m, k, w["layout"][0])
        a_scale = scales(k**-0.5 / _TYPICAL_SIZES.get(w["inputs"], 1), m) if quantised_inputs else None
        a = a if quantised_inputs else a.mul_(k**-0.5)
        b, b_scale = weights()
        bias = random_tensor(w, generator, n) if w["bias"] else None
        residual = random_tensor(w, generator, *batch, m, n) if w["residual"] else None
        b2, b2_scale = weights() if w["gated"] else (None, None)
        dtype = torch_dtype(w["dtype"]) if quantised_inputs else None
        return Operands(a, b, bias, w["activation"], residual, b_scale, a_scale, b2, b2_scale, dtype).arguments

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        return [x.a.new_empty(x.output_shape, dtype=x.dtype)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        result = finished(_product(x, x.b, x.b_scale, x.bias), None, x.residual, x.activation)
        return [result if x.b2 is None else result * _product(x, x.b2, x.b2_scale)]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """Quantised operands stay as they are, and all that multiplies them is widened."""
        x = Operands(*arguments)
        dtype = torch.float32 if x.a.is_cuda and (x.dtype or x.a.dtype).itemsize < 4 else torch.float64
        widened = (v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() and v.itemsize > 1 else v for v in x)
        return self.compute(*Operands._make(widened)._replace(dtype=x.dtype and dtype))

    def constants(self) -> Sequence[int]:
        return WEIGHTS

    def least_error(self, dtype: torch.dtype) -> float:
        """Where TF32 is allowed, cuBLAS may still use full precision, and so be no sample of TF32's error."""
        return _TF32_ERROR if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else 0.0

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        return {"eager": self.compute, **other_baselines(workload)}

    def gains_from_inductor(self, workload: Workload) -> bool:
        return workload["activation"] != "none" or workload["residual"] or workload["gated"]

    @contextmanager
    def torch_settings(self, workload: Workload) -> Iterator[None]:
        before = torch.backends.cuda.matmul.fp32_precision
        torch.backends.cuda.matmul.fp32_precision = "tf32" if workload["tf32"] else before
        try:
            yield
        finally:
            torch.backends.cuda.matmul.fp32_precision = before

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        yield small_integers(self.make_arguments(workload, generator), generator)
        if workload["inputs"] == "int8":  # the largest product, which saturates an instruction that adds in 16 bits
            x = Operands(*self.make_arguments(workload, generator))
            x.a[:, ::2], x.a[0], x.b[:, ::2] = -128, -128, -128
            yield x.arguments

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        m, n, k = workload["m"], workload["n"], workload["k"]
        if workload["weights"] == "int4":
            steps = [(int4.CPU_COLUMN_MULTIPLE, step) for step in (workload["group"], max(INT4_GROUPS))]
        else:
            steps = [(step, step) for step in (1, 8, 16)]
        for rows in (m + 1, m + 8, m):
            for n_step, k_step in steps:
                yield workload.replace(m=rows, n=n + n_step, k=k + k_step)


PROBLEM = Matmul()
