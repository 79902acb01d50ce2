"""Matmul on hopper_matmul.cu."""

import ctypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.hopper import ALIGNMENT_BYTES, PANEL, PANEL_BYTES, not_hopper
from search_spaces.matmul import SCALE_BLOCK
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.launch import Epilogue, matmul_step, matrix_geometry
from search_spaces.matmul.hopper.space import hopper_space, too_large
from search_spaces.matmul.hopper.tiling import Tiling, make_plan
from search_spaces.matmul.operands import Operands
from search_spaces.portable import LARGEST_SIZE, fields
from search_spaces.strides import has_dense_rows
from tuner.backends.cuda.tensor_maps import UNUSED_MAP, tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.problem import torch_dtype
from tuner.program import Output, Program, Step, TensorMap, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

FILE, _KERNEL = "cuda/hopper_matmul.cu", "hopper_matmul"
_NO_JOIN = 2**31 - 1  # no column is this far


class _ScaleLayout(ctypes.Structure):
    _fields_ = fields(ctypes.c_int, "a_row_stride a_block_stride b_column_stride b_block_stride last_block")


def _operand_map(shape: MatmulShape, matrix: Tensor, k_contiguous: bool, rows: int, sharers: int) -> TensorMap | None:
    """`matrix` has k last. Each of the `sharers` copies its part of a tile's `rows`."""
    sizes, strides = matrix_geometry(matrix if k_contiguous else matrix.mT)
    box = PANEL_BYTES // shape.input_bytes, (rows if k_contiguous else PANEL) // sharers
    return tiled_map(shape.inputs or shape.dtype, sizes, strides, box) if strides else None


def operand_maps(tiling: Tiling, a: Tensor, *weights: Tensor) -> list[TensorMap | None]:
    shape = tiling.shape
    return [
        _operand_map(shape, a, shape.a_k_contiguous, tiling.s.tile_m, tiling.a_multicast_blocks),
        *(_operand_map(shape, b.mT, shape.b_k_contiguous, tiling.piece_n, tiling.b_multicast_blocks) for b in weights),
    ]


def _scale_layout(x: Operands, k: int) -> _ScaleLayout | None:
    if x.a_scale is None or x.b_scale is None:
        return _ScaleLayout()
    strides = *(*x.a_scale.stride(), 0)[:2], *(0, *x.b_scale.stride())[:-3:-1]
    spans = (
        size * stride
        for scale in (x.a_scale, x.b_scale)
        for size, stride in zip(scale.shape, scale.stride(), strict=True)
    )
    if max(spans) > LARGEST_SIZE or (x.b2_scale is not None and x.b2_scale.stride() != x.b_scale.stride()):
        return None
    return _ScaleLayout(*strides, ceil_div(k, SCALE_BLOCK) - 1)


def step_of(
    module: Any,
    tiling: Tiling,
    maps: Sequence[TensorMap],
    epilogue: Epilogue,
    given: Operands | None = None,
    layout: _ScaleLayout | None = None,
) -> Step:
    """`maps` are those of A and of each weight. Where there are scales or joined biases, they are in `given`."""
    b2, b3, *_ = *maps[2:], UNUSED_MAP, UNUSED_MAP
    biases = (given.bias2, given.bias3) if given else (None, None)
    scales = (given.a_scale, given.b_scale, given.b2_scale) if given else (None, None, None)
    joins = (ctypes.c_int * 2)(*(*tiling.shape.joins, _NO_JOIN, 0)[:2])
    return matmul_step(
        module, _KERNEL, tiling, maps, epilogue, b2, b3, *biases, joins, *scales, layout or _ScaleLayout()
    )


def declines(workload: Workload, device: Device) -> str | None:
    w, shape = workload, MatmulShape.of(workload)
    reasons = {
        "the operands must have one type": w["weights"] != w["inputs"],
        "8-bit operands need layout=nt": shape.inputs and w["layout"] != "nt",
        "the operands' rows must be multiples of 16 bytes": any(
            length * shape.input_bytes % ALIGNMENT_BYTES for length in shape.row_lengths
        ),
        "a residual's rows must be multiples of 16 bytes": shape.residual and not shape.aligned_output,
        "joined weights must be whole runs of 8 columns, or of 64 in layout nn": any(
            join % (8 if shape.b_k_contiguous else PANEL) for join in shape.joins
        ),
        "so many int8 products could overflow their 32-bit accumulator": shape.inputs == "int8" and shape.k >= 2**17,
        "the matrices are too large": too_large(shape),
    }
    return not_hopper(device) or next((reason for reason, applies in reasons.items() if applies), None)


def space(workload: Workload, device: Device) -> Space:
    return hopper_space(MatmulShape.of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [make_plan(MatmulShape.of(workload), schedule, device).source(FILE)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, given = Operands(*arguments), inputs_of(Operands(*arguments))
    tiling = make_plan(MatmulShape.of(workload), schedule, device)
    maps = operand_maps(tiling, x.a, x.b, *(b for b in (x.b2, x.b3) if b is not None))
    residual_strides = [0, 0] if x.residual is None else matrix_geometry(x.residual)[1]
    layout = _scale_layout(x, workload["k"])
    if not (all(maps) and residual_strides and layout and all(map(has_dense_rows, (x.bias, x.bias2, x.bias3)))):
        return None
    output = Output.dense(x.output_shape, torch_dtype(workload["dtype"]))
    slots = [
        each.over(buffer) for each, buffer in zip(maps, (given.a, given.b, given.b2, given.b3), strict=False) if each
    ]
    epilogue = Epilogue(output, given.bias, given.residual, residual_strides)
    return Program([step_of(modules[0], tiling, slots, epilogue, given, layout)], [output])
