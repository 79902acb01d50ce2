"""The space and launch of rows.cu, for all three row operators."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.common import KERNELS, NORM_EXTENSIONS, ceil_div, element_bytes
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, fields, nearest_first, too_old
from search_spaces.rows.operands import Operands
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, Slot, Step, inputs_of
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_SHARED_BYTES = 16 * (32 + 8)  # a summary for each warp, and for each block of a cluster
_REGISTERS = 2**16  # of a multiprocessor
_USUAL_HELD = 8


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(ctypes.c_int64, "x_stride residual_stride")
        + fields(ctypes.c_int, "rows columns")
        + fields(ctypes.c_float, "per_column eps")
    )


@dataclass(frozen=True)
class _Variant:
    """One build of the kernel."""

    lanes: int
    cluster: int
    block_rows: int
    vectors: int
    in_rounds: bool
    aligned: bool


def _row_vectors(workload: Workload) -> int:
    return max(1, workload["cols"] * element_bytes(workload) // VECTOR_BYTES)


def _whole_vectors(workload: Workload) -> bool:
    return workload["cols"] * element_bytes(workload) % VECTOR_BYTES == 0


def _fewest_lanes(workload: Workload) -> int:
    """Each element at an edge needs a thread."""
    return 8 if _whole_vectors(workload) else 16


def _tuned(workload: Workload, lanes: int, cluster: int, block_rows: int, most_held: int) -> _Variant:
    """A row that is too wide to hold is read in the fewest rounds possible, all of one size."""
    lanes = max(lanes, _fewest_lanes(workload))
    needed = ceil_div(_row_vectors(workload), lanes * cluster)
    rounds = ceil_div(needed, most_held)
    return _Variant(lanes, cluster, block_rows, ceil_div(needed, rounds), rounds > 1, _whole_vectors(workload))


def _registers(workload: Workload, variant: _Variant) -> int:
    """An upper estimate of a thread's registers, which are allocated in eights."""
    like = "layer_norm" if workload.values.get("addend") else workload.operator.name  # which holds a bias too
    fixed, for_ragged = {"softmax": (26, 2), "rms_norm": (32, 16), "layer_norm": (42, 20)}[like]
    held = variant.vectors * (9 if workload.values.get("residual") else 5)
    return ceil_div(fixed + held + for_ragged * (not variant.aligned) + 8 * variant.in_rounds, 8) * 8


def _fits(workload: Workload, variant: _Variant) -> bool:
    return _registers(workload, variant) <= min(255, _REGISTERS // (variant.lanes * variant.block_rows))


def _resident_blocks(workload: Workload, variant: _Variant) -> int:
    """Blocks for each multiprocessor, which holds 1,536 threads or more. Unless told, ptxas spills to fit another."""
    threads = min(1536, _REGISTERS // _registers(workload, variant))
    return min(16, max(1, threads // (variant.lanes * variant.block_rows)))


def declines(workload: Workload, device: Device) -> str | None:
    if max(workload["rows"], workload["cols"]) > LARGEST_SIZE or workload["rows"] * _row_vectors(workload) >= 2**36:
        return "the matrix is too large"
    return too_old(device)


def space(workload: Workload, device: Device) -> Space:
    row_vectors, rows, fewest_lanes = _row_vectors(workload), workload["rows"], _fewest_lanes(workload)
    # With too few rows to fill the device, a row goes to as many threads as it can use.
    team = row_vectors / (4 if rows >= device.cores else 1)
    clusters = (1, 2, 4, 8) if device.capability >= 90 else (1,)
    cluster = nearest_first(row_vectors / 2048, clusters)
    lanes = nearest_first(min(team / cluster[0], 512), [2**power for power in range(3, 11)])

    def variant(s: Any, **changes: int) -> _Variant:
        return _tuned(workload, **vars(s) | changes)

    return Space(
        {
            "cluster": cluster,
            "lanes": lanes,
            "block_rows": nearest_first(128 / lanes[0], (1, 2, 4, 8, 16)),
            "most_held": (_USUAL_HELD, 16, 4, 2),
        },
        {
            "most of a row's threads have work": Heuristic(
                lambda s: s.lanes >= fewest_lanes and s.lanes * s.cluster < max(2 * row_vectors, fewest_lanes + 1)
            ),
            "a block has 64 to 512 threads, or one row": lambda s: 64 <= s.lanes * s.block_rows <= max(512, s.lanes),
            "a cluster's blocks have one row, and 128 threads or more": lambda s: (
                s.cluster == 1 or (s.block_rows == 1 and s.lanes >= 128)
            ),
            "only the largest blocks read a row twice": Heuristic(lambda s: s.lanes >= 512 or not variant(s).in_rounds),
            "an unusual most_held makes a difference": Heuristic(
                lambda s: s.most_held == _USUAL_HELD or variant(s) != variant(s, most_held=_USUAL_HELD)
            ),
            "what a thread holds fits in its registers": Heuristic(lambda s: _fits(workload, variant(s))),
        },
    )


def _variants(workload: Workload, schedule: Schedule) -> list[_Variant]:
    """The builds that a schedule needs. The last takes any address and stride, as a fallback for unaligned calls.

    A schedule that is borrowed for longer rows takes more rounds, where it could not otherwise hold its vectors.
    """
    choices = [_tuned(workload, **{**schedule, "most_held": held}) for held in range(schedule["most_held"], 0, -1)]
    tuned = next((each for each in choices if _fits(workload, each)), choices[-1])
    lanes, block_rows = (32, 4) if tuned.lanes * tuned.cluster * tuned.vectors <= 128 else (256, 1)
    reserve = _Variant(lanes, 1, block_rows, vectors=2, in_rounds=True, aligned=False)
    return [tuned, reserve] if tuned.aligned else [tuned]


def size_steps(workload: Workload, schedule: Schedule) -> Mapping[str, int]:
    """Each further vector that a thread holds takes another binary."""
    return {"cols": schedule["lanes"] * schedule["cluster"] * VECTOR_BYTES // element_bytes(workload)}


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    def source(variant: _Variant) -> Source:
        defines = {
            "ELEMENT": workload["dtype"],
            "OPERATOR": workload.operator.name,
            **{name.upper(): workload.values.get(name, False) for name in ("residual", *NORM_EXTENSIONS)},
            "ALIGNED": variant.aligned,
            "BLOCK_ROWS": variant.block_rows,
            "ROW_LANES": variant.lanes,
            "CLUSTER": variant.cluster,
            "VECTORS": variant.vectors,
            "IN_ROUNDS": variant.in_rounds,
            "RESIDENT_BLOCKS": _resident_blocks(workload, variant),
            "SHARED_BYTES": _SHARED_BYTES,
        }
        return Source.from_file(KERNELS / "cuda/rows.cu", device.target, defines)

    return [source(variant) for variant in _variants(workload, schedule)]


def _step(module: Any, variant: _Variant, buffers: Sequence[Slot], sizes: _Sizes) -> Step:
    return module.step(
        "rows",
        ceil_div(sizes.rows, variant.block_rows) * variant.cluster,
        variant.lanes * variant.block_rows,
        [*buffers, sizes],
        shared_bytes=_SHARED_BYTES,
        cluster=variant.cluster,
        dependent=True,
    )


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    x, residual, *_ = norm = Operands(*arguments)
    shape = rows, columns = workload["rows"], workload["cols"]
    if columns > 1 and any(tensor is not None and tensor.stride(-1) != 1 for tensor in norm.kernel_inputs):
        return None
    strides = [0 if matrix is None or rows == 1 else matrix.stride(0) for matrix in (x, norm.second_matrix)]
    sizes = _Sizes(*strides, rows, columns, 1 / columns, norm.eps)
    inputs, variants = inputs_of(Operands(*arguments)).kernel_inputs, _variants(workload, schedule)
    outputs = [Output.dense(shape, x.dtype) for _ in range(1 if residual is None else 2)]
    buffers = [*inputs, *outputs, None][:6]

    def anywhere() -> Program:
        return Program([_step(modules[-1], variants[-1], buffers, sizes)], outputs)

    if len(variants) == 1 or any(stride * x.itemsize % VECTOR_BYTES for stride in strides):
        return anywhere()
    alignments = {each.position: VECTOR_BYTES for each in inputs if each}
    return Program([_step(modules[0], variants[0], buffers, sizes)], outputs, alignments=alignments, otherwise=anywhere)
