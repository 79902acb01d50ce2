"""A problem's eager computation, compiled by Inductor, as a baseline.

On a GPU a builder compiles it and the worker loads it, so that the device goes on measuring meanwhile. On a CPU the two
could not overlap, so the worker compiles it. Torch is imported late, so that the driver can start Ray first.
"""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from tuner.backends import hardware
from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload

Lock = Callable[[], AbstractContextManager[Any]]


def _tensor_positions(arguments: Arguments) -> list[int]:
    import torch

    return [position for position, x in enumerate(arguments) if isinstance(x, torch.Tensor)]


def _as_call(compiled: Call, arguments: Arguments) -> Call:
    positions = _tensor_positions(arguments)
    return lambda *given: compiled(*[given[position] for position in positions])


def _traced(workload: Workload, arguments: Arguments) -> tuple[Any, list[Any]]:
    """The graph and its inputs. It is traced without Dynamo, whose guards a model pays once for a whole graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    positions, compute = _tensor_positions(arguments), workload.operator.problem().compute

    def flat(*tensors: Any) -> list[Any]:
        given = dict(zip(positions, tensors, strict=True))
        return list(compute(*(given.get(position, x) for position, x in enumerate(arguments))))

    tensors = (arguments[position] for position in positions)
    examples = [x.new_empty_strided(x.shape, x.stride()) for x in tensors]  # the same layouts, but no views
    return make_fx(flat, tracing_mode="fake")(*examples), examples


def compile_baseline(workload: Workload, arguments: Arguments) -> Call:
    from tuner.torch_internals.inductor import compile_graph

    graph, examples = _traced(workload, arguments)
    options = {} if examples[0].is_cpu else workload.operator.problem().inductor_options(workload)
    return _as_call(compile_graph(graph, examples, {"compile_threads": 1, **options}), arguments)


def _timing_under(device_lock: Lock) -> AbstractContextManager[Any]:
    """Inductor times some choices as it compiles. That must neither disturb the worker's timing nor be disturbed."""
    from tuner.torch_internals.inductor import benchmarker

    time_on_gpu = benchmarker.benchmark_gpu

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with device_lock():
            return time_on_gpu(*args, **kwargs)

    return mock.patch.object(benchmarker, "benchmark_gpu", in_turn)


def build_baseline(workload: Workload, device_kind: str, device_lock: Lock) -> bytes:
    """Compiles the baseline for `load_baseline`, in a process that shares the device with its worker."""
    import torch

    from tuner.torch_internals.inductor import standalone_compile

    devices, problem = hardware(device_kind), workload.operator.problem()
    torch_device, own_options = devices.torch_devices()[0], problem.inductor_options(workload)
    devices.synchronize(torch_device)  # the first call opens the device, which takes too long to do under the lock
    with torch.no_grad(), problem.torch_settings(workload), _timing_under(device_lock):
        with device_lock():
            arguments = problem.make_arguments(workload, torch.Generator(torch_device).manual_seed(0))
            devices.synchronize(torch_device)
        # Inductor is to choose among a kernel's compiled forms at the first call, which is the worker's.
        options = {"compile_threads": 1, "triton.autotune_at_compile_time": False, "fx_graph_cache": True}
        compiled = standalone_compile(
            *_traced(workload, arguments),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": {**options, **own_options}},
        )
        with tempfile.TemporaryDirectory() as folder:
            compiled.save(path=str(path := Path(folder, "baseline")))
            built = path.read_bytes()
        if own_options:  # such as max-autotune, under which the first call compiles further forms, and caches the best
            _as_call(compiled, arguments)(*arguments)
        return built


def load_baseline(built: bytes, arguments: Arguments) -> Call:
    from tuner.torch_internals.inductor import CompiledArtifact, inductor_config

    with tempfile.NamedTemporaryFile() as file, inductor_config.patch(compile_threads=1):
        Path(file.name).write_bytes(built)
        return _as_call(CompiledArtifact.load(path=file.name), arguments)
