"""The arguments of the two convolutions. They lie end to end, without the second's input and with no residuals."""

from typing import Any

from search_spaces.conv2d.operands import Operands
from tuner.definitions import Arguments

_OWN = [name for name in Operands._fields if name not in ("x", "residual")]
DEPTHWISE_WEIGHT = 1 + len(_OWN)
TENSORS = 0, 1, 2, DEPTHWISE_WEIGHT, DEPTHWISE_WEIGHT + 1  # x, and each weight with its bias


def joined(first: Operands, second: Operands) -> Arguments:
    return first.x, *(getattr(layer, name) for layer in (first, second) for name in _OWN)


def expansion(arguments: Arguments) -> Operands:
    return Operands(arguments[0], **dict(zip(_OWN, arguments[1:DEPTHWISE_WEIGHT], strict=True)))


def depthwise(arguments: Arguments, x: Any) -> Operands:
    return Operands(x, **dict(zip(_OWN, arguments[DEPTHWISE_WEIGHT:], strict=True)))
