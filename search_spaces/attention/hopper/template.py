"""Attention on hopper_attention.cu."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from search_spaces.common import ceil_div
from search_spaces.hopper import BUFFER_BYTES, PANEL, STAGE_BARRIER_BYTES, hopper_source, not_hopper, tma_strides
from search_spaces.portable import LARGEST_SIZE, Bands, Divisor, fields
from tuner.backends.cuda.tensor_maps import TensorMap, tiled_map
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Input, Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL = "hopper_attention"
_MASKS = ("none", "keys", "full")  # the kernel numbers them in this order
_REGISTERS = {1: 255, 2: 240, 3: 160}  # of a consumer thread, by the number of warpgroups
_ALL_HEADS = 0


class _Attention(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int, "queries keys tiles"),
        *fields(Divisor, "heads heads_a_key_head"),
        ("order", Bands),
        *fields(ctypes.c_float, "prescale factor"),
    )


class _MaskLayout(ctypes.Structure):
    _fields_ = (*fields(ctypes.c_int64, "batch_bytes head_bytes row_bytes"), *fields(ctypes.c_int, "boolean paired"))


def _threads(s: Any) -> int:
    """The producer is a whole warpgroup where it has to give up its registers."""
    return 128 * s.warpgroups + (128 if s.warpgroups > 1 else 32)


def _tiles(w: Workload, s: Any) -> int:
    return w["batch"] * w["heads"] * ceil_div(w["queries"], 64 * s.warpgroups)


def _registers(w: Workload, s: Any) -> int:
    """A thread's registers: scores, softmax weights, output and mask, and the 28 more that the compiler needs."""
    mask = {"none": 0, "keys": s.tile_keys // 4 + 8, "full": s.tile_keys * 3 // 8 + 4}[w["mask"]]
    return s.tile_keys // 2 + s.tile_keys // 4 + w["dim"] // 2 + mask + 28


def _shared_bytes(w: Workload, s: Any, q_stages: int = 1, buffers: int = 1) -> int:
    tiles = (q_stages * 64 * s.warpgroups + 2 * s.stages * s.tile_keys) * w["dim"] * 2
    return tiles + 4 * s.warpgroups * buffers * BUFFER_BYTES + (q_stages + 2 * s.stages) * STAGE_BARRIER_BYTES


def _spare_room(w: Workload, s: Any, device: Device) -> tuple[int, int]:
    """How many stages of Q, and staging buffers for each warp, fit. Spare memory goes to a second stage of Q first."""
    choices = itertools.product((2, 1), (w["dim"] // PANEL, 1))
    return next(choice for choice in choices if _shared_bytes(w, s, *choice) <= device.shared_bytes)


def declines(workload: Workload, device: Device) -> str | None:
    w = workload
    if w["dim"] not in (64, 128):
        return "the head size must be 64 or 128"
    tiles = w["batch"] * w["heads"] * ceil_div(w["queries"], 64)
    return "the tensors are too large" if max(w["queries"], w["keys"], tiles) > LARGEST_SIZE else not_hopper(device)


def space(workload: Workload, device: Device) -> Space:
    w = workload
    return Space(
        {
            "warpgroups": (2, 3, 1),
            "tile_keys": (128, 96, 64, 80, 112, 144, 160, 176, 208),
            "stages": (2, 3, 4),
            "ping_pong": (True, False),
            "persistent": (True, False),
            "band": (16, 4, 64, _ALL_HEADS),
        },
        {
            "the scores and the output fit in registers": lambda s: _registers(w, s) <= _REGISTERS[s.warpgroups],
            "the stages fit in shared memory": lambda s: _shared_bytes(w, s) <= device.shared_bytes,
            "ping-pong needs two warpgroups": lambda s: s.warpgroups > 1 or not s.ping_pong,
            "every warpgroup has queries": lambda s: 64 * (s.warpgroups - 1) < w["queries"],
            "the tile is not far longer than the keys": lambda s: s.tile_keys < w["keys"] + 64,
            "the order of tiles matters only beyond one wave": lambda s: (
                (s.persistent and s.band == 16) or _tiles(w, s) > device.cores
            ),
            "a band has no more heads than there are": lambda s: s.band <= max(16, w["batch"] * w["heads"]),
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    w, s = workload, SimpleNamespace(**schedule)
    q_stages, buffers = _spare_room(w, s, device)
    defines = {
        "DIM": w["dim"],
        "CAUSAL": w["causal"],
        "MASK": _MASKS.index(w["mask"]),
        "CONSUMERS": s.warpgroups,
        "THREADS": _threads(s),
        "TILE_KEYS": s.tile_keys,
        "STAGES": s.stages,
        "PING_PONG": s.ping_pong,
        "Q_STAGES": q_stages,
        "BUFFERS": buffers,
    }
    return [hopper_source("cuda/hopper_attention.cu", w["dtype"], defines, [(s.tile_keys, False), (w["dim"], True)])]


def _map(dtype: str, tensor: Tensor, buffer: Input | Output, rows: int) -> TensorMap | None:
    sizes = tensor.shape[::-1]
    strides = tma_strides(sizes, tensor.stride()[::-1])
    return tiled_map(dtype, sizes, strides, (PANEL, rows)).over(buffer) if strides else None


def _mask_layout(mask: Tensor | None) -> _MaskLayout | None:
    if mask is None:
        return _MaskLayout()
    *strides, key_stride = (stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.stride(), strict=True))
    if mask.shape[3] > 1 and key_stride != 1:
        return None
    paired = all(stride % 2 == 0 for stride in strides)
    return _MaskLayout(*(stride * mask.itemsize for stride in strides), mask.dtype == torch.bool, paired)


def _scaling(w: Workload, scale: float | None) -> tuple[float, float]:
    """The factors before and within the softmax. The second is free, but must be positive, and comes after a mask."""
    scale = w["dim"] ** -0.5 if scale is None else scale
    if w["mask"] == "none" and 1e-20 < scale < 1e20:
        return 1, scale * math.log2(math.e)
    return scale, math.log2(math.e)


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, s, (module,) = workload, SimpleNamespace(**schedule), modules
    q, k, v, mask, _, scale = arguments
    (example,) = w.operator.problem().allocate(*arguments)
    (*inputs, mask_input), output = inputs_of(arguments[:4]), Output.like(example)
    boxes = zip((q, k, v, example), (*inputs, output), (64 * s.warpgroups, s.tile_keys, s.tile_keys, 16), strict=True)
    maps, mask_layout = [_map(w["dtype"], *box) for box in boxes], _mask_layout(mask)
    if None in maps or mask_layout is None:
        return None
    heads = w["batch"] * w["heads"]
    order = Bands(heads, _tiles(w, s) // heads, s.band or heads)
    sizes = w["queries"], w["keys"], _tiles(w, s), Divisor(w["heads"]), Divisor(w["heads"] // w["kv_heads"])
    slots = [*maps, mask_input, _Attention(*sizes, order, *_scaling(w, scale)), mask_layout]
    grid, shared_bytes = _tiles(w, s), _shared_bytes(w, s, *_spare_room(w, s, device))
    if s.persistent:
        grid = min(grid, module.resident_blocks(_KERNEL, _threads(s), shared_bytes))
    return Program(
        [module.step(_KERNEL, grid, _threads(s), slots, shared_bytes=shared_bytes, dependent=True)], [output]
    )
