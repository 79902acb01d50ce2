"""The two convolutions in torch's terms, which are conv2d's, twice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from search_spaces.conv2d.operands import WEIGHT, Operands
from search_spaces.conv2d.problem import PROBLEM as CONV2D
from search_spaces.epilogue import PreparingCall, small_integers
from search_spaces.expanded_depthwise import LAYER_NAMES, layers
from search_spaces.expanded_depthwise.operands import DEPTHWISE_WEIGHT, depthwise, expansion, joined
from tuner.definitions import Arguments, Call, preparations_of
from tuner.problem import Problem
from tuner.workloads.workload import Workload

_LAYER = (
    "Tensor {0}weight, Tensor? {0}bias, int[] {0}stride, int[] {0}padding, int[] {0}dilation, int {0}groups,"
    " str {0}activation, int[]? {0}end_padding"
)


def _split(*arguments: Any) -> tuple[Operands, Operands]:
    """The second's input is empty."""
    return expansion(arguments), depthwise(arguments, CONV2D.allocate(*expansion(arguments))[0])


def _one_after_the_other(first: Call, second: Call) -> Call:
    """Each of the calls prepares its filters."""

    def run(*arguments: Any) -> Sequence[Tensor]:
        return second(*depthwise(arguments, first(*expansion(arguments))[0]))

    (early,), (late,) = preparations_of(first), preparations_of(second)
    preparations = [
        replace(early, pack=lambda *arguments: early.pack(*expansion(arguments))),
        replace(late, position=DEPTHWISE_WEIGHT, pack=lambda *arguments: late.pack(*_split(*arguments)[1])),
    ]
    return PreparingCall(run, preparations)


class ExpandedDepthwise(Problem):
    schema = f"(Tensor x, {_LAYER.format('')}, {_LAYER.format('depthwise_')}) -> Tensor[]"
    row_axis = CONV2D.row_axis

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        first = CONV2D.describe(*expansion(arguments))
        second = first and CONV2D.describe(*_split(*arguments)[1])
        if not (first and second and first["groups"] == 1 < second["groups"] == second["filters"] == first["filters"]):
            return None
        shared = {name: value for name, value in first.items() if name not in ("groups", "residual")}
        return shared | {f"depthwise_{name}": second[name] for name in LAYER_NAMES}

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        return joined(*(Operands(*CONV2D.make_arguments(layer, generator)) for layer in layers(workload)))

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        return CONV2D.allocate(*_split(*arguments)[1])

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        return CONV2D.compute(*depthwise(arguments, CONV2D.compute(*expansion(arguments))[0]))

    def constants(self) -> Sequence[int]:
        return [WEIGHT, DEPTHWISE_WEIGHT]

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        packed = self.inductors_cpu_baseline(workload)
        return {"eager": self.compute, **({"packed oneDNN": packed} if packed else {})}

    def inductors_cpu_baseline(self, workload: Workload) -> Call | None:
        first, second = map(CONV2D.inductors_cpu_baseline, layers(workload))
        return _one_after_the_other(first, second) if first and second else None

    def gains_from_inductor(self, workload: Workload) -> bool:
        return any(map(CONV2D.gains_from_inductor, layers(workload)))

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        yield small_integers(self.make_arguments(workload, generator), generator)

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        sizes = {"height": workload["height"] + 1, "width": workload["width"] + 3, "filters": workload["filters"] + 1}
        yield workload.replace(**sizes)


PROBLEM = ExpandedDepthwise()
