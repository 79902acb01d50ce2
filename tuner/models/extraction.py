"""Lists the workloads of a model, with the matcher that the backend uses. Nothing is compiled to code."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from tuner.backends.device import Device
from tuner.compiler.compiling import inductor_settings
from tuner.compiler.symbolic import SymbolicWorkload
from tuner.errors import BadInputError, TunerWarning
from tuner.models.example import Example, Model, running
from tuner.models.tracing import Trace, TracedGraph, traced
from tuner.runtime.cover import cover
from tuner.workloads.applicability import usable_templates, why_no_template
from tuner.workloads.workload import Request, Workload

_SAMPLES = 600  # of a site's range, shared among its dynamic sizes
_WORTH_A_WARNING = 0.01  # of the FLOPs
_MOST_OMISSIONS = 3
_NOT_FOR_INDUCTOR = ("db", "borrow", "guard_filter_fn", "use_aoti")  # our options, and those that torch.compile keeps
_Row = tuple[str, str | None, str | None]  # an operator, its workload, and why it is left to torch


@dataclass(frozen=True)
class CoveredOperator:
    """A row of `tuner.coverage`."""

    operator: str  # ours, or torch's name where no workload describes the call
    workload: str | None
    count: int
    share: float  # of the model's FLOPs
    reason: str | None  # why it is left to torch; None if it can be tuned

    def __str__(self) -> str:
        line = f"{self.share:>6.1%} {self.count:>5} × {self.workload or self.operator}"
        return f"{line}: {self.reason}" if self.reason else line


def _samples(site: SymbolicWorkload, graph: TracedGraph) -> set[Workload]:
    """The site's workloads across the range of each dynamic size: what the calls had, and what they stand for."""
    grids = {}
    for symbol, traced_size in site.traced_values:
        sizes = [*(run.get(symbol, traced_size) for run in graph.runs), *graph.spans.get(traced_size, ())]
        grids[symbol] = max(1, min(sizes)), max(1, max(sizes))
    points = max(2, round(_SAMPLES ** (1 / max(1, sum(least < most for least, most in grids.values())))))
    values = product(*(np.unique(np.geomspace(*ends, points).round()).astype(int).tolist() for ends in grids.values()))
    return {workload for sizes in values if (workload := site.at(dict(zip(grids, sizes, strict=True))))}


def requests_of(trace: Trace, only: Device | None = None, with_rivals: bool = False) -> list[Request]:
    """Each workload with its calls, in the order of first use. A site whose sizes vary gives a cover of them."""
    groups: defaultdict[Any, defaultdict[Workload, float]] = defaultdict(lambda: defaultdict(float))
    for graph in trace.graphs:
        for site, count in (graph.sites | graph.rivals if with_rivals else graph.sites).items():
            if only and site.device != only:
                continue
            samples = _samples(site, graph)
            tunable = sorted((each for each in samples if usable_templates(each, site.device)), key=str)
            if len(samples) > 1 and tunable:
                fixed = tuple(item for item in site.traced.values.items() if item[0] not in site.varying)
                for sample in tunable:
                    groups[site.device, site.traced.operator, fixed][sample] += count * len(graph.runs) / len(tunable)
            else:
                groups[site.device, site.traced][site.traced] += count * len(graph.runs)
    found: Counter[Workload] = Counter()
    for (device, *_), calls in groups.items():
        found.update(cover(calls, device) if len(calls) > 1 else {one: round(count) for one, count in calls.items()})
    return [Request(workload, count, origin=trace.example.name) for workload, count in found.items()]


def coverage_of(trace: Trace, graphs: Sequence[TracedGraph] | None = None) -> list[CoveredOperator]:
    """`graphs` stand in for those of the trace."""
    counts: Counter[_Row] = Counter()
    flops: defaultdict[_Row, float] = defaultdict(float)
    row: _Row
    left = trace.outside_graphs.copy()
    for graph in graphs or trace.graphs:
        left.update({heavy: count * len(graph.runs) for heavy, count in graph.unmatched.items()})
        for site, count in graph.sites.items():
            workload = site.traced
            reason = None if usable_templates(workload, site.device) else why_no_template(workload, site.device)
            counts[row := (workload.operator.name, workload.text, reason)] += count * len(graph.runs)
            flops[row] += workload.operator.flops(workload) * count * len(graph.runs)
    for heavy, count in left.items():
        counts[row := (heavy.name, None, heavy.reason)] += count
        flops[row] += heavy.flops * count
    total = sum(flops.values()) or 1.0
    rows = [CoveredOperator(*row[:2], count, flops[row] / total, row[2]) for row, count in counts.items()]
    return sorted(rows, key=lambda row: -row.share)


def describe_coverage(rows: Sequence[CoveredOperator]) -> str:
    """The share that can be tuned, and the largest omissions."""
    omitted = [row for row in rows if row.reason]
    lines = [f"{sum(row.share for row in rows if not row.reason):.1%} of the model's FLOPs can be tuned."]
    if omitted:
        lines += ["Left to torch:", *map(str, omitted[:_MOST_OMISSIONS])]
    if len(omitted) > _MOST_OMISSIONS:
        lines.append(f"... and {len(omitted) - _MOST_OMISSIONS} more, which tuner.coverage lists.")
    return "\n".join(lines)


def compile_settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Inductor's configuration, from options as the backend takes them."""
    if not isinstance(options, Mapping | None):
        raise BadInputError(f"options must be a dictionary, as for torch.compile, not {type(options).__name__}")
    theirs = {name: value for name, value in (options or {}).items() if name not in _NOT_FOR_INDUCTOR}
    try:
        return inductor_settings(theirs.pop("mode", mode), theirs)
    except RuntimeError as error:  # torch goes on to list every option that it has
        raise BadInputError(str(error).partition(", known options")[0][:200]) from None


def warn_if_forward_only(example: Example, stacklevel: int) -> None:
    if getattr(example.model, "training", False) and torch.is_grad_enabled():
        cause = f"{example.name} is in train mode, and only its forward pass is listed"
        advice = "call model.eval() for inference; for training, give a function that also calls backward()"
        warnings.warn(f"{cause}: {advice}", TunerWarning, stacklevel=stacklevel)


@contextmanager
def _tracing(model: Model, inputs: Any, kwargs: Any, examples: Any, options: Any) -> Iterator[Trace]:
    config = compile_settings(None, options)
    with running(model, inputs, kwargs, examples) as example, traced(example, config) as trace:
        warn_if_forward_only(example, stacklevel=5)
        yield trace


def extract(
    model: Model,
    example_inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[Request]:
    """The workloads of the model, each with its `workload` and `count`, in the order of first use.

    `example_inputs` is a tensor, a tuple of arguments or a dictionary of keyword arguments. `examples` is a list of
    such inputs, and stands for all the sizes between them. `options` are those that torch.compile will be given.
    A model on the meta device is traced as if on the best device present, and its weights are never allocated.
    """
    with _tracing(model, example_inputs, kwargs, examples, options) as trace:
        requests, unlisted = requests_of(trace), [row for row in coverage_of(trace) if not row.workload]
    if (share := sum(row.share for row in unlisted)) >= _WORTH_A_WARNING:
        largest = f"{unlisted[0].operator}: {unlisted[0].reason}"
        message = f"extract leaves out {share:.0%} of the model's FLOPs, such as {largest}; see tuner.coverage"
        warnings.warn(message, TunerWarning, stacklevel=2)
    return requests


def coverage(
    model: Model,
    example_inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> list[CoveredOperator]:
    """Every heavy operator of the model, largest share of the FLOPs first. The arguments are those of `extract`."""
    with _tracing(model, example_inputs, kwargs, examples, options) as trace:
        return coverage_of(trace)
