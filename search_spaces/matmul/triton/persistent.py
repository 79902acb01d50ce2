"""Matmul on the persistent Triton kernel, which moves its tiles by TMA."""

from collections.abc import Mapping, Sequence
from typing import Any

from search_spaces.matmul.operands import Operands
from search_spaces.matmul.triton import launch
from search_spaces.matmul.triton.space import persistent_space
from search_spaces.strides import strides_of
from search_spaces.triton_kernels import has_asynchronous_mma, triton_program
from tuner.backends.cuda.triton_module import Descriptor
from tuner.backends.cuda.triton_source import ALIGNMENT_BYTES, descriptor
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_LEAST_SIZE = 33  # over half of the smallest tile


def _in_memory_order(pair: Sequence[int], layout: str) -> list[int]:
    return list(pair if layout == "n" else pair[::-1])


def _boxes(w: Workload, schedule: Schedule) -> Mapping[str, list[int]]:
    tile_m, tile_n, tile_k = (schedule[name] for name in ("tile_m", "tile_n", "tile_k"))
    return {
        "a": _in_memory_order((tile_m, tile_k), w["layout"][0]),
        "b": _in_memory_order((tile_k, tile_n), w["layout"][1]),
        "output": [tile_m, tile_n // schedule["store_parts"]],
    }


def declines(workload: Workload, device: Device) -> str | None:
    w, matmul = workload, launch.matmul_of(workload)
    unaligned = any(length * matmul.input_bytes % ALIGNMENT_BYTES for length in matmul.shape.row_lengths)
    reasons = {
        "it needs sm_90 or sm_100": not has_asynchronous_mma(device),
        "it takes no batch": w["batch"] > 1,
        "it takes only inputs and weights of one type": w["inputs"] != w["weights"],
        "it takes float32 only with tf32=true": not matmul.uses_tensor_cores,
        "it takes other than 16-bit operands only in layout nt": matmul.input_bytes != 2 and w["layout"] != "nt",
        "the rows of all three matrices must be multiples of 16 bytes": unaligned or not matmul.shape.aligned_output,
        f"m and n must be {_LEAST_SIZE} or more": min(w["m"], w["n"]) < _LEAST_SIZE,
    }
    return next((reason for reason, applies in reasons.items() if applies), None) or launch.refusal(matmul, device)


def space(workload: Workload, device: Device) -> Space:
    return persistent_space(launch.matmul_of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    w = workload
    types = {"a": w["inputs"], "b": w["weights"], "output": w["dtype"]}
    matrices = {name: descriptor(types[name], box) for name, box in _boxes(w, schedule).items()}
    parameters = {
        **launch.epilogue_parameters(w),
        **matrices,
        "b2": matrices["b"] if w["gated"] else None,
        "A_ROW_MAJOR": w["layout"][0] == "n",
        "B_ROW_MAJOR": w["layout"][1] == "n",
        "STORE_PARTS": schedule["store_parts"],
        "WARP_SPECIALIZE": schedule["warp_specialize"],
    }
    return [launch.main_loop_source("persistent_matmul", launch.matmul_of(w), schedule, device, parameters)]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    w, x, matmul = workload, Operands(*arguments), launch.matmul_of(workload)
    if not (scalars := launch.scalars_of(matmul.shape, schedule, x)):
        return None
    output = Output.dense(x.output_shape, x.dtype or x.a.dtype)
    values = inputs_of(x)._asdict() | scalars
    values["output"] = Descriptor(output, (w["m"], w["n"]), (w["n"], 1))
    for name, matrix, layout in zip(("a", "b", "b2"), (x.a, x.b, x.b), w["layout"] + w["layout"][1], strict=True):
        sizes = _in_memory_order(matrix.shape[-2:], layout)
        pitch = _in_memory_order(strides_of(matrix, 2), layout)[0] or sizes[1]
        if pitch * matrix.itemsize % ALIGNMENT_BYTES or pitch * matrix.itemsize >= 2**40:
            return None
        values[name] = Descriptor(values[name], sizes, (pitch, 1))
    blocks = min(device.cores, matmul.shape.tiles(schedule["tile_m"], schedule["tile_n"]))
    return triton_program([modules[0].step((blocks,), values)], output)
