"""Tensor maps: how the copy engine (TMA) of sm_90 and newer sees a tensor. Sizes and strides are innermost first."""

import ctypes
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from cuda.bindings import driver

from tuner.backends.cuda.context import checked
from tuner.fields import DTYPE_BYTES

MAP_BYTES = 128
MAP_ALIGNMENT = 128  # CUDA 12 asks for 64 bytes, and CUDA 13 for 128
_CACHED_ADDRESSES = 512  # layers of one shape share a map, each with its own weights
_API_VERSION = 12000
_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int
# Both encoders begin with the map, type, rank, address, sizes and strides, and end with the steps and four options.
_FIRST, _LAST = (_ADDRESS, _INT, _INT, _ADDRESS, _ADDRESS, _ADDRESS), (_ADDRESS, _INT, _INT, _INT, _INT)
ENCODERS = {
    "cuTensorMapEncodeTiled": ctypes.CFUNCTYPE(_INT, *_FIRST, _ADDRESS, *_LAST),
    "cuTensorMapEncodeIm2col": ctypes.CFUNCTYPE(_INT, *_FIRST, _ADDRESS, _ADDRESS, _INT, _INT, *_LAST),
}


def aligned_buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    memory = ctypes.create_string_buffer(size + MAP_ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % MAP_ALIGNMENT)


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


class TensorMap:
    """All of a map but its address. Reads outside the tensor give zeros, and writes there are dropped."""

    def __init__(
        self,
        encoder_name: str,
        dtype: str,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[Any],
        row_elements: int,
    ) -> None:
        element_bytes = DTYPE_BYTES[dtype]
        data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}")
        options = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_elements * element_bytes}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._encoder_name, self._type_and_rank = encoder_name, (int(data_type), len(sizes))
        self._description = (
            _array(ctypes.c_uint64, sizes),
            _array(ctypes.c_uint64, [stride * element_bytes for stride in strides]),
            *box,
            *map(int, options),
        )
        self.encode = lru_cache(_CACHED_ADDRESSES)(self._encode)

    @cached_property
    def _encoder(self) -> Any:
        """The driver's own function. cuda-python's wrapper would have it write to an object that is not aligned."""
        name = self._encoder_name
        return ENCODERS[name](int(checked(driver.cuGetProcAddress(name.encode(), _API_VERSION, 0), f"find {name}")))

    def _encode(self, address: int) -> bytes:
        encoded = aligned_buffer(MAP_BYTES)
        status = self._encoder(encoded, *self._type_and_rank, address, *self._description)
        checked((driver.CUresult(status),), "encode a tensor map")
        return encoded.raw


def tiled_map(dtype: str, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> TensorMap:
    """`strides` are in elements, and leave out the innermost, which is 1.

    A row of the box has 32, 64 or 128 bytes, and is swizzled over that span. Sizes that `box` leaves out are 1.
    """
    whole_box, steps = [*box, *[1] * (len(sizes) - len(box))], [1] * len(sizes)
    shape = _array(_INT, whole_box), _array(_INT, steps)
    return TensorMap("cuTensorMapEncodeTiled", dtype, sizes, strides, shape, box[0])


def im2col_map(
    dtype: str,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: tuple[int, int],
    corners: tuple[Sequence[int], Sequence[int]],
    steps: Sequence[int],
) -> TensorMap:
    """`sizes` are channels, width, height and images; `box` is channels and pixels.

    A copy walks by `steps` (x, y) over a rectangle whose first and last pixels lie at `corners` from the image's own.
    """
    shape = *(_array(_INT, corner) for corner in corners), *box, _array(_INT, [1, *steps, 1])
    return TensorMap("cuTensorMapEncodeIm2col", dtype, sizes, strides, shape, box[0])
