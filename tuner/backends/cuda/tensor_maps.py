"""Tensor maps: how the copy engine (TMA) of sm_90 and newer sees a tensor. Sizes and strides are innermost first.

Reads outside the tensor give zeros, and writes there are dropped. The executor encodes a map for each address.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from tuner.program import TensorMap
from tuner.program.image import MAP_BYTES, Recipe

__all__ = ["UNUSED_MAP", "TensorMap", "im2col_map", "tiled_map"]

UNUSED_MAP = (ctypes.c_char * MAP_BYTES)()  # fills a parameter that this build of a kernel never reads
# The numbers are those of cuda.h. A copy converts nothing, so one type serves all elements of one byte.
_TYPES_AND_BYTES = {
    "int8": (0, 1),
    "float8": (0, 1),
    "int32": (3, 4),
    "float16": (6, 2),
    "float32": (7, 4),
    "float64": (8, 8),
    "bfloat16": (9, 2),
}
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes of a row of the box
_L2_256_BYTES = 3


def _map(
    dtype: str, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: bool, **members: Any
) -> TensorMap:
    data_type, element_bytes = _TYPES_AND_BYTES[dtype]
    recipe = Recipe(
        tuple(sizes),
        tuple(stride * element_bytes for stride in strides),
        tuple(box),
        type=data_type,
        rank=len(sizes),
        swizzle=_SWIZZLES[box[0] * element_bytes] if swizzle else 0,
        promotion=_L2_256_BYTES,
        **members,
    )
    return TensorMap(bytes(recipe))


def tiled_map(
    dtype: str, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: bool = True
) -> TensorMap:
    """`strides` are in elements, and leave out the innermost, which is 1. Sizes that `box` leaves out are 1.

    A swizzled row of the box has 32, 64 or 128 bytes, and is swizzled over that span. Any other has a multiple of 16.
    """
    return _map(dtype, sizes, strides, [*box, *[1] * (len(sizes) - len(box))], swizzle, steps=(1,) * len(sizes))


def im2col_map(
    dtype: str,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: tuple[int, int],
    corners: tuple[Sequence[int], Sequence[int]],
    steps: Sequence[int],
    swizzle: bool = True,
) -> TensorMap:
    """`sizes` are channels, width, height and images; `box` is channels and pixels.

    A copy walks by `steps` (x, y) over a rectangle whose first and last pixels lie at `corners` from the image's own.
    """
    lower, upper = map(tuple, corners)
    return _map(dtype, sizes, strides, box, swizzle, im2col=True, lower=lower, upper=upper, steps=(1, *steps, 1))
