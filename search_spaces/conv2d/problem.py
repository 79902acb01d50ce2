"""Convolution in torch's terms. Shapes are NCHW; templates take channels-last strides, and give them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.epilogue import ACTIVATE, small_integers
from tuner.definitions import Arguments
from tuner.problem import Problem, alike, dtype_name, random_tensor
from tuner.workloads.workload import Workload


class Conv2d(Problem):
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups,"
        " str activation) -> Tensor[]"
    )
    row_axis = 1  # along the width, a filter whose bias is negative leaves almost nothing after a ReLU

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x, weight, bias, stride, padding, dilation, groups, activation = arguments
        if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or not alike(x, weight, bias):
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        return {
            **dict(zip(("batch", "channels", "height", "width"), x.shape, strict=True)),
            "filters": weight.shape[0],
            "window": tuple(weight.shape[2:]),
            "stride": tuple(stride),
            "padding": tuple(padding),
            "dilation": tuple(dilation),
            "groups": groups,
            "bias": bias is not None,
            "activation": activation,
            "dtype": dtype_name(x.dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        w = workload
        x = random_tensor(w, generator, w["batch"], w["height"], w["width"], w["channels"])
        weight = random_tensor(w, generator, w["filters"], *w["window"], w["channels"] // w["groups"])
        weight.mul_(math.prod(weight.shape[1:]) ** -0.5)
        bias = random_tensor(w, generator, w["filters"]) if w["bias"] else None
        geometry = w["stride"], w["padding"], w["dilation"], w["groups"]
        return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, *geometry, w["activation"]

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        x, weight, _, stride, padding, dilation = arguments[:6]
        height, width = (
            (x.shape[2 + axis] + 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1) - 1) // stride[axis]
            + 1
            for axis in range(2)
        )
        return [x.new_empty((x.shape[0], height, width, weight.shape[0])).permute(0, 3, 1, 2)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        *convolution, activation = arguments
        return [ACTIVATE[activation](functional.conv2d(*convolution))]

    def gains_from_inductor(self, workload: Workload) -> bool:
        return workload["activation"] != "none"

    def torch_settings(self, workload: Workload) -> AbstractContextManager[Any]:
        return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        yield small_integers(self.make_arguments(workload, generator), generator)

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        for step in (1, 8, 0):
            yield workload.replace(
                height=workload["height"] + 1,
                width=workload["width"] + 3,
                filters=workload["filters"] + step * workload["groups"],
            )


PROBLEM = Conv2d()
