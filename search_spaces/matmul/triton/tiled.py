"""Matmul on the Triton kernel with one tile for each block, and on `add_splits` where k is split."""

from collections.abc import Sequence
from typing import Any

from search_spaces.common import ceil_div
from search_spaces.matmul.operands import Operands
from search_spaces.matmul.triton import launch
from search_spaces.matmul.triton.space import tiled_space
from search_spaces.triton_kernels import INT32, size_like, triton_program
from tuner.backends.cuda.triton_source import pointer, triton_source
from tuner.backends.device import Device
from tuner.definitions import Arguments
from tuner.program import Output, Program, Scratch, inputs_of
from tuner.source import Source
from tuner.space import Schedule, Space
from tuner.workloads.workload import Workload

_PARTIAL_BYTES = 4
_ADDED_COLUMNS = 512  # by one block of `add_splits`


def _partial_type(w: Workload) -> str:
    return "int32" if w["inputs"] == "int8" else "float32"


def declines(workload: Workload, device: Device) -> str | None:
    return launch.refusal(launch.matmul_of(workload), device)


def space(workload: Workload, device: Device) -> Space:
    return tiled_space(launch.matmul_of(workload), device)


def sources(workload: Workload, schedule: Schedule, device: Device) -> Sequence[Source]:
    w, matmul, epilogue = workload, launch.matmul_of(workload), launch.epilogue_parameters(workload)
    parameters = dict(launch.operand_parameters(matmul))
    if w["weights"] == "int4":
        scales = pointer(w["dtype"])
        parameters |= {"int4_scales": scales, "int4_scales2": scales if w["gated"] else None}
        parameters |= {"GROUP": w["group"], "RUNS": matmul.int4_runs}
    if schedule["split_k"] == 1:
        return [launch.main_loop_source("matmul", matmul, schedule, device, {**parameters, **epilogue})]
    partials = {"partials": pointer(_partial_type(w)), "GATED": w["gated"]}
    sizes = {"m": INT32, "n": size_like(w["n"]), "batches": INT32, "split_k": INT32, "TILE_N": _ADDED_COLUMNS}
    return [
        launch.main_loop_source("matmul", matmul, schedule, device, parameters | partials),
        triton_source(launch.KERNEL_FILE, "add_splits", device, {**epilogue, **partials, **sizes}, dependent=True),
    ]


def bind(
    modules: Sequence[Any], workload: Workload, schedule: Schedule, device: Device, arguments: Arguments
) -> Program | None:
    matmul, x, split_k = launch.matmul_of(workload), Operands(*arguments), schedule["split_k"]
    shape, scalars = matmul.shape, launch.scalars_of(matmul.shape, schedule, x)
    if scalars is None:
        return None
    if x.is_int4 and (x.b.shape[3] != matmul.int4_runs or x.b_scale is None or not x.b_scale.is_contiguous()):
        return None
    scalars |= {"batches": shape.batch, "split_k": split_k}
    grids = (
        (shape.tiles(schedule["tile_m"], schedule["tile_n"]), split_k),
        (shape.batch * shape.m * ceil_div(shape.n, _ADDED_COLUMNS),),
    )
    inputs, output = inputs_of(x), Output.dense(x.output_shape, x.dtype or x.a.dtype)
    partials = Scratch(split_k * shape.batch * (1 + matmul.gated) * shape.m * shape.n * _PARTIAL_BYTES)
    values = inputs._asdict() | scalars | {"output": output, "partials": partials}
    values |= {"int4_scales": inputs.b_scale, "int4_scales2": inputs.b2_scale}
    return triton_program([module.step(grid, values) for module, grid in zip(modules, grids, strict=False)], output)
