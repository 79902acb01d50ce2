"""Matmul in torch's terms. A is [m, k] and B is [k, n], both with a leading batch or both without."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.epilogue import finished, small_integers
from search_spaces.matmul import INT4_GROUPS, SCALE_BLOCK, int4, is_quantised, widths
from search_spaces.matmul.baselines import other_baselines
from search_spaces.matmul.layouts import layout_of
from search_spaces.matmul.operands import WEIGHTS, Operands
from search_spaces.norms import normalised, random_gain
from tuner.definitions import Arguments, Call
from tuner.problem import Problem, alike, dtype_name, random_tensor, random_values, torch_dtype, type_name
from tuner.torch_internals.core import int_mm, scaled_mm
from tuner.workloads.workload import Workload

_TF32_ERROR = 2**-8  # four units in the last of its ten bits
_QUANTISED = (torch.int8, torch.float8_e4m3fn)
_TYPICAL_SIZES = {"int8": 74.0, "int4": 4.6}  # the root mean squares of uniform codes


def _has(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> bool:
    return tensor is not None and tensor.shape == shape and tensor.dtype == dtype and tensor.device == like.device


def _scaling(x: Operands) -> str:
    if x.a_scale is None or x.b_scale is None:
        return "row"
    if x.a_scale.ndim == 2:
        return "block"
    scales = x.a_scale, x.b_scale
    is_one_value = all(scale.ndim == 1 and (scale.shape[0] == 1 or not scale.stride(0)) for scale in scales)
    return "tensor" if is_one_value else "row"


def _weight_fields(x: Operands) -> dict[str, Any] | None:
    """The type and the layout of one part's B, if it, its scales and its bias fit A."""
    a, b, scale, (n, k) = x.a, x.b, x.b_scale, (x.output_shape[-1], x.a.shape[-1])
    if b.device != a.device or 0 in b.shape or not (x.bias is None or _has(x.bias, (n,), x.dtype or a.dtype, a)):
        return None
    if x.is_int4:
        group = next((size for size in INT4_GROUPS if _has(scale, (k // size, n, 2), a.dtype, a) and k % size == 0), 0)
        fits = group and a.ndim == 2 and int4.is_packed(b, n, k) and b.is_contiguous()
        return {"weights": "int4", "group": group, "layout": "t", "bias": x.bias is not None} if fits else None
    if b.dtype in _QUANTISED:
        shape = (k // SCALE_BLOCK, ceil_div(n, SCALE_BLOCK)) if _scaling(x) == "block" else (n,)
        fits = _has(scale, shape, torch.float32, a) or (x.a_scale is None and _has(scale, shape, a.dtype, a))
    else:
        fits = scale is None and b.dtype == a.dtype
    if not fits or b.shape != (*a.shape[:-2], k, n) or not (layout := layout_of(b.shape, b.stride(), "t")):
        return None
    is_wider = scale is not None and x.a_scale is None and scale.dtype != a.dtype
    scales = {"scaling": _scaling(x), "float32_scales": is_wider}
    return {"weights": type_name(b.dtype), "layout": layout, "bias": x.bias is not None, **scales}


def _inputs_fit(x: Operands) -> bool:
    """Whether A has the scales, or the norm's gain, that its type and the other arguments call for."""
    a = x.a
    if a.ndim not in (2, 3) or not alike(a) or (a.ndim == 3 and x.b_scale is not None):
        return False
    if not (x.gain is None if x.norm == "none" else _has(x.gain, a.shape[-1:], a.dtype, a)):
        return False
    if a.dtype not in _QUANTISED:
        return x.a_scale is None and x.dtype is None
    shape = (a.shape[0], a.shape[1] // SCALE_BLOCK) if _scaling(x) == "block" else a.shape[:1]
    return _has(x.a_scale, shape, torch.float32, a)


def _column_major(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous().t()


def _in_cublas(x: Operands, a_scale: Tensor, b_scale: Tensor) -> Tensor | None:
    """As a graph calls it, with its scaling and its accumulation. None where cuBLASLt would refuse."""
    (m, k), n, scaling = x.a.shape, x.b.shape[1], _scaling(x)
    if not (x.a.is_cuda and k % 16 == n % 16 == 0 and x.a.stride(1) == x.b.stride(0) == 1):
        return None
    if scaling == "tensor" and x.dtype in (torch.bfloat16, torch.float16):
        scales = a_scale[0], b_scale[0]
    elif scaling == "row" and x.dtype == torch.bfloat16:
        scales = a_scale.contiguous().view(m, 1), b_scale.contiguous().view(1, n)
    elif scaling == "block" and x.dtype == torch.bfloat16 and _takes_block_scales(x.a, n):
        scales = _column_major(a_scale), _column_major(b_scale)
    else:
        return None
    bias = None if scaling == "block" else x.bias
    product = scaled_mm(x.a, x.b, *scales, bias, out_dtype=x.dtype, use_fast_accum=x.fast_accum)
    return finished(product, x.bias if bias is None else None, None, "none")


def _takes_block_scales(a: Tensor, n: int) -> bool:
    """cuBLASLt has them on Hopper from CUDA 12.9, and reads the scales 16 bytes at a time."""
    is_new = tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
    is_whole = a.shape[0] % 4 == a.shape[1] % (4 * SCALE_BLOCK) == n % SCALE_BLOCK == 0
    return is_new and is_whole and torch.cuda.get_device_capability(a.device)[0] == 9


def _scaled_sums(x: Operands, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """In the type of the scales."""
    (m, k), n, wide = x.a.shape, x.b.shape[1], b_scale.dtype
    if _scaling(x) == "block":
        of_b = b_scale.repeat_interleave(SCALE_BLOCK, 1)[:, :n].repeat_interleave(SCALE_BLOCK, 0)
        return (x.a.to(wide) * a_scale.repeat_interleave(SCALE_BLOCK, 1)) @ (x.b.to(wide) * of_b)
    if x.a.dtype == torch.int8:
        native = not x.a.is_cuda or (m > 16 and k % 8 == n % 8 == 0)
        sums = int_mm(x.a, x.b) if native and wide == torch.float32 else x.a.double() @ x.b.double()
    else:
        sums = x.a.to(wide) @ x.b.to(wide)
    return sums.to(wide) * a_scale.unsqueeze(1) * b_scale


def _product(x: Operands) -> Tensor:
    """Of one part, with its bias."""
    a, b, scale = x.a, x.b, x.b_scale
    if scale is None:
        if x.bias is None:
            return torch.mm(a, b) if b.ndim == 2 else torch.bmm(a, b)
        return torch.addmm(x.bias, a, b) if b.ndim == 2 else torch.baddbmm(x.bias, a, b)
    if x.a_scale is None:
        product = int4.multiply(a, b, scale) if x.is_int4 else torch.mm(a, b.to(a.dtype)) * scale.to(a.dtype)
    elif a.dtype != torch.int8 and (biased := _in_cublas(x, x.a_scale, scale)) is not None:
        return biased
    else:
        product = _scaled_sums(x, x.a_scale, scale).to(x.dtype)
    return product if x.bias is None else product + x.bias


class Matmul(Problem):
    schema = (
        "(Tensor a, Tensor b, Tensor? bias, str activation, Tensor? residual=None, Tensor? b_scale=None,"
        " Tensor? a_scale=None, Tensor? b2=None, Tensor? b2_scale=None, ScalarType? dtype=None, bool joined=False,"
        ' Tensor? bias2=None, Tensor? b3=None, Tensor? b3_scale=None, Tensor? bias3=None, str norm="none",'
        " Tensor? gain=None, float eps=0.0, bool fast_accum=False) -> Tensor[]"
    )

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x = Operands(*arguments)
        a, dtype, parts = x.a, x.dtype or x.a.dtype, x.parts()
        if not _inputs_fit(x) or any(part.b.ndim < 2 for part in parts):
            return None
        if x.b2 is None if x.joined else x.b3 is not None:
            return None
        (weights, *others), a_layout = map(_weight_fields, parts), layout_of(a.shape, a.stride(), "n")
        if not (weights and a_layout) or any(other != weights for other in others):
            return None
        if x.is_gated and parts[1].output_shape != x.output_shape:
            return None
        if not (x.residual is None or _has(x.residual, x.output_shape, dtype, a)):
            return None
        tf32 = a.is_cuda and x.b.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return {
            "m": a.shape[-2],
            "n": x.output_shape[-1],
            "k": a.shape[-1],
            "batch": a.shape[0] if a.ndim == 3 else 1,
            **weights,
            "layout": a_layout + weights["layout"],
            "activation": x.activation,
            "residual": x.residual is not None,
            "gated": x.is_gated,
            **{f"n{number}": part.output_shape[-1] for number, part in enumerate(parts[1:], 2) if x.joined},
            "norm": x.norm,
            "tf32": tf32,
            "inputs": type_name(a.dtype),
            "fast_accum": x.fast_accum,
            "dtype": dtype_name(dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Operands:
        w, (m, k) = workload, (workload["m"], workload["k"])
        batch, dtype = (w["batch"],) if w["batch"] > 1 else (), torch_dtype(w["dtype"])
        quantised_inputs = w["inputs"] != w["dtype"]

        def matrix(kind: str, rows: int, columns: int, layout: str) -> Tensor:
            if layout == "n":
                return random_values(kind, generator, *batch, rows, columns)
            return random_values(kind, generator, *batch, columns, rows).mT

        def scales(typical: float, *shape: int) -> Tensor:
            values = torch.rand(shape, generator=generator, device=generator.device).add_(0.5).mul_(typical)
            values = values[:1].expand(shape) if w["scaling"] == "tensor" else values
            return values if quantised_inputs or w["float32_scales"] else values.to(dtype)

        def weights(n: int) -> tuple[Tensor, Tensor | None]:
            typical = 1 / _TYPICAL_SIZES.get(w["weights"], 1)
            if w["weights"] == "int4":
                scales_and_zeros = scales(typical, k // w["group"], n, 2)
                scales_and_zeros[..., 1] -= typical
                return int4.random_packed(n, k, generator), scales_and_zeros
            b = matrix(w["weights"], k, n, w["layout"][1])
            if w["scaling"] == "block":
                return b, scales(typical, ceil_div(n, SCALE_BLOCK), k // SCALE_BLOCK).t()
            return b, scales(typical, n) if is_quantised(w) else None

        # Sums of unit spread keep an activation in the range where it bends.
        a, spread = matrix(w["inputs"], m, k, w["layout"][0]), k**-0.5 / _TYPICAL_SIZES.get(w["inputs"], 1)
        named: dict[str, Any] = {"bias": None, **{name: w[name] for name in ("activation", "norm", "fast_accum")}}
        if quantised_inputs:
            a_scale = scales(spread, k // SCALE_BLOCK, m).t() if w["scaling"] == "block" else scales(spread, m)
            named |= {"a_scale": a_scale, "dtype": dtype}
        elif w["norm"] == "none":
            a.mul_(spread)
        else:
            a.mul_(scales(3, m, 1))  # rows of unit size would hide a missing norm
            named |= {"gain": random_gain(w["norm"], spread, k, dtype, generator), "eps": 1e-5}
        for number, n in zip(("", "2", "3"), widths(w) * (1 + w["gated"]), strict=False):
            named[f"b{number}"], named[f"b{number}_scale"] = weights(n)
            named[f"bias{number}"] = random_tensor(w, generator, n) if w["bias"] else None
        residual = random_tensor(w, generator, *batch, m, w["n"]) if w["residual"] else None
        return Operands(a, residual=residual, joined=w["n2"] > 0, **named)

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        return [x.a.new_empty(x.output_shape, dtype=x.dtype)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        x = Operands(*arguments)
        first, *others = map(_product, x._replace(a=normalised(x.a, x.norm, x.gain, x.eps)).parts())
        if x.joined:
            return [torch.cat([first, *others], 1)]
        result = finished(first, None, x.residual, x.activation)
        return [result * others[0] if others else result]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """Quantised operands stay as they are, and all that multiplies them is widened."""
        x = Operands(*arguments)
        dtype = torch.float32 if x.a.is_cuda and (x.dtype or x.a.dtype).itemsize < 4 else torch.float64
        widened = (v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() and v.itemsize > 1 else v for v in x)
        return self.compute(*Operands._make(widened)._replace(dtype=x.dtype and dtype))

    def constants(self) -> Sequence[int]:
        return WEIGHTS

    def settled(self) -> Sequence[int]:
        """The weights, with their scales and biases, and the norm's gain."""
        return [at for at, name in enumerate(Operands._fields) if name.startswith("b") or name == "gain"]

    def least_error(self, dtype: torch.dtype) -> float:
        """Where TF32 is allowed, cuBLAS may still use full precision, and so be no sample of TF32's error."""
        return _TF32_ERROR if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else 0.0

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        return {"eager": self.compute, **other_baselines(workload)}

    def inductors_cpu_baseline(self, workload: Workload) -> Call | None:
        known = self.baselines(workload)
        return known.get("packed oneDNN") or known.get("int8pack")

    def gains_from_inductor(self, workload: Workload) -> bool:
        is_fused = workload["residual"] or workload["gated"] or workload["n2"] > 0
        return is_fused or workload["activation"] != "none" or workload["norm"] != "none"

    def inductor_options(self, workload: Workload) -> Mapping[str, Any]:
        """Eager torch widens 8-bit weights, and scales int8 sums, in passes of their own. No one would run that."""
        if workload["weights"] not in ("int8", "float8") or workload["inputs"] == "float8":
            return {}
        return {"coordinate_descent_tuning": True, "max_autotune": workload["inputs"] != "int8"}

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
            x = self.make_arguments(workload, generator)
            x.a[:, ::2], x.a[0], x.b[:, ::2] = -128, -128, -128
            yield x
        if workload["norm"] != "none":  # A times the gain overflows float16, but the normalised A does not
            x = self.make_arguments(workload, generator)
            assert x.gain is not None
            x.gain[0] = 4
            yield x._replace(a=x.a.sign_().mul_(30_000))

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        m, n, k = workload["m"], workload["n"], workload["k"]
        if workload["weights"] == "int4":
            steps = [(int4.CPU_COLUMN_MULTIPLE, step) for step in (workload["group"], max(INT4_GROUPS))]
        else:
            steps = [(step, SCALE_BLOCK if workload["scaling"] == "block" else step) for step in (1, 8, 16)]
        for rows in (m + 1, m + 8, m):
            for n_step, k_step in steps:
                yield workload.replace(m=rows, n=n + n_step, k=k + k_step)


PROBLEM = Matmul()
