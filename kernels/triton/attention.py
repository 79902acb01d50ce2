"""Flash attention, for prefill and decoding. CAUSAL is aligned top-left, as in torch.

The queries of all heads that share a key head are the rows of one matrix, so decoding reads K and V once. Tiles must be
powers of two, so a head of size 80 is a body of 64 columns and a tail of 16. Keys may be split among blocks;
`merge_splits` then combines their results in a fixed order. Strides have 64 bits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOG2_E = tl.constexpr(1.4426950408889634)
MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _weight(score, top, MASKED: tl.constexpr):
    """Scores are in units of log 2, unless they hold a mask, whose lowest values would overflow in those units."""
    difference = score - tl.where(top == MINUS_INFINITY, 0.0, top)
    return tl.exp2(difference * LOG2_E if MASKED else difference)


@triton.jit
def _load_part(rows, inside, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr):
    """Reads the body or the tail of each row. `inside` is None where all rows are known to exist."""
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    if inside is None:
        values = tl.load(rows + columns) if FIRST + WIDTH <= DIM else tl.load(rows + columns, columns < DIM, 0.0)
    else:
        values = tl.load(rows + columns, inside & (columns < DIM), 0.0)
    return values


@triton.jit
def _load_mask(addresses, inside):
    """As in torch, a boolean mask is added too, so that it does not hide a NaN."""
    if addresses.dtype.element_ty == tl.int8:
        addend = tl.where(tl.load(addresses, inside, 0) != 0, 0.0, MINUS_INFINITY)
    else:
        addend = tl.load(addresses, inside, 0.0).to(tl.float32)
    return addend


@triton.jit
def _attend_to_keys(
    state, q_body, q_tail, k, k_stride, v, v_stride, mask, query, live, first_key, end_key, keys, scale,
    TILE_KEYS: tl.constexpr, DIM: tl.constexpr, TAIL: tl.constexpr, CAUSAL: tl.constexpr, MASK: tl.constexpr,
    AT_EDGE: tl.constexpr,
):  # fmt: skip
    """The online softmax. Only tiles AT_EDGE, which cross the diagonal or the last key, test their keys."""
    BODY: tl.constexpr = q_body.shape[1]
    top, total, acc_body, acc_tail = state
    for start in range(first_key, end_key, TILE_KEYS):
        key = tl.multiple_of(start, TILE_KEYS) + tl.arange(0, TILE_KEYS)
        inside = key[:, None] < keys if AT_EDGE else None
        k_rows, v_rows = k + key[:, None] * k_stride, v + key[:, None] * v_stride
        scores = tl.dot(q_body, _load_part(k_rows, inside, 0, BODY, DIM).trans(), input_precision="ieee")
        if TAIL > 0:
            scores = tl.dot(q_tail, _load_part(k_rows, inside, BODY, TAIL, DIM).trans(), scores, input_precision="ieee")
        scores *= scale
        if MASK == "keys":
            scores += _load_mask(mask + key[None, :], key[None, :] < keys)
        elif MASK == "full":
            scores += _load_mask(mask + key[None, :], live & (key[None, :] < keys))
        if AT_EDGE:
            visible = key[None, :] < keys
            if CAUSAL:
                visible &= key[None, :] <= query
            scores = tl.where(visible, scores, MINUS_INFINITY)

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = _weight(scores, new_top[:, None], MASK != "none")
        shrink = _weight(top, new_top, MASK != "none")
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        weights = weights.to(q_body.dtype)
        values = _load_part(v_rows, inside, 0, BODY, DIM)
        acc_body = tl.dot(weights, values, acc_body * shrink[:, None], input_precision="ieee")
        if TAIL > 0:
            tail_values = _load_part(v_rows, inside, BODY, TAIL, DIM)
            acc_tail = tl.dot(weights, tail_values, acc_tail * shrink[:, None], input_precision="ieee")
    return top, total, acc_body, acc_tail


@triton.jit
def attend(
    q, k, v, mask, output, partials, queries, keys, kv_heads, group, scale,
    q_batch_stride, q_head_stride, q_stride, k_batch_stride, k_head_stride, k_stride,
    v_batch_stride, v_head_stride, v_stride, mask_batch_stride, mask_head_stride, mask_stride,
    output_batch_stride, output_head_stride, output_stride,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, DIM: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr,
    CAUSAL: tl.constexpr, MASK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows, splits of the keys).

    Splits write `partials`, [batch, heads, queries, splits, DIM + 4], where the top score and total follow each result.
    """
    if DEPENDENT:
        gdc_wait()
    row_tiles = tl.cdiv(queries * group, TILE_ROWS)
    batch, kv_head = tl.program_id(0) // row_tiles // kv_heads, tl.program_id(0) // row_tiles % kv_heads
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * TILE_ROWS  # causal rows that see most go first
    row = first_row + tl.arange(0, TILE_ROWS)[:, None]
    query, head, live = row // group, kv_head * group + row % group, row < queries * group

    q_rows = q + batch * q_batch_stride + head * q_head_stride + query * q_stride
    q_body = _load_part(q_rows, live, 0, BODY, DIM)
    q_tail = _load_part(q_rows, live, BODY, TAIL, DIM) if TAIL > 0 else q_body
    k += batch * k_batch_stride + kv_head * k_head_stride
    v += batch * v_batch_stride + kv_head * v_head_stride
    if MASK == "keys":
        mask += batch * mask_batch_stride
    elif MASK == "full":
        mask = mask + batch * mask_batch_stride + head * mask_head_stride + query * mask_stride
    else:
        scale *= LOG2_E

    seen_by_all, seen_by_any = keys, keys
    if CAUSAL:
        seen_by_all = tl.minimum(keys, first_row // group + 1)
        seen_by_any = tl.minimum(keys, (first_row + TILE_ROWS - 1) // group + 1)
    key_tiles, split, splits = tl.cdiv(seen_by_any, TILE_KEYS), tl.program_id(1), tl.num_programs(1)
    first_key, end_key = key_tiles * split // splits * TILE_KEYS, key_tiles * (split + 1) // splits * TILE_KEYS
    edge = tl.minimum(tl.maximum(seen_by_all // TILE_KEYS * TILE_KEYS, first_key), end_key)
    state = (
        tl.full((TILE_ROWS,), MINUS_INFINITY, tl.float32),
        tl.zeros((TILE_ROWS,), tl.float32),
        tl.zeros(q_body.shape, tl.float32),
        tl.zeros(q_tail.shape, tl.float32),
    )
    bounds = first_key, edge, end_key
    for at_edge in tl.static_range(2):
        state = _attend_to_keys(
            state, q_body, q_tail, k, k_stride, v, v_stride, mask, query, live, bounds[at_edge], bounds[at_edge + 1],
            keys, scale, TILE_KEYS, DIM, TAIL, CAUSAL, MASK, at_edge == 1,
        )  # fmt: skip
    top, total, acc_body, acc_tail = state
    if DEPENDENT:
        gdc_launch_dependents()

    if partials is not None:
        flat_row = (batch * kv_heads * group + head).to(tl.int64) * queries + query
        rows = partials + (flat_row * splits + split) * (DIM + 4)
        tl.store(rows + DIM, top[:, None], live)
        tl.store(rows + DIM + 1, total[:, None], live)
        factor = 1.0
    else:
        rows = output + batch * output_batch_stride + head * output_head_stride + query * output_stride
        factor = 1 / tl.where(total == 0, 1.0, total)[:, None]  # a row that sees no key gives zeros, as in torch
    tl.store(rows + tl.arange(0, BODY)[None, :], acc_body * factor, live)
    if TAIL > 0:
        columns = BODY + tl.arange(0, TAIL)[None, :]
        tl.store(rows + columns, acc_tail * factor, live & (columns < DIM))


@triton.jit
def merge_splits(
    partials, output, heads, queries, splits, output_batch_stride, output_head_stride, output_stride,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, MOST_SPLITS: tl.constexpr, MASK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A block merges one row."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    row, split, column = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, COLUMNS)
    parts = partials + (row.to(tl.int64) * splits + split) * (DIM + 4)
    tops = tl.load(parts + DIM, split < splits, MINUS_INFINITY)
    weights = _weight(tops, tl.max(tops, 0), MASK != "none")
    total = tl.sum(weights * tl.load(parts + DIM + 1, split < splits, 0.0), 0)
    results = tl.load(parts[:, None] + column[None, :], (split[:, None] < splits) & (column[None, :] < DIM), 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    batch, head, query = row // queries // heads, row // queries % heads, row % queries
    output += batch * output_batch_stride + head * output_head_stride + query * output_stride
    tl.store(output + column, merged, column < DIM)
