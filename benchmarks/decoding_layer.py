"""A Llama's layers in five kernels each, with no compiler around them, under a CUDA graph.

python benchmarks/decoding_layer.py [--models 1B 8B] [--weights bfloat16 int4] [--sequences 1 16] [--rounds 2]

It times the default schedules, and then changes one parameter at a time while the whole chain gets faster. The chain's
result is checked against float64 at every timing, since a lone kernel's check cannot see a wrong early load.
"""

import argparse
import itertools
import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tuner.backends import cache as binaries
from tuner.backends.cuda.hardware import cuda_device
from tuner.program import Program, settled
from tuner.source import Source
from tuner.space import Schedule
from tuner.workloads import registry
from tuner.workloads.workload import Workload, parse_workload

MODELS = {"1B": (2048, 8192), "8B": (4096, 14336)}  # the widths of the model and of its MLP
HEADS, KV_HEADS, KEYS, POSITION = 32, 8, 1024, 512
LAYERS, REPLAYS, LARGEST_ERROR = 6, 7, 0.04
Schedules = dict[str, Schedule]


def workloads_of(model: str, weights: str, sequences: int) -> dict[str, Workload]:
    (width, inner), dim = MODELS[model], MODELS[model][0] // HEADS
    matmul, kv = f"matmul:m={sequences},weights={weights}" + ",group=128" * (weights == "int4"), KV_HEADS * dim
    texts = {
        "qkv": f"{matmul},n={width + 2 * kv},n2={kv},n3={kv},k={width},norm=rms",
        "attention": f"decode_attention:batch={sequences},heads={HEADS},kv_heads={KV_HEADS},keys={KEYS},dim={dim}",
        "output": f"{matmul},n={width},k={width},residual=true",
        "gate": f"{matmul},n={inner},k={width},gated=true,activation=silu,norm=rms",
        "down": f"{matmul},n={width},k={inner},residual=true",
    }
    return {step: parse_workload(f"{text},dtype=bfloat16", "cuda") for step, text in texts.items()}


def implementation_of(workload: Workload) -> Any:
    name = "streaming_matmul" if workload.operator.name == "matmul" else "streaming_attention"
    return registry.templates(workload.operator)[name].implementation()


@cache
def module_of(source: Source) -> Any:
    return binaries.load(binaries.build(source))


def replay_us(work: Any) -> float:
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS)]
    graph.capture_begin()
    work()
    graph.capture_end()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(first.elapsed_time(second) for first, second in itertools.pairwise(events)) * 1e3


class Chain:
    """Every layer has weights and a cache of its own. They share the mask, the rotation and the buffers."""

    def __init__(self, workloads: dict[str, Workload], generator: torch.Generator) -> None:
        self.workloads, self.generator, self.device = workloads, generator, cuda_device(0)
        self.calls: list[tuple[str, Any]] = []
        self.constants: list[Tensor] = []
        self.outputs: dict[str, Tensor] = {}
        x = torch.randn(workloads["qkv"]["m"], workloads["qkv"]["k"], generator=generator, device=generator.device)
        ours, exact = x.bfloat16(), x.bfloat16().double()
        for _ in range(LAYERS):
            attended = self._attention(self._matmul("qkv", (ours, exact)))
            middle = self._matmul("output", attended, (ours, exact))
            ours, exact = self._matmul("down", self._matmul("gate", middle), middle)
        self.result, self.expected = ours, exact
        self.scratch = torch.empty(64 << 20, dtype=torch.uint8, device=x.device)

    def _add(self, step: str, ours: Any, exact: Any) -> tuple[Tensor, Tensor]:
        """Returns the buffer that the call will fill, and the right values for it."""
        problem = self.workloads[step].operator.problem()
        self.calls.append((step, ours))
        self.constants += [ours[position] for position in problem.settled() if ours[position] is not None]
        output = self.outputs.setdefault(step, problem.allocate(*ours)[0])
        return output.flatten(1), problem.reference(*exact)[0].flatten(1).double()

    def _arguments(self, step: str) -> Any:
        return self.workloads[step].operator.problem().make_arguments(self.workloads[step], self.generator)

    def _matmul(self, step: str, a: tuple[Tensor, Tensor], residual: tuple[Any, Any] = (None, None)) -> Any:
        x = self._arguments(step)
        for part in x.parts() if x.is_int4 else ():
            part.b_scale[..., 1] = part.b_scale[..., 0] / 2  # centres the weights
        if x.gain is None:
            (x.b if x.b_scale is None else x.b_scale).mul_(x.a.shape[1] ** -0.5)
        return self._add(step, *(x._replace(a=one, residual=other) for one, other in zip(a, residual, strict=True)))

    def _attention(self, qkv: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x = self._arguments("attention")
        x.position.fill_(POSITION)
        x.mask[:, POSITION + 1 :] = False
        first = dict(self.calls).get("attention", x)
        x = x._replace(mask=first.mask, cos=first.cos, sin=first.sin)

        def on(joined: Tensor) -> Any:
            q, k, v = joined.bfloat16().unflatten(1, (-1, x.q.shape[2])).split([HEADS, KV_HEADS, KV_HEADS], 1)
            return x._replace(q=q, k=k, v=v)

        return self._add("attention", on(qkv[0]), on(qkv[1])._replace(keys=x.keys.clone(), values=x.values.clone()))

    def source(self, step: str, schedule: Schedule) -> Source:
        return implementation_of(self.workloads[step]).sources(self.workloads[step], schedule, self.device)[0]

    def _program(self, step: str, schedule: Schedule) -> Program:
        workload, modules = self.workloads[step], [module_of(self.source(step, schedule))]
        program = implementation_of(workload).bind(modules, workload, schedule, self.device, dict(self.calls)[step])
        program.handle(self.result.get_device())  # loads it before the capture
        return program

    def layer_us(self, schedules: Schedules, early_loads: bool = True) -> float:
        programs = {step: self._program(step, schedule) for step, schedule in schedules.items()}

        def work() -> None:
            for step, arguments in self.calls:
                tensors = *(arguments[position] for position in programs[step].inputs), self.outputs[step]
                addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
                programs[step].run(self.result.get_device(), addresses, self.scratch.data_ptr())

        for output in self.outputs.values():
            output.fill_(torch.nan)
        with settled(self.constants if early_loads else ()):
            total_us = replay_us(work)
        if not (error := (self.result - self.expected).norm() / self.expected.norm()) < LARGEST_ERROR:
            raise SystemExit(f"the error is {error:.3f} with {schedules}")
        return total_us / LAYERS


def tuned(chain: Chain, best: Schedules, rounds: int, builders: Executor) -> Schedules:
    for step in [*reversed(best)] * rounds:
        space = implementation_of(chain.workloads[step]).space(chain.workloads[step], chain.device)
        changed = ({**best[step], name: value} for name, values in space.parameters.items() for value in values)
        tried = [best[step], *(each for each in changed if each != best[step] and space.allows(each))]
        list(builders.map(binaries.build, {chain.source(step, each) for each in tried}))
        best = min((best | {step: each} for each in tried), key=chain.layer_us)
    return best


def report(model: str, weights: str, sequences: int, rounds: int, builders: Executor, generator: Any) -> None:
    workloads = workloads_of(model, weights, sequences)
    chain = Chain(workloads, generator)
    defaults = {step: implementation_of(w).space(w, chain.device).default() for step, w in workloads.items()}
    best = tuned(chain, defaults, rounds, builders)
    times_us = chain.layer_us(defaults), chain.layer_us(best), chain.layer_us(best, early_loads=False)
    print(f"| {model} | {weights} | {sequences} | {' | '.join(f'{us:.1f}' for us in times_us)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=("bfloat16", "float8", "int8", "int4"), default=["bfloat16"])
    parser.add_argument("--sequences", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=2, help="of changing each kernel's parameters")
    given = parser.parse_args()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as builders:
        builders.submit(int).result()  # forks before this process touches the device
        torch.cuda.set_stream(torch.cuda.Stream())
        print(f"Microseconds a layer on {cuda_device(0).key}, at position {POSITION} of {KEYS}\n")
        print("| Model | Weights | Sequences | Default | Tuned | Tuned, no early loads |\n|---|---|--:|--:|--:|--:|")
        for case in itertools.product(given.models, given.weights, given.sequences):
            report(*case, given.rounds, builders, torch.Generator("cuda").manual_seed(0))


if __name__ == "__main__":
    main()
