"""Torch's other ways to a convolution with its epilogue. Each refuses the tensors of the other kind of device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.conv2d.operands import WEIGHT, Operands
from search_spaces.epilogue import ACTIVATE, ONEDNN_ACTIVATIONS, PreparingCall
from tuner.definitions import Call, Preparation
from tuner.workloads.workload import Workload


def _packed_for_onednn(*arguments: Any) -> Tensor:
    c, reorder = Operands(*arguments), torch.ops.mkldnn._reorder_convolution_weight
    return reorder(c.weight, c.padding, c.stride, c.dilation, c.groups, c.padded_x.shape)


def _onednn(*arguments: Any) -> Sequence[Tensor]:
    """What Inductor calls on a CPU when weights are frozen."""
    c, convolve = Operands(*arguments), torch.ops.mkldnn._convolution_pointwise
    x, rest = c.padded_x, (c.weight, c.bias, c.padding, c.stride, c.dilation, c.groups)
    if c.residual is None:
        return [convolve.default(x, *rest, *ONEDNN_ACTIVATIONS[c.activation])]
    fused, after = ("relu", "none") if c.activation == "relu" else (None, c.activation)
    return [ACTIVATE[after](convolve.binary(x, c.residual, *rest, "add", 1.0, fused, [], None))]


def _cudnn(*arguments: Any) -> Sequence[Tensor]:
    """One kernel for the convolution, the sums and the ReLU."""
    c = Operands(*arguments)
    geometry = c.stride, c.padding, c.dilation, c.groups
    if c.residual is None:
        return [torch.cudnn_convolution_relu(c.padded_x, c.weight, c.bias, *geometry)]
    return [torch.cudnn_convolution_add_relu(c.padded_x, c.weight, c.residual, 1, c.bias, *geometry)]


def other_baselines(workload: Workload) -> Mapping[str, Call]:
    baselines: dict[str, Call] = {}
    if workload["frozen"] and torch.backends.mkldnn.is_available():
        baselines["packed oneDNN"] = PreparingCall(_onednn, [Preparation(WEIGHT, "oneDNN", _packed_for_onednn)])
    if workload["activation"] == "relu" and torch.backends.cudnn.is_available():
        baselines["fused cuDNN"] = _cudnn
    return baselines
