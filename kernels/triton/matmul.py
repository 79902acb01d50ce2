"""activation(a_scale * (A @ B) * b_scale + bias + residual), or, gated, activation(A @ B) * (A @ B2).

Three kernels share one main loop or one epilogue: `matmul` (with `add_splits`), `persistent_matmul` and
`grouped_matmul`. An operand that a workload lacks is None, and the stride of a contiguous dimension is the constant 1,
so the compiler removes what a variant does not need. Strides have 64 bits, and so do all offsets made from them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _locate(tile, tiles_m, tiles_n, band):
    """Tiles go column by column within a band of rows, so that blocks which run together share operands in L2."""
    first_row = tile // (band * tiles_n) * band
    height = tl.minimum(tiles_m - first_row, band)
    within = tile % (band * tiles_n)
    return first_row + within % height, within // height


@triton.jit
def _zeros(input_type: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    return tl.zeros((TILE_M, TILE_N), tl.int32 if input_type.is_int() else tl.float32)


@triton.jit
def _multiply(a, b, acc, PRECISION: tl.constexpr):
    """Weights that are narrower than the inputs are widened in registers."""
    if a.dtype.is_fp8():
        # Hopper adds float8 products with about 14 bits, so each k tile's result is moved to true float32.
        acc = tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1])
    else:
        acc = tl.dot(a, b.to(a.dtype), acc, input_precision=PRECISION, out_dtype=acc.dtype)
    return acc


@triton.jit
def _load_int4(packed, scales, columns, first_k, n, k, TILE_K: tl.constexpr, GROUP: tl.constexpr, RUNS: tl.constexpr):
    """A [TILE_K, TILE_N] tile of torch's tiled packing, whose shape is [n / 8, k / (32 RUNS), 8 columns * 4, RUNS].

    A run of 32 values along k lies in four words. Value 8 i + 2 word + odd of the run is at bit 4 i + 16 odd.
    """
    TILE_N: tl.constexpr = columns.shape[0]
    SPAN: tl.constexpr = min(GROUP, TILE_K)
    inside = columns[:, None] < n
    word = first_k // 8 + tl.arange(0, TILE_K // 8)[None, :]
    starts = (columns // 8).to(tl.int64) * k + columns % 8 * (4 * RUNS)
    offsets = starts[:, None] + word // (4 * RUNS) * (32 * RUNS) + word % (4 * RUNS)
    words = tl.load(packed + offsets, inside & (word < k // 8), 0)
    words = words.reshape(TILE_N, TILE_K // (32 * RUNS), 4, RUNS).permute(0, 1, 3, 2)
    bits = 4 * tl.arange(0, 4)[None, None, :, None, None] + 16 * tl.arange(0, 2)[None, None, None, None, :]
    codes = (words.reshape(TILE_N, TILE_K // 32, 1, 4, 1) >> bits) & 15

    at_k = first_k + SPAN * tl.arange(0, TILE_K // SPAN)[None, :]
    pairs = scales + ((at_k // GROUP).to(tl.int64) * n + columns[:, None]) * 2
    scale = tl.load(pairs, inside & (at_k < k), 0.0).to(tl.float32)
    zero = tl.load(pairs + 1, inside & (at_k < k), 0.0).to(tl.float32)
    values = (codes - 8).to(tl.float32).reshape(TILE_N, TILE_K // SPAN, SPAN) * scale[:, :, None] + zero[:, :, None]
    return values.to(scales.dtype.element_ty).reshape(TILE_N, TILE_K).trans()


@triton.jit
def _main_loop(
    a, a_stride_m, a_stride_k, b, b2, b_stride_k, b_stride_n, int4_scales, int4_scales2,
    rows, columns, end_row, n, k, first_k, end_k,
    TILE_K: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr, GROUP: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Accumulates A @ B, and A @ B2 if there is one, over a range of k. B2 has the strides of B."""
    acc = _zeros(a.dtype.element_ty, rows.shape[0], columns.shape[0])
    acc2 = acc
    depths = tl.arange(0, TILE_K)
    a_tile = a + rows[:, None] * a_stride_m + (first_k + depths)[None, :] * a_stride_k
    b_offsets = (first_k + depths)[:, None].to(tl.int64) * b_stride_k + columns[None, :] * b_stride_n
    b_tile = b + b_offsets
    b2_tile = (b if b2 is None else b2) + b_offsets
    for at_k in range(first_k, end_k, TILE_K):
        a_inside, b_inside = rows[:, None] < end_row, columns[None, :] < n
        if not EVEN_K:
            a_inside &= depths[None, :] < k - at_k
            b_inside &= depths[:, None] < k - at_k
        inputs = tl.load(a_tile, a_inside, 0.0)
        if int4_scales is not None:
            weights = _load_int4(b, int4_scales, columns, at_k, n, k, TILE_K, GROUP, RUNS)
        else:
            weights = tl.load(b_tile, b_inside, 0.0)
        acc = _multiply(inputs, weights, acc, PRECISION)
        if b2 is not None:
            if int4_scales is not None:
                weights = _load_int4(b2, int4_scales2, columns, at_k, n, k, TILE_K, GROUP, RUNS)
            else:
                weights = tl.load(b2_tile, b_inside, 0.0)
            acc2 = _multiply(inputs, weights, acc2, PRECISION)
        a_tile += TILE_K * a_stride_k
        b_tile += TILE_K * b_stride_k
        b2_tile += TILE_K * b_stride_k
    return acc, acc2


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """NaN passes through, as in torch."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(y)) / 2 = sigmoid(2 y)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def _scaled(x, scale, stride, indices, size):
    """`indices` is a row or a column. The stride is 0 where the whole tensor has one scale."""
    if scale is not None:
        x *= tl.load(scale + indices * stride, indices < size, 0.0).to(tl.float32)
    return x


@triton.jit
def _epilogue(
    acc, acc2, rows, columns, m, n, bias, residual, residual_stride,
    a_scale, a_scale_stride, b_scale, b2_scale, b_scale_stride, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    row, column = rows[:, None], columns[None, :]
    x = _scaled(_scaled(acc.to(tl.float32), a_scale, a_scale_stride, row, m), b_scale, b_scale_stride, column, n)
    if bias is not None:
        x += tl.load(bias + column, column < n, 0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + row * residual_stride + column, (row < m) & (column < n), 0.0).to(tl.float32)
    x = _activate(x, ACTIVATION)
    if GATED:
        x *= _scaled(_scaled(acc2.to(tl.float32), a_scale, a_scale_stride, row, m), b2_scale, b_scale_stride, column, n)
    return x


@triton.jit
def matmul(
    a, b, b2, output, partials, bias, residual, a_scale, b_scale, b2_scale, int4_scales, int4_scales2,
    m, n, k, band, a_batch_stride, a_stride_m, a_stride_k, b_batch_stride, b_stride_k, b_stride_n,
    residual_batch_stride, residual_stride, a_scale_stride, b_scale_stride,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    GROUP: tl.constexpr, RUNS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of all batches, splits of k). Splits write `partials`, [splits, batch, 1 + GATED, m, n]."""
    if DEPENDENT:
        gdc_wait()
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    batch = (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64)
    tile_row, tile_column = _locate(tl.program_id(0) % (tiles_m * tiles_n), tiles_m, tiles_n, band)
    rows, columns = tile_row * TILE_M + tl.arange(0, TILE_M), tile_column * TILE_N + tl.arange(0, TILE_N)
    first_k, end_k = 0, k
    if partials is not None:
        k_tiles, split, splits = tl.cdiv(k, TILE_K), tl.program_id(1), tl.num_programs(1)
        first_k, end_k = k_tiles * split // splits * TILE_K, k_tiles * (split + 1) // splits * TILE_K
    if b2 is not None:
        b2 += batch * b_batch_stride
    acc, acc2 = _main_loop(
        a + batch * a_batch_stride, a_stride_m, a_stride_k, b + batch * b_batch_stride, b2, b_stride_k, b_stride_n,
        int4_scales, int4_scales2, rows, columns, m, n, k, first_k, end_k, TILE_K, EVEN_K, PRECISION, GROUP, RUNS,
    )  # fmt: skip
    if DEPENDENT:
        gdc_launch_dependents()

    inside = (rows[:, None] < m) & (columns[None, :] < n)
    if partials is not None:
        layer = (split * (tl.num_programs(0) // (tiles_m * tiles_n)) + batch) * (2 if GATED else 1)
        tl.store(partials + (layer * m + rows[:, None]) * n + columns[None, :], acc, inside)
        if GATED:
            tl.store(partials + ((layer + 1) * m + rows[:, None]) * n + columns[None, :], acc2, inside)
    else:
        if residual is not None:
            residual += batch * residual_batch_stride
        values = _epilogue(
            acc, acc2, rows, columns, m, n, bias, residual, residual_stride,
            a_scale, a_scale_stride, b_scale, b2_scale, b_scale_stride, ACTIVATION, GATED,
        )  # fmt: skip
        tl.store(output + (batch * m + rows[:, None]) * n + columns[None, :], values, inside)


@triton.jit
def add_splits(
    partials, output, bias, residual, a_scale, b_scale, b2_scale,
    m, n, batches, split_k, residual_batch_stride, residual_stride, a_scale_stride, b_scale_stride,
    TILE_N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A block finishes part of one row. It adds the splits in a fixed order, so results repeat exactly."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    tiles_n = tl.cdiv(n, TILE_N)
    batch = (tl.program_id(0) // tiles_n // m).to(tl.int64)
    rows = tl.program_id(0) // tiles_n % m + tl.arange(0, 1)
    columns = tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)
    inside = columns[None, :] < n
    acc = _zeros(partials.dtype.element_ty, 1, TILE_N)
    acc2 = acc
    for split in tl.range(split_k, loop_unroll_factor=4):
        layer = (batch + split * batches) * (2 if GATED else 1)
        acc += tl.load(partials + (layer * m + rows[:, None]) * n + columns[None, :], inside, 0)
        if GATED:
            acc2 += tl.load(partials + ((layer + 1) * m + rows[:, None]) * n + columns[None, :], inside, 0)
    if residual is not None:
        residual += batch * residual_batch_stride
    values = _epilogue(
        acc, acc2, rows, columns, m, n, bias, residual, residual_stride,
        a_scale, a_scale_stride, b_scale, b2_scale, b_scale_stride, ACTIVATION, GATED,
    )  # fmt: skip
    tl.store(output + (batch * m + rows[:, None]) * n + columns[None, :], values, inside)


@triton.jit
def _load_box(matrix, first_row, first_column, ROW_MAJOR: tl.constexpr):
    """A descriptor sees a matrix as it lies in memory, so a column-major one is read transposed."""
    return matrix.load([first_row, first_column]) if ROW_MAJOR else matrix.load([first_column, first_row]).trans()


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def persistent_matmul(
    a, b, b2, output, bias, residual, a_scale, b_scale, b2_scale,
    m, n, k, band, residual_stride, a_scale_stride, b_scale_stride,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, A_ROW_MAJOR: tl.constexpr,
    B_ROW_MAJOR: tl.constexpr, STORE_PARTS: tl.constexpr, WARP_SPECIALIZE: tl.constexpr, PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The matrices are TMA descriptors, which read zeros and drop writes beyond the edges.

    Each block takes many tiles. The two loops are flattened into one, so the next tile loads during the epilogue.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    first_tile, blocks = tl.program_id(0), tl.num_programs(0)
    stored_tile = first_tile - blocks  # a counter of its own, since the pipeliner runs the loads' counter ahead
    for tile in tl.range(first_tile, tiles_m * tiles_n, blocks, flatten=True, warp_specialize=WARP_SPECIALIZE):
        tile_row, tile_column = _locate(tile, tiles_m, tiles_n, band)
        acc = _zeros(a.dtype, TILE_M, TILE_N)
        acc2 = acc
        for k_tile in range(tl.cdiv(k, TILE_K)):
            inputs = _load_box(a, tile_row * TILE_M, k_tile * TILE_K, A_ROW_MAJOR)
            acc = _multiply(inputs, _load_box(b, k_tile * TILE_K, tile_column * TILE_N, B_ROW_MAJOR), acc, PRECISION)
            if GATED:
                weights = _load_box(b2, k_tile * TILE_K, tile_column * TILE_N, B_ROW_MAJOR)
                acc2 = _multiply(inputs, weights, acc2, PRECISION)

        stored_tile += blocks
        tile_row, tile_column = _locate(stored_tile, tiles_m, tiles_n, band)
        # Storing in two parts halves the staging buffer, which can leave room for another stage.
        if STORE_PARTS == 2:
            parts, parts2 = _halves(acc), _halves(acc2)
        else:
            parts, parts2 = (acc,), (acc2,)
        for part in tl.static_range(STORE_PARTS):
            first_row, first_column = tile_row * TILE_M, tile_column * TILE_N + part * (TILE_N // STORE_PARTS)
            values = _epilogue(
                parts[part], parts2[part], first_row + tl.arange(0, TILE_M),
                first_column + tl.arange(0, TILE_N // STORE_PARTS), m, n, bias, residual, residual_stride,
                a_scale, a_scale_stride, b_scale, b2_scale, b_scale_stride, ACTIVATION, GATED,
            )  # fmt: skip
            output.store([first_row, first_column], values.to(output.dtype))


@triton.jit
def grouped_matmul(
    a, b, offsets, output, m, n, k, groups, band, a_stride_m, b_batch_stride, b_stride_k, b_stride_n,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, EVEN_K: tl.constexpr, PRECISION: tl.constexpr,
    MOST_GROUPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Only the device knows the groups' sizes. So the grid has enough rows of tiles for any, and spare blocks leave.

    The rows after the last offset form one more group, whose range of k is empty, so that it writes zeros.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    tiles_n = tl.cdiv(n, TILE_N)
    tile_row, tile_column = _locate(tl.program_id(0), tl.num_programs(0) // tiles_n, tiles_n, band)
    each = tl.arange(0, MOST_GROUPS)
    # Clamping keeps offsets that are out of order, or out of range, from reaching outside the tensors.
    starts = tl.load(offsets + each - 1, (each > 0) & (each <= groups), 0)
    starts = tl.where(each <= groups, tl.minimum(tl.maximum(starts, 0), m), m)
    ends = tl.minimum(tl.maximum(tl.load(offsets + each, each < groups, m), starts), m)
    tile_counts = tl.cdiv(ends - starts, TILE_M)
    tiles_so_far = tl.cumsum(tile_counts, 0)
    group = tl.sum((tiles_so_far <= tile_row).to(tl.int32), 0)
    if group <= groups:
        first_row = tl.sum(tl.where(each == group, starts + (tile_row - tiles_so_far + tile_counts) * TILE_M, 0), 0)
        end_row = tl.sum(tl.where(each == group, ends, 0), 0)
        rows, columns = first_row + tl.arange(0, TILE_M), tile_column * TILE_N + tl.arange(0, TILE_N)
        acc, _ = _main_loop(
            a, a_stride_m, 1, b + group * b_batch_stride, None, b_stride_k, b_stride_n, None, None,
            rows, columns, end_row, n, k, 0, tl.where(group < groups, k, 0), TILE_K, EVEN_K, PRECISION, 0, 0,
        )  # fmt: skip
        inside = (rows[:, None] < end_row) & (columns[None, :] < n)
        tl.store(output + rows[:, None].to(tl.int64) * n + columns[None, :], acc, inside)
