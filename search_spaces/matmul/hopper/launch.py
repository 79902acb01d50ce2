"""Compiles and launches the Hopper matmul, which matmul and conv2d share."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from search_spaces.common import ACTIVATIONS
from search_spaces.hopper import PANEL, hopper_source
from search_spaces.matmul.gpu_shape import MatmulShape
from search_spaces.matmul.hopper.space import Plan
from search_spaces.portable import Bands, Divisor, fields
from tuner.backends.cuda.tensor_maps import UNUSED_MAP, TensorMap, tiled_map
from tuner.backends.device import Device
from tuner.program import Input, Output, Program, Slot
from tuner.source import Source
from tuner.space import Schedule


class _Sizes(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int, "m n tiles k_tiles stages buffers"),
        ("tiles_per_batch", Divisor),
        ("order", Bands),
    )


def make_plan(shape: MatmulShape, schedule: Schedule, device: Device) -> Plan:
    return Plan(shape, SimpleNamespace(**schedule), device)


def matmul_source(file: str, plan: Plan) -> Source:
    """The stages and the order of tiles are run-time arguments, so schedules that differ in them share a binary."""
    shape, s = plan.shape, plan.s
    defines = {
        "TILE_M": s.tile_m,
        "TILE_N": s.tile_n,
        "TILE_K": s.tile_k,
        "CONSUMERS": plan.warpgroups,
        "PING_PONG": s.consumers == "ping_pong",
        "THREADS": plan.threads,
        "MULTICAST_A": s.multicast == "a",
        "MULTICAST_B": s.multicast == "b",
        "SPLIT_K": s.split_k,
        "A_K_CONTIGUOUS": shape.a_k_contiguous,
        "B_K_CONTIGUOUS": shape.b_k_contiguous,
        "BIAS": shape.bias,
        "ACTIVATION": ACTIVATIONS.index(shape.activation),
        "ALIGNED_OUTPUT": shape.aligned_output,
    }
    return hopper_source(file, shape.dtype, defines, [(s.tile_n, False)])


def takes_bias(bias: Tensor | None) -> bool:
    return bias is None or bias.shape[0] == 1 or bias.stride(0) == 1


def _output_map(plan: Plan, output: Output) -> Slot:
    shape = plan.shape
    if plan.s.split_k > 1 or not shape.aligned_output:
        return UNUSED_MAP
    box_columns = next(columns for columns in (PANEL, 32, 16) if plan.s.tile_n % columns == 0)
    sizes = shape.n, shape.m, shape.batch
    return tiled_map(shape.dtype, sizes, (shape.n, shape.m * shape.n), (box_columns, 16)).over(output)


def matmul_program(
    module: Any, kernel: str, plan: Plan, operands: Sequence[TensorMap], bias: Input | None, output: Output, *extra: Any
) -> Program:
    """`operands` are the maps over A and B, and the output is dense. `extra` are the kernel's last parameters."""
    shape, s = plan.shape, plan.s
    grid = plan.blocks
    if s.split_k == 1:
        grid = min(grid, module.resident_blocks(kernel, plan.threads, plan.shared_bytes, plan.cluster))
    order = Divisor(plan.tile_rows * plan.tile_columns), Bands(plan.tile_rows, plan.tile_columns, s.band)
    sizes = _Sizes(shape.m, shape.n, plan.tiles, plan.k_tiles, s.stages, plan.buffers, *order)
    slots = [*operands, _output_map(plan, output), output, bias, sizes, *extra]
    step = module.step(
        kernel, grid, plan.threads, slots, shared_bytes=plan.shared_bytes, cluster=plan.cluster, dependent=True
    )
    return Program([step], [output])
