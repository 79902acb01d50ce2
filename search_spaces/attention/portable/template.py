"""The space and launch of portable_attention.cu."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from search_spaces.attention.problem import PROBLEM
from search_spaces.common import KERNELS, ceil_div
from search_spaces.portable import LARGEST_SIZE, VECTOR_BYTES, Bands, Divisor, fields, nearest_first, too_old
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, Scratch, inputs_of
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_Strides = ctypes.c_int64 * 3  # of batches, heads and rows


class _Sizes(ctypes.Structure):
    _fields_ = (
        fields(_Strides, "q k v output mask")
        + fields(Bands, "bands")
        + fields(Divisor, "group key_heads splits")
        + fields(ctypes.c_int, "rows keys causal boolean_mask")
        + fields(ctypes.c_float, "scale")
    )


def _rows(w: Workload) -> int:
    """The queries of all heads that share a key head."""
    return w["queries"] * w["heads"] // w["kv_heads"]


def _row_tiles(w: Workload, tile_rows: int) -> int:
    return w["batch"] * w["kv_heads"] * ceil_div(_rows(w), tile_rows)


def _warps(s: Any) -> tuple[int, int]:
    """How many warps divide a tile's rows, and how many divide its keys."""
    down = min(s.warps, s.tile_rows // 16)
    return down, s.warps // down


def _shared_bytes(w: Workload, s: Any) -> int:
    """Shared memory holds Q and the ring, whose memory later holds the results of other warps' keys."""
    slices = (_warps(s)[1] - 1) * s.tile_rows * (w["dim"] + 8) * 4
    return s.tile_rows * w["dim"] * 2 + max(s.stages * s.tile_keys * w["dim"] * 2, slices)


def _data_registers(w: Workload, s: Any) -> int:
    """A thread's registers for the result, the scores, the mask's values, and Q where it is kept in them."""
    down, across = _warps(s)
    strips, keys = s.tile_rows // down // 16, s.tile_keys // across
    held_q = strips * w["dim"] // 4 if strips * w["dim"] <= 128 else 0
    mask = {"none": 0, "keys": keys // 4 + 8, "full": strips * keys // 2 + 24}[w["mask"]]
    return strips * (w["dim"] + keys) // 2 + held_q + mask


def declines(workload: Workload, device: Device) -> str | None:
    w = workload
    if w["dim"] not in (64, 128):
        return "dim must be 64 or 128"
    all_rows = w["batch"] * w["heads"] * w["queries"]
    return "it is too large" if max(all_rows, w["keys"]) > LARGEST_SIZE else too_old(device)


def space(workload: Workload, device: Device) -> Space:
    w = workload
    tile_rows = nearest_first(min(128, 2 ** (_rows(w) - 1).bit_length()), (16, 32, 64, 128, 256))
    decoding = tile_rows[0] <= 32
    visible = min(w["keys"], w["queries"]) if w["causal"] else w["keys"]

    def key_tiles(s: Any) -> int:
        return ceil_div(visible, s.tile_keys)

    return Space(
        {
            "tile_rows": tile_rows,
            "tile_keys": (64, 48, 128, 96, 32, 256),
            "warps": (4, 8, 2),
            "stages": nearest_first(6 if decoding else 2, (2, 3, 4, 6, 8)),
            "splits": nearest_first(
                device.cores / _row_tiles(w, tile_rows[0]) * (2 if decoding else 1),
                (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64),
            ),
        },
        {
            "the queries fill over half of a tile": Heuristic(lambda s: s.tile_rows < max(2 * _rows(w), 32)),
            "the keys fill over half of a tile": Heuristic(lambda s: s.tile_keys < max(2 * visible, 128)),
            "a warp has 32 rows at most, and a multiple of 16 keys": lambda s: (
                s.tile_rows <= 32 * s.warps and s.tile_keys % (16 * _warps(s)[1]) == 0
            ),
            "the result and the scores leave registers for addresses": lambda s: (
                _data_registers(w, s) <= (192 if s.warps == 4 else 176)
            ),
            "the stages fit in shared memory": lambda s: _shared_bytes(w, s) <= device.shared_bytes,
            "keys are split only to fill the device, and into two tiles or more each": Heuristic(
                lambda s: (
                    s.splits == 1
                    or (_row_tiles(w, s.tile_rows) * s.splits <= 8 * device.cores and key_tiles(s) >= 2 * s.splits)
                )
            ),
            "every stage is used": Heuristic(lambda s: s.stages <= 2 * ceil_div(key_tiles(s), s.splits) + 1),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    s = SimpleNamespace(**schedule)
    defines = {
        **{name.upper(): schedule[name] for name in ("tile_rows", "tile_keys", "stages")},
        **dict(zip(("WARPS_DOWN", "WARPS_ACROSS"), _warps(s), strict=True)),
        "ELEMENT": workload["dtype"],
        "DIM": workload["dim"],
        "MASK": workload["mask"],
        "WEIGH_EARLY": _data_registers(workload, s) > 160,
        "SHARED_BYTES": _shared_bytes(workload, s),
    }
    return [Source.from_file(KERNELS / "cuda/portable_attention.cu", device.target, defines)]


def _strides(tensor: Tensor | None) -> Any:
    """A dimension of size 1 broadcasts, whatever its stride."""
    if tensor is None:
        return _Strides()
    return _Strides(*(tensor.stride(axis) if tensor.shape[axis] > 1 else 0 for axis in range(3)))


def _readable(tensor: Tensor) -> bool:
    strides = _strides(tensor)
    aligned = all(stride * tensor.itemsize % VECTOR_BYTES == 0 for stride in strides)
    return aligned and tensor.stride(3) == 1 and strides[2] < 2**31


def _sizes(w: Workload, s: Any, device: Device, tensors: Sequence[Tensor | None], scale: float) -> _Sizes:
    pairs, mask = w["batch"] * w["kv_heads"], tensors[-1]
    # Causal rows differ in length. The longest of as many heads as L2 can hold go first, so the last wave is short.
    fitting_l2 = device.l2_bytes // 2 // (4 * w["keys"] * w["dim"])
    return _Sizes(
        *map(_strides, tensors),
        bands=Bands(pairs, ceil_div(_rows(w), s.tile_rows), fitting_l2 if w["causal"] else 1),
        group=Divisor(w["heads"] // w["kv_heads"]),
        key_heads=Divisor(w["kv_heads"]),
        rows=_rows(w),
        keys=w["keys"],
        splits=Divisor(s.splits),
        causal=w["causal"],
        boolean_mask=mask is not None and mask.dtype == torch.bool,
        scale=scale,
    )


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, s = workload, SimpleNamespace(**schedule)
    q, k, v, mask, _, scale = arguments
    scale = w["dim"] ** -0.5 if scale is None else scale
    # The kernel scales a row's largest score, which is the largest afterwards only if the scale is positive.
    if not (scale > 0 and all(map(_readable, (q, k, v))) and (mask is None or w["keys"] == 1 or mask.stride(3) == 1)):
        return None
    (example,) = PROBLEM.allocate(*arguments)
    sizes, output = _sizes(w, s, device, (q, k, v, example, mask), scale), Output.like(example)
    blocks, all_rows = _row_tiles(w, s.tile_rows) * s.splits, w["batch"] * w["heads"] * w["queries"]
    result = output if s.splits == 1 else Scratch(all_rows * s.splits * (w["dim"] + 4) * torch.float32.itemsize)
    slots = [*inputs_of(arguments[:4]), result, sizes]
    steps = [modules[0].step("attend", blocks, 32 * s.warps, slots, shared_bytes=_shared_bytes(w, s), dependent=True)]
    if s.splits > 1:
        steps.append(modules[0].step("merge_splits", all_rows, 2 * w["dim"], [result, output, sizes], dependent=True))
    return Program(steps, [output])
