"""`cpu_direct`'s blocks and `cpu_depthwise`'s tiles, with a ring of rows between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from search_spaces.common import KERNELS, ceil_div, element_bytes
from search_spaces.conv2d import output_size
from search_spaces.conv2d.cpu import depthwise, direct
from search_spaces.conv2d.cpu.image import image_of, is_readable, output_of
from search_spaces.cpu import blocking as cpu_blocking
from search_spaces.cpu import tiles as cpu_tiles
from search_spaces.cpu.arithmetic import instructions
from search_spaces.cpu.common import FLOAT_BYTES, divisors, even_cuts, lanes, odd_lines, round_up, useful_threads
from search_spaces.expanded_depthwise import layers, operands
from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.backends.device import Device
from tuner.definitions import Arguments, Call
from tuner.program import inputs_of
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_MOST_STEPS = 1024  # which are one block
_RINGS_IN_L2 = 8
_CHANNELS_THAT_REPAY_WINOGRAD = 16


class ExpandedDepthwisePlan(Plan):
    _fields_ = (
        ("expansion", direct.DirectPlan),
        ("depthwise", depthwise.TilesPlan),
        *longs("bands column_blocks tasks threads ring_offset thread_floats"),
    )


def declines(workload: Workload, device: Device) -> str | None:
    first, second = layers(workload)
    if first["window"] != (1, 1) and first["channels"] >= _CHANNELS_THAT_REPAY_WINOGRAD:
        return "a window over many channels costs far more than the image between the two"
    if direct.as_matmul(first).k > _MOST_STEPS:
        return f"the first convolution sums over {_MOST_STEPS} products"
    return depthwise.declines(second, device)


def space(workload: Workload, device: Device) -> Space:
    (first, second), filters = layers(workload), workload["filters"]
    tile = cpu_tiles.tile_parameters(device, filters if cpu_tiles.is_prepacked(first) else None)
    pixels = depthwise.tile_parameters(second)
    return Space(
        {
            "instruction": instructions(first, device, whole_words=first["channels"] % 2 == 0),
            **{name: tile[name] for name in ("tile_rows", "tile_vectors")},
            **pixels,
            "block_panels": (4, 2, 1),
            "row_parts": sorted(divisors(device.cores), reverse=second["height"] * second["width"] > filters),
        },
        {
            **cpu_tiles.tile_constraints(device, lambda s: filters),
            **depthwise.tile_constraints(second, device),
            "the tile has one of the two widths that waste least": Heuristic(
                lambda s: s.tile_pixels in pixels["tile_pixels"][:2]
            ),
            cpu_blocking.WORK_IN_EACH_PART: Heuristic(lambda s: s.row_parts <= useful_threads(workload, device)),
            "no smaller block holds all the channels": Heuristic(
                lambda s: s.block_panels // 2 * s.tile_vectors * lanes(device) < filters
            ),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    first, second = layers(workload)
    defines = {**direct.defines(first, {**schedule, "prefetch_steps": 0}), **depthwise.tile_defines(second, schedule)}
    return [Source.from_file(KERNELS / "cpu/expanded_depthwise.c", device.target, defines)]


def _blocking(first: Workload, schedule: Schedule, device: Device, columns: int) -> cpu_blocking.Blocking:
    """Its scratch is for one block of this many columns. The kernel cuts the blocks itself."""
    block = replace(direct.as_matmul(first), rows=schedule["tile_rows"], columns=columns, depth_runs=1)
    whole = {"block_steps": _MOST_STEPS, "panels_kib": columns * _MOST_STEPS, "row_parts": 1, "strip_prefetch_every": 0}
    blocking = cpu_blocking.blocking(block, first, {**schedule, **whole}, replace(device, cores=1))
    blocking.columns = first["filters"]
    return blocking


def _plan(workload: Workload, schedule: Schedule, device: Device, strides: Sequence[int]) -> ExpandedDepthwisePlan:
    (first, second), threads = layers(workload), useful_threads(workload, device)
    panel = schedule["tile_vectors"] * lanes(device)
    panels, tiles_high = ceil_div(workload["filters"], panel), ceil_div(output_size(second)[0], schedule["tile_height"])

    # Images are shared out first, then bands of rows, and then the channels.
    sharing = even_cuts(threads, workload["batch"])
    bands = min(schedule["row_parts"], sharing)
    column_blocks = min(round_up(ceil_div(panels, schedule["block_panels"]), even_cuts(sharing, bands)), panels)
    bands = min(round_up(bands, even_cuts(sharing, column_blocks)), tiles_high)
    columns = ceil_div(panels, column_blocks) * panel

    row = second["width"] * columns
    wanted_rows = min(ceil_div(device.l2_bytes // _RINGS_IN_L2, row * element_bytes(workload)), second["height"])
    ring_rows = 1 << (max(wanted_rows, depthwise.span(second, 0, schedule["tile_height"])) - 1).bit_length()
    ring = image_of(second, (0, 1, row, columns))
    expansion = direct.make_plan(first, device, image_of(first, strides), _blocking(first, schedule, device, columns))
    expansion.epilogue.output_stride = ring.channels = columns
    tiles = depthwise.tiles_plan(second, schedule, device, ring)
    tiles.row_mask = ring_rows - 1
    ring_offset = expansion.blocking.thread_floats + tiles.thread_floats
    return ExpandedDepthwisePlan(
        expansion=expansion,
        depthwise=tiles,
        bands=bands,
        column_blocks=column_blocks,
        tasks=workload["batch"] * bands * column_blocks,
        threads=threads,
        ring_offset=ring_offset,
        thread_floats=ring_offset + odd_lines(ceil_div(ring_rows * row * element_bytes(workload), FLOAT_BYTES)),
    )


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Call | None:
    (first, second), x = layers(workload), arguments[0]
    plan = _plan(workload, schedule, device, x.stride())
    packings = direct.packings(first, schedule, device, plan.expansion.blocking)
    given = operands.expansion(arguments), operands.depthwise(arguments, x)
    if not (is_readable(given[0], is_prepacked=bool(packings)) and is_readable(given[1])):
        return None
    scratch_bytes = plan.threads * plan.thread_floats * FLOAT_BYTES
    inputs = [inputs_of(arguments)[position] for position in operands.TENSORS]
    return cpu_program(modules[0], plan, inputs, [output_of(second)], scratch_bytes, packings)
