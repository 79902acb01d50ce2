"""The space and launch of triton/attention.py."""

from collections.abc import Sequence
from typing import Any

import torch

from search_spaces.attention.problem import output_strides
from search_spaces.common import KERNELS, ceil_div, element_bytes
from search_spaces.portable import LARGEST_SIZE, nearest_first
from search_spaces.strides import has_dense_rows, strides_of
from search_spaces.triton_kernels import (
    INT32,
    has_asynchronous_mma,
    next_power_of_two,
    no_triton,
    size_like,
    stride_like,
    triton_program,
)
from tuner.backends.cuda.triton_source import Runtime, pointer, triton_source
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.fields import TYPE_BITS
from tuner.program import Output, Program, Scratch, inputs_of
from tuner.source import Source
from tuner.space import Heuristic, Schedule, Space
from tuner.workloads.workload import Workload

_KERNEL_FILE = KERNELS / "triton/attention.py"
_HEAD_SIZES = range(16, 257, 8)
_BARRIER_BYTES = 1024


def _rows(w: Workload) -> int:
    """The queries of all heads that share a key head."""
    return w["queries"] * w["heads"] // w["kv_heads"]


def _row_tiles(w: Workload, tile_rows: int) -> int:
    return w["batch"] * w["kv_heads"] * ceil_div(_rows(w), tile_rows)


def _body_and_tail(dim: int) -> tuple[int, int]:
    """Two powers of two that cover a head. A matmul is at least 16 deep."""
    body = 1 << dim.bit_length() - 1
    return body, 0 if dim == body else max(16, next_power_of_two(dim - body))


def _stride_names(tensor: str) -> list[str]:
    return [f"{tensor}_batch_stride", f"{tensor}_head_stride", f"{tensor}_stride"]


def _shared_bytes(w: Workload, s: Any, device: Device) -> int:
    """An estimate: Q, the stages of K, V and a full mask, and any softmax weights that pass between warps."""
    width = sum(_body_and_tail(w["dim"]))
    stage = s.tile_keys * (2 * width + s.tile_rows * (w["mask"] == "full"))
    asynchronous = has_asynchronous_mma(device) and s.tile_rows >= 64 and w["dtype"] != "float32"
    buffers, weights = (s.stages, 0) if asynchronous else (max(1, s.stages - 1), s.tile_keys)
    return (s.tile_rows * (width + weights) + buffers * stage) * element_bytes(w) + _BARRIER_BYTES


def declines(workload: Workload, device: Device) -> str | None:
    w = workload
    if w["dim"] not in _HEAD_SIZES:
        return "the head size must be a multiple of 8, from 16 to 256"
    too_large = max(w["batch"] * w["heads"] * w["queries"], 8 * w["keys"]) > LARGEST_SIZE
    return "the tensors are too large" if too_large else no_triton(device)


def space(workload: Workload, device: Device) -> Space:
    w, width = workload, sum(_body_and_tail(workload["dim"]))
    tile_rows = nearest_first(min(128, next_power_of_two(_rows(w))), (16, 32, 64, 128))
    visible = min(w["keys"], w["queries"]) if w["causal"] else w["keys"]

    def key_tiles(s: Any) -> int:
        return ceil_div(visible, s.tile_keys)

    def idle_multiprocessors(s: Any) -> float:
        blocks = _row_tiles(w, s.tile_rows) * s.splits
        return ceil_div(blocks, device.cores) * device.cores / blocks

    return Space(
        {
            "tile_rows": tile_rows,
            "tile_keys": (64, 128, 32, 16),
            "warps": (8, 4) if tile_rows[0] == 128 else (4, 8),
            "stages": (3, 2, 4, 1),
            "splits": nearest_first(device.cores / _row_tiles(w, tile_rows[0]), (1, 2, 4, 8, 16, 32, 64)),
        },
        {
            "the queries fill over half of a tile": Heuristic(lambda s: s.tile_rows < max(2 * _rows(w), 32)),
            "the keys fill over half of a tile": Heuristic(lambda s: s.tile_keys < max(2 * visible, 64)),
            "many queries have high tiles, unless they are float32": Heuristic(
                lambda s: (
                    s.tile_rows >= min(_rows(w), 64)
                    or _row_tiles(w, s.tile_rows) <= 4 * device.cores
                    or w["dtype"] == "float32"
                )
            ),
            "each of eight warps has 16 rows, unless the head is wide": lambda s: (
                s.warps == 4 or s.tile_rows == 128 or width > 128
            ),
            "the result and the scores fit in registers": lambda s: (
                s.tile_rows * (width + 3 * s.tile_keys // 2) <= 192 * 32 * s.warps
            ),
            "float32, whose loops are unrolled in full, has small tiles, and only it has 16 keys": lambda s: (
                s.tile_rows * s.tile_keys * width <= 512 * 32 * s.warps if w["dtype"] == "float32" else s.tile_keys > 16
            ),
            "the stages fit in shared memory": lambda s: _shared_bytes(w, s, device) <= device.shared_bytes,
            "keys are split only to fill the device, and into two tiles or more each": Heuristic(
                lambda s: (
                    s.splits == 1
                    or (_row_tiles(w, s.tile_rows) * s.splits <= 8 * device.cores and key_tiles(s) >= 2 * s.splits)
                )
            ),
            "every stage is used": Heuristic(lambda s: s.stages <= ceil_div(key_tiles(s), s.splits) + 1),
        },
        {
            "tile waste": lambda s: ceil_div(_rows(w), s.tile_rows) * s.tile_rows * key_tiles(s) * s.tile_keys,
            "bytes for each FLOP": lambda s: 1 / s.tile_rows,
            "idle multiprocessors": idle_multiprocessors,
        },
    )


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    """Only a call tells whether its mask is boolean, so the last source is `attend` again, for such a mask."""
    w, element, (body, tail) = workload, pointer(workload["dtype"]), _body_and_tail(workload["dim"])
    split, full_mask = schedule["splits"] > 1, w["mask"] == "full"
    stride = stride_like(w["dim"], element_bytes(w))
    shared = {
        "output": element,
        "partials": pointer("float32") if split else None,
        "queries": INT32,
        **dict.fromkeys(_stride_names("output"), stride),
        "DIM": w["dim"],
        "MASK": w["mask"],
    }
    attending = {
        **dict.fromkeys("qkv", element),
        **{name: stride for tensor in "qkv" for name in _stride_names(tensor)},
        "keys": size_like(w["keys"]) if full_mask else INT32,
        "kv_heads": INT32,
        "group": w["heads"] // w["kv_heads"],
        "scale": Runtime("fp32"),
        **{name.upper(): schedule[name] for name in ("tile_rows", "tile_keys")},
        **{"BODY": body, "TAIL": tail, "CAUSAL": w["causal"]},
    }

    def attend(mask_type: str) -> Source:
        mask_stride = stride_like(w["keys"], TYPE_BITS[mask_type] // 8) if full_mask else Runtime("i64")
        mask = {"mask": None if w["mask"] == "none" else pointer(mask_type)}
        parameters = shared | attending | mask | dict.fromkeys(_stride_names("mask"), mask_stride)
        warps, stages = schedule["warps"], schedule["stages"]
        return triton_source(_KERNEL_FILE, "attend", device, parameters, warps, stages, dependent=True)

    found = [attend(w["dtype"])]
    if split:
        merging = {"heads": INT32, "splits": INT32, "COLUMNS": next_power_of_two(w["dim"])}
        merging["MOST_SPLITS"] = schedule["splits"]
        found.append(triton_source(_KERNEL_FILE, "merge_splits", device, shared | merging, dependent=True))
    return found if w["mask"] == "none" else [*found, attend("int8")]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, splits, (q, k, v, mask, _, scale) = workload, schedule["splits"], arguments
    if not all(map(has_dense_rows, (q, k, v, mask))):
        return None
    output = Output(tuple(q.shape), tuple(output_strides(q)), q.dtype)
    values: dict[str, Any] = dict(zip(("q", "k", "v", "mask"), inputs_of(arguments), strict=False), output=output)
    values |= {name: w[name] for name in ("heads", "kv_heads", "queries", "keys")}
    values |= {"splits": splits, "scale": float(w["dim"] ** -0.5 if scale is None else scale)}
    values.update(zip(_stride_names("output"), output.strides, strict=False))
    for name, tensor in {"q": q, "k": k, "v": v, "mask": mask}.items():
        values.update(zip(_stride_names(name), strides_of(tensor, 4), strict=False))
    all_rows = w["batch"] * w["heads"] * w["queries"]
    values["partials"] = Scratch(all_rows * splits * (w["dim"] + 4) * torch.float32.itemsize)
    attend = modules[-1 if mask is not None and mask.dtype == torch.bool else 0]
    steps = [attend.step((_row_tiles(w, schedule["tile_rows"]), splits), values)]
    if splits > 1:
        steps.append(modules[1].step((all_rows,), values))
    return triton_program(steps, output)
