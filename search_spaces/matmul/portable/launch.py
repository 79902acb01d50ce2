"""Launches portable_gemm.cu: after repack.cu where an operand needs it, and before the sum of any splits."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.portable.space import Tiling
from search_spaces.portable import LARGEST_SIZE, Bands, Divisor, fields
from tuner.backends.device import Device
from tuner.program import Buffer, Input, Output, Program, Scratch, Step
from tuner.source import Source
from tuner.space import Schedule

_HELPER_THREADS = 128  # of the kernels before and after the matmul
_CHUNKS_PER_THREAD, _CHUNK_BYTES = 4, 8
_PARTIAL_BYTES = 4


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_int64, "a_batch_stride b_batch_stride residual_batch_stride")
        + fields(Bands, "bands")
        + fields(Divisor, "tiles batches split_k")
        + fields(ctypes.c_int, "a_stride b_stride residual_stride m n k")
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
            KERNELS / "cuda/portable_gemm.cu", device.target, Tiling(shape, SimpleNamespace(**schedule)).defines
        ),
        Source.from_file(KERNELS / "cuda/repack.cu", device.target, repacking),
    ]


def _matmul_steps(
    module: Any,
    shape: MatmulShape,
    schedule: Schedule,
    strides: Sequence[Sequence[int]],
    window: Window,
    inputs: Sequence[Buffer | None],
    output: Output,
) -> list[Step]:
    s = SimpleNamespace(**schedule)
    batch_strides, row_strides = zip(*strides, strict=True)
    down, across = ceil_div(shape.m, s.tile_m), ceil_div(shape.n, s.tile_n)
    counts = map(Divisor, (down * across, shape.batch, s.split_k))
    sizes = _Sizes(*batch_strides, Bands(down, across, s.band), *counts, *row_strides, shape.m, shape.n, shape.k)
    quads = shape.batch * shape.m * ceil_div(shape.n, 4)
    product = output if s.split_k == 1 else Scratch(s.split_k * quads * 4 * _PARTIAL_BYTES)
    blocks, shared_bytes = down * across * shape.batch * s.split_k, Tiling(shape, s).shared_bytes
    slots = [*inputs, product, sizes, window]
    steps = [module.step("gemm", blocks, 32 * s.warps, slots, shared_bytes=shared_bytes, dependent=True)]
    if s.split_k > 1:
        blocks = ceil_div(quads, _HELPER_THREADS)
        steps.append(module.step("add_splits", blocks, _HELPER_THREADS, [product, output, sizes], dependent=True))
    return steps


def matmul_program(
    modules: Sequence[Any],
    shape: MatmulShape,
    schedule: Schedule,
    operands: Sequence[Operand],
    inputs: Sequence[Any],
    output: Output,
    residual_strides: Sequence[int],
    window: Window | None = None,
) -> Program | None:
    """`inputs` are A, B, the bias and the residual, which has a batch and a row stride. The output is dense."""
    if residual_strides[1] > LARGEST_SIZE:
        return None
    given: Sequence[Input] = inputs[:2]

    def program(choices: Sequence[Sequence[int]]) -> Program:
        """Each choice lists the operands that it reads in place. It takes the calls in which those are aligned."""
        in_place, *others = choices
        matrices: list[Buffer] = [*given]
        strides, jobs, steps = [each.in_place or each.repacked for each in operands], [_Job(), _Job()], []
        for index, operand in enumerate(operands):
            if index not in in_place:
                matrices[index] = Scratch(operand.repacked_elements * shape.element_bytes)
                strides[index], jobs[index] = operand.repacked, operand.job(shape.element_bytes)
        if blocks := sum(job.blocks for job in jobs):
            steps.append(modules[1].step("repack", blocks, _HELPER_THREADS, [*given, *matrices, *jobs], dependent=True))
        steps += _matmul_steps(
            modules[0],
            shape,
            schedule,
            [*strides, residual_strides],
            window or Window(),
            [*matrices, *inputs[2:]],
            output,
        )
        alignments = {given[index].position: shape.copy_bytes for index in in_place}
        return Program(steps, [output], alignments=alignments, otherwise=partial(program, others))

    return program([choice for choice in ((0, 1), (0,), (1,), ()) if all(operands[at].in_place for at in choice)])
