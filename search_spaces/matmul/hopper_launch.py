"""Compiles and launches the Hopper matrix product, which matmul and conv2d share."""

import ctypes
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from search_spaces.common import ACTIVATIONS
from search_spaces.hopper import PANEL, hopper_source
from search_spaces.matmul.hopper_space import Plan, Product
from search_spaces.portable import Bands, Divisor, fields
from tuner.backends.cuda.launch import POINTER
from tuner.backends.cuda.tensor_maps import MAP_BYTES, TensorMap, tiled_map
from tuner.backends.device import Device
from tuner.source import Source
from tuner.space import Schedule


class _Product(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_int, "m n tiles steps stages buffers"), ("tiles_a_batch", Divisor), ("order", Bands))


def make_plan(product: Product, schedule: Schedule, device: Device) -> Plan:
    return Plan(product, SimpleNamespace(**schedule), device)


def product_source(file: str, plan: Plan) -> Source:
    """The stages and the order of tiles are run-time arguments, so schedules that differ in them share a binary."""
    product, s = plan.product, plan.s
    defines = {
        "TILE_M": s.tile_m,
        "TILE_N": s.tile_n,
        "TILE_K": s.tile_k,
        "CONSUMERS": plan.warpgroups,
        "PING_PONG": s.consumers == "ping_pong",
        "THREADS": plan.threads,
        "SHARE_A": s.multicast == "a",
        "SHARE_B": s.multicast == "b",
        "SPLIT": s.split_k,
        "A_ALONG_K": product.a_along_k,
        "B_ALONG_K": product.b_along_k,
        "BIAS": product.bias,
        "ACTIVATION": ACTIVATIONS.index(product.activation),
        "ALIGNED_OUTPUT": product.aligned_output,
    }
    return hopper_source(file, product.dtype, defines, [(s.tile_n, False)])


def takes_bias(bias: Tensor | None) -> bool:
    return bias is None or bias.shape[0] == 1 or bias.stride(0) == 1


def _output_map(plan: Plan) -> TensorMap | None:
    product = plan.product
    if plan.s.split_k > 1 or not product.aligned_output:
        return None
    box_columns = next(columns for columns in (PANEL, 32, 16) if plan.s.tile_n % columns == 0)
    sizes = product.n, product.m, product.batches
    return tiled_map(product.dtype, sizes, (product.n, product.m * product.n), (box_columns, 16))


def product_launcher(
    module: Any, kernel: str, plan: Plan, operands: Sequence[TensorMap], *extra: Any
) -> Callable[[Tensor, Tensor, Tensor | None, Tensor], None]:
    """The launcher takes A, B, the bias and a dense output. `extra` are the kernel's last arguments."""
    product, s = plan.product, plan.s
    grid = plan.blocks
    if s.split_k == 1:
        grid = min(grid, module.resident_blocks(kernel, plan.threads, plan.shared_bytes, plan.cluster))
    order = Divisor(plan.tile_rows * plan.tile_columns), Bands(plan.tile_rows, plan.tile_columns, s.band)
    sizes = _Product(product.m, product.n, plan.tiles, plan.steps, s.stages, plan.buffers, *order)
    output_map = _output_map(plan)
    arguments = [*operands, output_map or (ctypes.c_char * MAP_BYTES)(), POINTER, POINTER, sizes, *extra]
    launch = module.launcher(
        kernel, grid, plan.threads, arguments, shared_bytes=plan.shared_bytes, cluster=plan.cluster, dependent=True
    )
    if output_map:
        return lambda a, b, bias, output: launch(a, b, output, output, bias)
    return lambda a, b, bias, output: launch(a, b, output, bias)
