"""Launches portable_gemm.cu: after repack.cu where an operand needs it, and before the sum of any splits."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from search_spaces.common import KERNELS, ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.portable.space import Plan
from search_spaces.portable import Bands, Divisor, fields
from tuner.backends.cuda.launch import POINTER, Launch
from tuner.backends.device import Device
from tuner.source import Source
from tuner.space import Schedule

_HELPER_THREADS = 128  # of the kernels before and after the matmul
_CHUNKS_PER_THREAD, _CHUNK_BYTES = 4, 8
Matmul = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]  # takes A, B, the bias and a dense output


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_int64, "a_batch_stride b_batch_stride")
        + fields(Bands, "bands")
        + fields(Divisor, "tiles batches split_k")
        + fields(ctypes.c_int, "a_stride b_stride m n k")
    )


class Window(ctypes.Structure):
    _fields_ = fields(Divisor, "channels taps_across output_width output_height") + fields(
        ctypes.c_int, "height width stride_y stride_x padding_y padding_x dilation_y dilation_x"
    )


class _Job(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_int64, "layer_stride row_stride column_stride")
        + fields(Divisor, "rows row_chunks")
        + fields(ctypes.c_int, "columns chunks blocks")
    )


@dataclass(frozen=True)
class Operand:
    """A tensor as [layers, rows, columns], and the batch and row strides that the kernel gets for it."""

    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    pitch: int  # of a row once it is repacked
    in_place: tuple[int, int] | None  # None if the kernel cannot read it where it is
    repacked: tuple[int, int]

    @property
    def repacked_elements(self) -> int:
        return math.prod(self.shape[:2]) * self.pitch

    def job(self, element_bytes: int) -> _Job:
        row_chunks = self.pitch * element_bytes // _CHUNK_BYTES
        chunks = math.prod(self.shape[:2]) * row_chunks
        blocks = ceil_div(chunks, _HELPER_THREADS * _CHUNKS_PER_THREAD)
        return _Job(*self.strides, Divisor(self.shape[1]), Divisor(row_chunks), self.shape[2], chunks, blocks)


def matmul_sources(shape: MatmulShape, schedule: Schedule, device: Device) -> list[Source]:
    repacking = {"ELEMENT": shape.dtype, "BLOCK_THREADS": _HELPER_THREADS, "CHUNKS_PER_THREAD": _CHUNKS_PER_THREAD}
    return [
        Source.from_file(
            KERNELS / "cuda/portable_gemm.cu", device.target, Plan(shape, SimpleNamespace(**schedule)).defines
        ),
        Source.from_file(KERNELS / "cuda/repack.cu", device.target, repacking),
    ]


def _matmul(
    module: Any, shape: MatmulShape, schedule: Schedule, strides: Sequence[tuple[int, int]], window: Window
) -> Matmul:
    s = SimpleNamespace(**schedule)
    batch_strides, row_strides = zip(*strides, strict=True)
    down, across = ceil_div(shape.m, s.tile_m), ceil_div(shape.n, s.tile_n)
    counts = map(Divisor, (down * across, shape.batch, s.split_k))
    sizes = _Sizes(*batch_strides, Bands(down, across, s.band), *counts, *row_strides, shape.m, shape.n, shape.k)
    multiply: Launch = module.launcher(
        "gemm",
        down * across * shape.batch * s.split_k,
        32 * s.warps,
        [*[POINTER] * 4, sizes, window],
        shared_bytes=Plan(shape, s).shared_bytes,
        dependent=True,
    )
    if s.split_k == 1:
        return multiply
    quads = shape.batch * shape.m * ceil_div(shape.n, 4)
    add_splits = module.launcher(
        "add_splits", ceil_div(quads, _HELPER_THREADS), _HELPER_THREADS, [POINTER, POINTER, sizes], dependent=True
    )

    def split_call(a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> None:
        partials = a.new_empty(s.split_k * quads * 4, dtype=torch.float32)
        multiply(a, b, bias, partials)
        add_splits(partials, output)

    return split_call


def _after_repacking(module: Any, shape: MatmulShape, chosen: Sequence[Operand | None], matmul: Matmul) -> Matmul:
    jobs = [operand.job(shape.element_bytes) if operand else _Job() for operand in chosen]
    blocks = sum(job.blocks for job in jobs)
    repack = module.launcher("repack", blocks, _HELPER_THREADS, [*[POINTER] * 4, *jobs], dependent=True)
    a_elements, b_elements = (operand.repacked_elements if operand else 0 for operand in chosen)

    def repacked(a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> None:
        a_copy = a.new_empty(a_elements) if a_elements else a
        b_copy = b.new_empty(b_elements) if b_elements else b
        repack(a, b, a_copy, b_copy)
        matmul(a_copy, b_copy, bias, output)

    return repacked


def bind_matmul(
    modules: Sequence[Any],
    shape: MatmulShape,
    schedule: Schedule,
    operands: Sequence[Operand],
    window: Window | None = None,
) -> Matmul:
    """Addresses are known only in each call, so there is a plan for each choice of misaligned operands."""

    def plan(misaligned: Sequence[bool]) -> Matmul:
        kept = [None if bad else operand.in_place for operand, bad in zip(operands, misaligned, strict=True)]
        strides = [given or operand.repacked for operand, given in zip(operands, kept, strict=True)]
        chosen = [None if given else operand for operand, given in zip(operands, kept, strict=True)]
        matmul = _matmul(modules[0], shape, schedule, strides, window or Window())
        return _after_repacking(modules[1], shape, chosen, matmul) if any(chosen) else matmul

    plans = {misaligned: plan(misaligned) for misaligned in itertools.product((False, True), repeat=2)}
    alignment = shape.copy_bytes

    def matmul(a: Tensor, b: Tensor, bias: Tensor | None, output: Tensor) -> None:
        plans[a.data_ptr() % alignment > 0, b.data_ptr() % alignment > 0](a, b, bias, output)

    return matmul
