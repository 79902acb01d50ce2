"""The one description of a matmul that every GPU template reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.matmul import widths
from search_spaces.portable import VECTOR_BYTES
from tuner.backends.device import Device
from tuner.fields import DTYPE_BYTES
from tuner.workloads.workload import Workload


@dataclass(frozen=True)
class MatmulShape:
    """An [m, k] by [k, n] matmul as a kernel sees it. In a convolution, pixels are rows and filters are columns."""

    dtype: str
    m: int
    n: int
    k: int
    bias: bool = False
    activation: str = "none"
    batch: int = 1
    a_k_contiguous: bool = True
    b_k_contiguous: bool = True
    convolution: bool = False  # whether each row of A is gathered from a window of an image
    copy_bytes: int = VECTOR_BYTES  # the widest copy from A that stays within one pixel
    shifted: bool = False  # whether the three taps of a line are read from one copy of its pixels
    residual: bool = False
    gated: bool = False
    joins: tuple[int, ...] = ()  # the columns at which a second and a third weight begin
    inputs: str = ""  # the 8-bit type of A and B, if they have one
    scaling: str = "none"  # of such operands: tensor, row or block
    promoted: bool = False  # whether sums of float8 products must be kept in true float32

    @classmethod
    def of(cls, w: Workload) -> "MatmulShape":
        a_layout, b_layout = w["layout"]
        sizes, epilogue = (w["m"], w["n"], w["k"]), (w["bias"], w["activation"])
        layout = w["batch"], a_layout == "n", b_layout == "t"
        joins = tuple(accumulate(widths(w)[:-1]))
        shape = cls(w["dtype"], *sizes, *epilogue, *layout, residual=w["residual"], gated=w["gated"], joins=joins)
        if w["inputs"] == w["dtype"]:
            return shape
        promoted = w["inputs"] == "float8" and not w["fast_accum"]
        return replace(shape, inputs=w["inputs"], scaling=w["scaling"], promoted=promoted)

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    @property
    def input_bytes(self) -> int:
        return 1 if self.inputs else self.element_bytes

    @property
    def weight_columns(self) -> int:
        """Those of B, and of a gated matmul's B2."""
        return 2 * self.n if self.gated else self.n

    @property
    def aligned_output(self) -> bool:
        return self.n * self.element_bytes % VECTOR_BYTES == 0

    @property
    def row_lengths(self) -> tuple[int, int]:
        """The sizes of the dimensions along which A and B are contiguous."""
        return self.k if self.a_k_contiguous else self.m, self.k if self.b_k_contiguous else self.n

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.batch * ceil_div(self.m, tile_m) * ceil_div(self.n, tile_n)

    def costs(self, device: Device) -> Mapping[str, Callable[[Any], float]]:
        """A space's derived quantities, for schedules that have `tile_m`, `tile_n` and perhaps `split_k`."""

        def idle_multiprocessors(s: Any) -> float:
            blocks = self.tiles(s.tile_m, s.tile_n) * getattr(s, "split_k", 1)
            return ceil_div(blocks, device.cores) * device.cores / blocks

        elements = self.batch * self.m * self.n
        return {
            "tile waste": lambda s: self.tiles(s.tile_m, s.tile_n) * s.tile_m * s.tile_n / elements,
            "bytes for each FLOP": lambda s: 1 / s.tile_m + 1 / s.tile_n,
            "idle multiprocessors": idle_multiprocessors,
        }
