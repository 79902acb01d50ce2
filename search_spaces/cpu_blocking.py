"""The register tiles of kernels/cpu/tile.h, and the cache blocks of kernels/cpu/blocked.h."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.cpu_product import (
    FLOAT_BYTES,
    LINE_FLOATS,
    activation_number,
    divisors,
    even_cuts,
    lanes,
    odd_lines,
    round_up,
    useful_threads,
)
from tuner.backends.device import Device
from tuner.space import Schedule, Value
from tuner.workloads.workload import Workload

Constraints = Mapping[str, Callable[[Any], object]]
_BLOCK_STEPS = (1024, 512, 256, 2048, 4096)
_ROWS_OVER_KEPT_PANELS = 144  # where the panels outlast a block, short blocks keep the sums in cache at no cost
_LEAST_ROWS_A_PACKING = 256


@dataclass(frozen=True)
class Product:
    """Sizes as blocked.h sees them, and the packed operand's strides."""

    batch: int
    rows: int
    columns: int
    depth: int
    packed_strides: tuple[int, int, int]  # batch, step, column
    transposed: bool = False


def tile_parameters(device: Device) -> dict[str, Sequence[Value]]:
    return {
        "tile_rows": (6, 4, 8, 12),
        "tile_vectors": (4, 3, 2, 1) if device.vector_registers > 16 else (2, 3, 1),
        "prefetch_steps": (0, 16),
    }


def tile_constraints(device: Device, columns: Callable[[Any], int]) -> Constraints:
    registers = device.vector_registers

    def vectors(schedule: Any) -> int:
        return ceil_div(columns(schedule), lanes(device))

    return {
        "the tile, a step of the panel and a broadcast fit in registers": lambda s: (
            (s.tile_rows + 1) * s.tile_vectors + 1 <= registers
        ),
        "the tile is no wider than the packed operand": lambda s: s.tile_vectors <= vectors(s),
        "a broadcast feeds several vectors": lambda s: s.tile_vectors >= min(2, vectors(s)),
        "the tile fills most registers, unless it spans the packed operand": lambda s: (
            s.tile_rows * s.tile_vectors >= (8 if s.tile_vectors == vectors(s) else 0.7 * registers)
        ),
    }


def tile_defines(schedule: Schedule) -> dict[str, int]:
    return {name.upper(): schedule[name] for name in ("tile_rows", "tile_vectors", "prefetch_steps")}


def block_parameters(device: Device) -> dict[str, Sequence[Value]]:
    l2_kib = device.l2_bytes >> 10
    return {
        "block_steps": _BLOCK_STEPS,
        "panels_kib": (l2_kib // 2, l2_kib * 3 // 8, l2_kib // 4, l2_kib // 8),
        "strip_prefetch_every": (64, 0, 16),
        "row_parts": divisors(device.cores),
    }


def block_constraints(workload: Workload, device: Device, depth: int) -> Constraints:
    return {
        "no shorter block holds the whole depth": lambda s: s.block_steps < 2 * max(depth, min(_BLOCK_STEPS)),
        "a panel fits in the panels' share of L2, or is the shortest possible": lambda s: (
            min(s.block_steps, depth) * s.tile_vectors * device.vector_bytes <= s.panels_kib << 10
            or s.block_steps == min(_BLOCK_STEPS)
        ),
        "there is work for a thread in each part": lambda s: s.row_parts <= useful_threads(workload, device),
    }


def _at_least(blocks: int, parts: int, units: int) -> int:
    """A count of blocks that `parts` threads share equally, if there are units enough."""
    return min(round_up(blocks, parts), units)


def blocking(product: Product, workload: Workload, schedule: Schedule, device: Device) -> dict[str, int]:
    """The fields of Blocking. Blocks are equal, so each may be smaller than the schedule allows."""
    threads = useful_threads(workload, device)
    panel = schedule["tile_vectors"] * lanes(device)
    depth_blocks = ceil_div(product.depth, schedule["block_steps"])
    block_steps = round_up(ceil_div(product.depth, depth_blocks), LINE_FLOATS)

    # Batches are shared out first, then parts of the rows, and then the columns.
    sharing = even_cuts(threads, product.batch)
    row_unit = LINE_FLOATS if product.transposed else 1
    row_units, panels = ceil_div(product.rows, row_unit), ceil_div(product.columns, panel)
    row_parts = min(schedule["row_parts"], sharing, row_units)
    panels_floats = (schedule["panels_kib"] << 10) // FLOAT_BYTES
    most_panels = max(1, panels_floats // (block_steps * panel))
    column_blocks = _at_least(ceil_div(panels, most_panels), ceil_div(sharing, row_parts), panels)
    block_columns = ceil_div(panels, column_blocks) * panel

    most_rows = max(_LEAST_ROWS_A_PACKING, 2 * panels_floats // block_columns)  # the sums take twice the panels' room
    row_blocks = _at_least(
        ceil_div(product.rows, row_parts * (_ROWS_OVER_KEPT_PANELS if depth_blocks == 1 else most_rows)),
        even_cuts(sharing, row_parts * column_blocks),
        row_units // row_parts,
    )
    block_rows = ceil_div(row_units, row_parts * row_blocks) * row_unit

    panel_floats = odd_lines(block_steps * panel)
    sums_offset = block_columns // panel * panel_floats
    strip_offset = round_up(sums_offset + block_rows * block_columns, LINE_FLOATS)
    return {
        "batch": product.batch,
        "rows": product.rows,
        "columns": product.columns,
        "depth": product.depth,
        **dict(zip(("packed_batch", "packed_step", "packed_column"), product.packed_strides, strict=True)),
        "transposed": product.transposed,
        "activation": activation_number(workload),
        "strip_prefetch_every": schedule["strip_prefetch_every"],
        "threads": threads,
        "row_parts": row_parts,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "depth_blocks": depth_blocks,
        "block_columns": block_columns,
        "block_steps": block_steps,
        "panel_floats": panel_floats,
        "sums_offset": sums_offset,
        "strip_offset": strip_offset,
        "thread_floats": strip_offset + LINE_FLOATS * (block_steps + LINE_FLOATS),
    }
