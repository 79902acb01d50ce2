"""The step that launches the Hopper matmul, which matmul and conv2d share."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from search_spaces.hopper import PANEL, tma_strides
from search_spaces.matmul.hopper.tiling import Tiling
from search_spaces.portable import Bands, Divisor, fields
from tuner.backends.cuda.tensor_maps import UNUSED_MAP, tiled_map
from tuner.program import Buffer, Input, Settled, Slot, Step, TensorMap


class _Sizes(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int, "m n tiles k_tiles stages buffers early_stages"),
        ("tiles_per_batch", Divisor),
        ("order", Bands),
    )


class Epilogue(NamedTuple):
    output: Buffer  # dense
    bias: Buffer | None
    residual: Buffer | None = None
    residual_strides: Sequence[int] = (0, 0)  # of a row and of a batch


def matrix_geometry(matrix: Tensor) -> tuple[list[int], list[int] | None]:
    """The sizes of a batch of row-major matrices, and their strides if TMA can take them."""
    batches, batch_stride = (matrix.shape[0], matrix.stride(0)) if matrix.ndim == 3 else (1, 0)
    sizes = [matrix.shape[-1], matrix.shape[-2], batches]
    return sizes, tma_strides(sizes, [matrix.stride(-1), matrix.stride(-2), batch_stride], matrix.itemsize)


def panel_maps(buffer: Buffer, dtype: str, sizes: Sequence[int], strides: Sequence[int], columns: int) -> list[Slot]:
    """The maps for a warp's 16 rows of `columns`: one for whole panels, and one for a narrower tail."""
    whole = tiled_map(dtype, sizes, strides, (PANEL, 16)).over(buffer) if columns >= PANEL else UNUSED_MAP
    if columns % PANEL == 0:
        return [whole, UNUSED_MAP]
    return [whole, tiled_map(dtype, sizes, strides, (columns % PANEL, 16), swizzle=False).over(buffer)]


def matmul_step(
    module: Any, kernel: str, tiling: Tiling, operands: Sequence[TensorMap], epilogue: Epilogue, *extra: Slot
) -> Step:
    """`operands` are the maps of A and of each weight, and `extra` are the kernel's last arguments."""
    shape, s = tiling.shape, tiling.s

    def maps(buffer: Buffer | None, strides: Sequence[int]) -> list[Slot]:
        if buffer is None or s.split_k > 1 or not shape.aligned_output:
            return [UNUSED_MAP, UNUSED_MAP]
        return panel_maps(buffer, shape.dtype, (shape.n, shape.m, shape.batch), strides, tiling.warp_columns)

    grid = tiling.blocks
    if s.split_k == 1:
        grid = min(grid, module.resident_blocks(kernel, tiling.threads, tiling.shared_bytes, tiling.cluster))
    order = Divisor(tiling.tile_rows * tiling.tile_columns), Bands(tiling.tile_rows, tiling.tile_columns, s.band)
    output, bias, residual, residual_strides = epilogue
    weights = [each.buffer if s.early_loads and isinstance(each.buffer, Input) else None for each in operands[1:]]
    slots = [
        *operands[:2],
        *maps(output, (shape.n, shape.m * shape.n)),
        *maps(residual, residual_strides),
        *(output, bias, residual, (ctypes.c_int64 * 2)(*residual_strides)),
        _Sizes(shape.m, shape.n, tiling.tiles, tiling.k_tiles, s.stages, tiling.buffers, tiling.early_stages, *order),
        Settled(*(weights * 3)[:3]),
        *extra,
    ]
    step: Step = module.step(
        kernel, grid, tiling.threads, slots, shared_bytes=tiling.shared_bytes, cluster=tiling.cluster, dependent=True
    )
    return step
