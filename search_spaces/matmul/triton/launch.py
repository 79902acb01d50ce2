"""The parameters that the kernels of triton/matmul.py have in common."""

from collections.abc import Mapping
from typing import Any

from search_spaces.common import KERNELS
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.triton.space import TritonMatmul
from search_spaces.portable import LARGEST_SIZE
from search_spaces.strides import has_dense_rows, strides_of
from search_spaces.triton_kernels import INT32, no_triton, size_like, stride_like
from tuner.backends.cuda.triton_source import pointer, triton_source
from tuner.backends.device import Device
from tuner.source import Source
from tuner.space import Schedule
from tuner.workloads.workload import Workload

KERNEL_FILE = KERNELS / "triton/matmul.py"
Parameters = Mapping[str, Any]


def matmul_of(w: Workload) -> TritonMatmul:
    return TritonMatmul(MatmulShape.of(w), w["inputs"], w["weights"], w["gated"], w["tf32"])


def refusal(matmul: TritonMatmul, device: Device) -> str | None:
    shape = matmul.shape
    if matmul.weights == "float8" and device.capability < 89:
        return "float8 needs sm_89 or newer"
    if shape.scaling == "block":
        return "it takes no scales by blocks"
    if matmul.inputs == "int8" and shape.k >= 2**17:
        return "so many int8 products could overflow their 32-bit accumulator"
    # The band's height times the columns of tiles has 32 bits too.
    too_large = max(shape.m, 2 * shape.n, shape.k, shape.tiles(16, 16)) > LARGEST_SIZE
    return "the matrices are too large" if too_large else no_triton(device)


def main_loop_source(
    kernel: str, matmul: TritonMatmul, schedule: Schedule, device: Device, parameters: Parameters
) -> Source:
    """Only a dimension that is contiguous says what it is a multiple of, so most values of m share a binary."""
    shape = matmul.shape
    common = {
        "m": INT32 if shape.a_k_contiguous else size_like(shape.m),
        "n": size_like(shape.n),
        "k": size_like(shape.k),
        "band": INT32,
        **{name.upper(): schedule[name] for name in ("tile_m", "tile_n", "tile_k")},
        "EVEN_K": shape.k % schedule["tile_k"] == 0,
        "PRECISION": "tf32" if matmul.uses_tensor_cores else "ieee",
    }
    return triton_source(
        KERNEL_FILE, kernel, device, {**common, **parameters}, schedule["warps"], schedule["stages"], dependent=True
    )


def operand_parameters(matmul: TritonMatmul) -> Parameters:
    """A and B as pointers with strides."""
    shape, int4 = matmul.shape, matmul.weights == "int4"
    a_length, b_length = shape.row_lengths
    a_stride = stride_like(a_length, matmul.input_bytes)
    b_stride = 0 if int4 else stride_like(b_length, matmul.input_bytes if matmul.weights == matmul.inputs else 1)
    b = pointer("int32" if int4 else matmul.weights)
    return {
        "a": pointer(matmul.inputs),
        "b": b,
        "b2": b if matmul.gated else None,
        "a_batch_stride": a_stride,
        "a_stride_m": a_stride if shape.a_k_contiguous else 1,
        "a_stride_k": 1 if shape.a_k_contiguous else a_stride,
        "b_batch_stride": b_stride,
        "b_stride_n": b_stride if shape.b_k_contiguous else 1,
        "b_stride_k": 1 if shape.b_k_contiguous else b_stride,
    }


def epilogue_parameters(w: Workload) -> Parameters:
    element, quantised_inputs = pointer(w["dtype"]), w["inputs"] != w["dtype"]
    scale = None if w["weights"] in (w["dtype"], "int4") else pointer("float32") if quantised_inputs else element
    residual_stride = stride_like(w["n"], MatmulShape.of(w).element_bytes)
    return {
        "output": element,
        "bias": element if w["bias"] else None,
        "residual": element if w["residual"] else None,
        "residual_batch_stride": residual_stride,
        "residual_stride": residual_stride,
        "a_scale": scale if quantised_inputs else None,
        "b_scale": scale,
        "b2_scale": scale if w["gated"] else None,
        "a_scale_stride": INT32,
        "b_scale_stride": INT32,
        "ACTIVATION": w["activation"],
        "GATED": w["gated"],
    }


def scalars_of(shape: MatmulShape, schedule: Schedule, x: Operands) -> dict[str, int] | None:
    """The sizes and strides of a call. None if the kernels cannot take the strides."""
    pairs = ((x.b, x.b2), (x.b_scale, x.b2_scale)) if x.b2 is not None else ()
    if any(strides_of(first, 4) != strides_of(second, 4) for first, second in pairs):
        return None
    if not (has_dense_rows(x.bias) and has_dense_rows(x.residual)):
        return None
    names = {
        ("a_batch_stride", "a_stride_m", "a_stride_k"): x.a,
        ("b_batch_stride", "b_stride_k", "b_stride_n"): x.b,
        ("residual_batch_stride", "residual_stride", "residual_stride_n"): x.residual,
        ("a_scale_stride",): x.a_scale,
        ("b_scale_stride",): x.b_scale,
    }
    scalars = {"m": shape.m, "n": shape.n, "k": shape.k, "band": schedule["band"]}
    for group, tensor in names.items():
        scalars.update(zip(group, strides_of(tensor, len(group)), strict=True))
    return scalars
