"""The register tiles of kernels/cpu/tile.h, and the panels of weights that they read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from search_spaces.common import ceil_div
from search_spaces.cpu.arithmetic import INSTRUCTIONS, operand_types
from search_spaces.cpu.common import lanes, round_up
from tuner.backends.device import Device
from tuner.space import Heuristic, Schedule, Value
from tuner.workloads.workload import Workload

Constraints = Mapping[str, Callable[[Any], object]]
_TOLERATED_PADDING = 1.1  # of the columns, before another panel width is preferred


def is_prepacked(workload: Workload) -> bool:
    """Narrower weights are read in place even when frozen, since panels of float32 would take more memory."""
    many_matrices = workload.operator.name == "matmul" and workload["batch"] > 1
    return workload.values.get("frozen", False) and operand_types(workload)[1] == "float32" and not many_matrices


def tile_parameters(device: Device, prepacked_columns: int | None = None) -> dict[str, Sequence[Value]]:
    """Prepacked weights get one panel width, so that the schedules of all batch sizes can share them."""
    widths: Sequence[int] = (4, 3, 2, 1) if device.vector_registers > 16 else (2, 3, 1)
    if prepacked_columns:
        vectors = ceil_div(prepacked_columns, lanes(device))
        fitting = [width for width in widths if min(2, vectors) <= width <= vectors]
        widths = [min(fitting, key=lambda width: round_up(vectors, width) > _TOLERATED_PADDING * vectors)]
    return {"tile_rows": (6, 4, 8, 12), "tile_vectors": widths, "prefetch_steps": (0, 16)}


def tile_constraints(device: Device, columns: Callable[[Any], int]) -> Constraints:
    registers = device.vector_registers

    def vectors(schedule: Any) -> int:
        return ceil_div(columns(schedule), lanes(device))

    def spare(schedule: Any) -> int:
        return INSTRUCTIONS[getattr(schedule, "instruction", "fma")].spare_registers

    return {
        "the tile, a step of the panel and a broadcast fit in registers": lambda s: (
            (s.tile_rows + 1) * s.tile_vectors + 1 + spare(s) <= registers
        ),
        "the tile is no wider than the packed operand": Heuristic(lambda s: s.tile_vectors <= vectors(s)),
        "a broadcast feeds several vectors": Heuristic(lambda s: s.tile_vectors >= min(2, vectors(s))),
        "the tile fills most registers, unless it spans the packed operand": Heuristic(
            lambda s: s.tile_rows * s.tile_vectors >= (8 if s.tile_vectors == vectors(s) else 0.7 * registers)
        ),
    }


def tile_costs(device: Device, sizes: Callable[[Any], tuple[int, int]]) -> dict[str, Callable[[Any], float]]:
    """What the search can carry from one shape to another. `sizes` gives a schedule's rows and columns."""

    def waste(s: Any) -> float:
        rows, columns = sizes(s)
        return (
            max(rows, ceil_div(rows, s.tile_rows) * (s.tile_rows - 1))
            / rows
            * round_up(columns, s.tile_vectors * lanes(device))
            / columns
        )

    return {
        "tile waste": waste,
        "loads for each multiply-add": lambda s: 1 / s.tile_rows + 1 / s.tile_vectors,
        "reads of the packed operand": lambda s: 1 + getattr(s, "row_parts", 1) / sizes(s)[0],
    }


def tile_defines(workload: Workload, schedule: Schedule) -> dict[str, int]:
    sizes = {name.upper(): schedule[name] for name in ("tile_rows", "tile_vectors", "prefetch_steps")}
    return sizes | {"PREPACKED": is_prepacked(workload)}


def as_panels(weights: Tensor, width: int) -> Tensor:
    """Turns [..., k, columns] into [..., panels, k, width], with zeros beyond the last column."""
    padded = functional.pad(weights, (0, -weights.shape[-1] % width)) if weights.shape[-1] % width else weights
    return padded.unflatten(-1, (-1, width)).transpose(-2, -3)
