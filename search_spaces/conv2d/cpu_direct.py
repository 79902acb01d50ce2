"""Any ungrouped convolution, as an implicit product of windows and packed weights."""

import math
from collections.abc import Sequence
from typing import Any

from search_spaces import cpu_blocking
from search_spaces.common import KERNELS
from search_spaces.conv2d import output_size
from search_spaces.conv2d.cpu_image import conv2d_call, image_fields
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload


def _depth(workload: Workload) -> int:
    return workload["channels"] * math.prod(workload["window"])


def declines(workload: Workload, device: Device) -> str | None:
    return "grouped convolution is left to torch" if workload["groups"] > 1 else None


def space(workload: Workload, device: Device) -> Space:
    return Space(
        {**cpu_blocking.tile_parameters(device), **cpu_blocking.block_parameters(device)},
        {
            **cpu_blocking.tile_constraints(device, lambda s: workload["filters"]),
            **cpu_blocking.block_constraints(workload, device, _depth(workload)),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    return [Source.from_file(KERNELS / "cpu/conv2d_direct.c", device.target, cpu_blocking.tile_defines(schedule))]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    pixels, depth = workload["batch"] * math.prod(output_size(workload)), _depth(workload)
    product = cpu_blocking.Product(1, pixels, workload["filters"], depth, packed_strides=(0, 1, depth))
    image = image_fields(workload, arguments)
    side_by_side = workload["dilation"][1] == 1 and image["pixel_stride"] == workload["channels"]
    plan = {
        **cpu_blocking.blocking(product, workload, schedule, device),
        **image,
        **{
            f"{name}_{axis}": workload[name][i]
            for name in ("window", "stride", "dilation")
            for i, axis in enumerate("yx")
        },
        "run_taps": workload["window"][1] if side_by_side else 1,
    }
    return conv2d_call(modules[0], plan, plan["threads"] * plan["thread_floats"], workload, arguments)
