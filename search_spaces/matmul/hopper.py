"""Matmul on hopper_matmul.cu."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.hopper import ALIGNED_ELEMENTS, PANEL, not_hopper, tma_strides
from search_spaces.matmul.hopper_launch import make_plan, product_launcher, product_source, takes_bias
from search_spaces.matmul.hopper_space import Product, product_space
from tuner.backends.cuda.tensor_maps import TensorMap, tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL = "hopper_matmul"


def _product(w: Workload) -> Product:
    a_layout, b_layout = w["layout"]
    sizes = w["m"], w["n"], ceil_div(w["k"], PANEL)
    return Product(w["dtype"], *sizes, w["bias"], w["activation"], w["batch"], a_layout == "n", b_layout == "t")


def _operand_map(dtype: str, matrix: Tensor, layout: str, box_rows: int) -> TensorMap | None:
    axes = (-1, -2) if layout == "n" else (-2, -1)
    batches, batch_stride = (matrix.shape[0], matrix.stride(0)) if matrix.ndim == 3 else (1, 0)
    sizes = [*(matrix.shape[axis] for axis in axes), batches]
    strides = tma_strides(sizes, [*map(matrix.stride, axes), batch_stride])
    return tiled_map(dtype, sizes, strides, (PANEL, box_rows)) if strides else None


def declines(workload: Workload, device: Device) -> str | None:
    product = _product(workload)
    row_lengths = workload["k" if product.a_along_k else "m"], workload["k" if product.b_along_k else "n"]
    if any(length % ALIGNED_ELEMENTS for length in row_lengths):
        return not_hopper(device) or "the operands' rows must be multiples of 16 bytes"
    return not_hopper(device) or ("the matrices are too large" if product.too_large else None)


def space(workload: Workload, device: Device) -> Space:
    return product_space(_product(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [product_source("cuda/hopper_matmul.cu", make_plan(_product(workload), schedule, device))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    a, b, bias, _ = arguments
    product = _product(workload)
    plan = make_plan(product, schedule, device)
    a_rows = (schedule["tile_m"] if product.a_along_k else PANEL) // plan.a_sharers
    b_rows = (schedule["tile_n"] if product.b_along_k else PANEL) // plan.b_sharers
    a_map = _operand_map(product.dtype, a, workload["layout"][0], a_rows)
    b_map = _operand_map(product.dtype, b, workload["layout"][1], b_rows)
    if not (a_map and b_map and takes_bias(bias)):
        return None
    launch = product_launcher(modules[0], _KERNEL, plan, (a_map, b_map))
    output_shape = (*a.shape[:-1], product.n)

    def call(a: Tensor, b: Tensor, bias: Tensor | None, activation: str) -> Sequence[Tensor]:
        output = a.new_empty(output_shape)
        launch(a, b, bias, output)
        return [output]

    return call
