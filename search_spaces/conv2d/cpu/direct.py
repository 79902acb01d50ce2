"""Any ungrouped convolution, as an implicit matmul of windows and packed weights."""

import math
from collections.abc import Sequence
from typing import Any

from search_spaces.common import KERNELS, ceil_div
from search_spaces.conv2d import output_size
from search_spaces.conv2d.cpu.image import Image, conv2d_call, epilogue_of, image_of
from search_spaces.conv2d.operands import WEIGHT
from search_spaces.cpu import blocking as cpu_blocking
from search_spaces.cpu import tiles as cpu_tiles
from search_spaces.cpu.arithmetic import EpiloguePlan, instructions, type_defines
from search_spaces.cpu.blocking import Blocking, MatrixStrides
from search_spaces.cpu.common import LINE_FLOATS, lanes
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call, Preparation
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_LEAST_RUN_VALUES = 384


class DirectPlan(Plan):
    _fields_ = (
        ("blocking", Blocking),
        ("epilogue", EpiloguePlan),
        ("image", Image),
        *longs("window_height window_width stride_y stride_x dilation_y dilation_x run_taps is_matrix"),
        *longs("spare_pixels"),
    )


def _k(workload: Workload) -> int:
    return workload["channels"] * math.prod(workload["window"])


def _pixels(workload: Workload) -> int:
    return workload["batch"] * math.prod(output_size(workload))


def declines(workload: Workload, device: Device) -> str | None:
    return "cpu_direct takes no groups" if workload["groups"] > 1 else None


def space(workload: Workload, device: Device) -> Space:
    filters = workload["filters"]
    return Space(
        {
            "instruction": instructions(workload, device, whole_words=workload["channels"] % 2 == 0),
            **cpu_tiles.tile_parameters(device, filters if cpu_tiles.is_prepacked(workload) else None),
            **cpu_blocking.block_parameters(workload, device, splits_rows=_pixels(workload) > filters),
        },
        {
            **cpu_tiles.tile_constraints(device, lambda s: filters),
            **cpu_blocking.block_constraints(workload, device, _k(workload)),
        },
        derived=cpu_tiles.tile_costs(device, lambda s: (_pixels(workload), filters)),
    )


def defines(workload: Workload, schedule: Schedule) -> dict[str, object]:
    tile, types = cpu_tiles.tile_defines(workload, schedule), type_defines(workload, schedule["instruction"])
    return {**tile, **types, "PACK_A": False}


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/conv2d_direct.c", device.target, defines(workload, schedule))]


def _is_matrix(workload: Workload, image: Image) -> bool:
    unpadded = workload["padding"] == workload["end_padding"] == (0, 0)
    even_rows = image.height == 1 or image.row_stride == image.width * image.pixel_stride
    even_images = workload["batch"] == 1 or image.batch_stride == image.height * image.width * image.pixel_stride
    return workload["window"] == workload["stride"] == (1, 1) and unpadded and even_rows and even_images


def _runs(workload: Workload) -> int:
    """With a block for each row of the window, float32 inputs are read in place. Short rows are quicker to gather."""
    height, width = workload["window"]
    row = width * workload["channels"]
    in_place = workload["dtype"] == "float32" and workload["dilation"][1] == 1 and row % LINE_FLOATS == 0
    return height if in_place and row >= _LEAST_RUN_VALUES else 1


def as_matmul(workload: Workload) -> cpu_blocking.Matmul:
    strides = MatrixStrides(batch=0, k=1, line=_k(workload))
    sizes = _pixels(workload), workload["filters"], _k(workload)
    return cpu_blocking.Matmul(1, *sizes, strides, depth_runs=_runs(workload))


def make_plan(workload: Workload, device: Device, image: Image, blocking: Blocking) -> DirectPlan:
    side_by_side = workload["dilation"][1] == 1 and image.pixel_stride == workload["channels"]
    gathers_whole_rows = side_by_side and workload["window"] != (1, 1) and blocking.depth_blocks == 1
    return DirectPlan(
        blocking=blocking,
        epilogue=epilogue_of(workload),
        image=image,
        window_height=workload["window"][0],
        window_width=workload["window"][1],
        **{f"{name}_{axis}": workload[name][i] for name in ("stride", "dilation") for i, axis in enumerate("yx")},
        run_taps=workload["window"][1] if side_by_side else 1,
        spare_pixels=ceil_div(2 * lanes(device), image.channels) if gathers_whole_rows else 0,
        is_matrix=_is_matrix(workload, image),
    )


def packings(workload: Workload, schedule: Schedule, device: Device, blocking: Blocking) -> list[Preparation]:
    width = schedule["tile_vectors"] * lanes(device)
    packing = cpu_blocking.prepacking(WEIGHT, lambda weight: weight.permute(2, 3, 1, 0).flatten(0, 2), blocking, width)
    return [packing] if cpu_tiles.is_prepacked(workload) else []


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    blocking = cpu_blocking.blocking(as_matmul(workload), workload, schedule, device)
    plan = make_plan(workload, device, image_of(workload, arguments[0].stride()), blocking)
    preparations = packings(workload, schedule, device, blocking)
    return conv2d_call(modules[0], plan, blocking.scratch_bytes, workload, arguments, preparations)
