"""The input of a CPU convolution as kernels/cpu/image.h describes it, and the call."""

from collections.abc import Mapping
from typing import Any

import torch

from search_spaces.conv2d import output_size
from search_spaces.cpu_product import is_dense, product_call
from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload


def image_fields(workload: Workload, arguments: Arguments) -> dict[str, int]:
    x = arguments[0]
    output_height, output_width = output_size(workload)
    return {
        **{size: workload[size] for size in ("channels", "height", "width")},
        "batch_stride": x.stride(0),
        "row_stride": x.stride(2),
        "pixel_stride": x.stride(3),
        "output_height": output_height,
        "output_width": output_width,
        "padding_y": workload["padding"][0],
        "padding_x": workload["padding"][1],
    }


def conv2d_call(
    module: Any, plan: Mapping[str, int], scratch_floats: int, workload: Workload, arguments: Arguments
) -> Call | None:
    x, weight, bias = arguments[:3]
    channels_last = (x.stride(1) == 1 or x.shape[1] == 1) and weight.is_contiguous(memory_format=torch.channels_last)
    if not (channels_last and is_dense(bias)):
        return None
    filters, (height, width) = workload["filters"], output_size(workload)
    strides = (height * width * filters, 1, width * filters, filters)
    return product_call(module, plan, scratch_floats, (workload["batch"], filters, height, width), strides)
