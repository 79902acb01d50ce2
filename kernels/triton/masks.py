"""Makes a boolean mask additive, as torch does, so that one binary of attention serves both kinds."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def make_additive(
    boolean, additive, boolean_batch_stride, boolean_head_stride, boolean_stride, heads, rows, columns,
    COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A block converts COLUMNS columns of one row. The result is dense."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    parts = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // parts).to(tl.int64)
    column = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    boolean += row // rows // heads * boolean_batch_stride + row // rows % heads * boolean_head_stride
    visible = tl.load(boolean + row % rows * boolean_stride + column, column < columns, 0) != 0
    tl.store(additive + row * columns + column, tl.where(visible, 0.0, float("-inf")), column < columns)
