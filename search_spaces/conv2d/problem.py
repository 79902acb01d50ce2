"""Convolution in torch's terms. Shapes are NCHW; templates take channels-last strides, and give them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.conv2d import is_depthwise, output_size
from search_spaces.conv2d.baselines import other_baselines
from search_spaces.conv2d.operands import WEIGHT, Operands
from search_spaces.epilogue import finished, small_integers
from tuner.definitions import Arguments, Call
from tuner.problem import Problem, alike, dtype_name, random_tensor
from tuner.workloads.workload import Workload


class Conv2d(Problem):
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups,"
        " str activation, Tensor? residual=None, int[]? end_padding=None) -> Tensor[]"
    )
    row_axis = 1  # along the width, a filter whose bias is negative leaves almost nothing after a ReLU

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x, weight, bias, stride, padding, dilation, groups, activation, residual, end_padding = c = Operands(*arguments)
        if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] * groups or not alike(x, weight, bias):
            return None
        if residual is not None and not (alike(x, residual) and residual.shape == c.output_shape):
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        return {
            **dict(zip(("batch", "channels", "height", "width"), x.shape, strict=True)),
            "filters": weight.shape[0],
            "window": tuple(weight.shape[2:]),
            "stride": tuple(stride),
            "padding": tuple(padding),
            "end_padding": tuple(end_padding or (0, 0)),
            "dilation": tuple(dilation),
            "groups": groups,
            "bias": bias is not None,
            "activation": activation,
            "residual": residual is not None,
            "dtype": dtype_name(x.dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        w = workload
        x = random_tensor(w, generator, w["batch"], w["height"], w["width"], w["channels"])
        weight = random_tensor(w, generator, w["filters"], *w["window"], w["channels"] // w["groups"])
        weight.mul_(math.prod(weight.shape[1:]) ** -0.5)
        bias = random_tensor(w, generator, w["filters"]) if w["bias"] else None
        geometry = w["stride"], w["padding"], w["dilation"], w["groups"]
        residual = random_tensor(w, generator, w["batch"], *output_size(w), w["filters"]) if w["residual"] else None
        return Operands(
            x.permute(0, 3, 1, 2),
            weight.permute(0, 3, 1, 2),
            bias,
            *geometry,
            w["activation"],
            None if residual is None else residual.permute(0, 3, 1, 2),
            w["end_padding"] if any(w["end_padding"]) else None,
        )

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        batch, filters, height, width = Operands(*arguments).output_shape
        return [arguments[0].new_empty((batch, height, width, filters)).permute(0, 3, 1, 2)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        c = Operands(*arguments)
        sums = functional.conv2d(c.padded_x, c.weight, c.bias, c.stride, c.padding, c.dilation, c.groups)
        return [finished(sums, None, c.residual, c.activation)]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """cuDNN may choose a transform that spreads a NaN beyond its windows, and takes seconds to choose."""
        with torch.backends.cudnn.flags(enabled=False):
            return super().reference(*arguments)

    def constants(self) -> Sequence[int]:
        return [WEIGHT]

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        return {"eager": self.compute, **other_baselines(workload)}

    def inductors_cpu_baseline(self, workload: Workload) -> Call | None:
        return self.baselines(workload).get("packed oneDNN")

    def gains_from_inductor(self, workload: Workload) -> bool:
        return workload["activation"] != "none" or workload["residual"]

    def torch_settings(self, workload: Workload) -> AbstractContextManager[Any]:
        return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        x, *others = small_integers(self.make_arguments(workload, generator), generator)
        # The tolerance is scaled from torch's error, which on whole numbers is nil, and Winograd's F(4×4) does round.
        rounds = workload["frozen"] and workload["dtype"] == "float32"
        yield (x.mul_(0.3) if rounds else x), *others

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        larger = workload.replace(height=workload["height"] + 1, width=workload["width"] + 3)
        for step in (1, 8, 0):
            if is_depthwise(workload):
                yield larger.replace(**dict.fromkeys(("channels", "filters", "groups"), workload["groups"] + step))
            else:
                yield larger.replace(filters=workload["filters"] + step * workload["groups"])


PROBLEM = Conv2d()
