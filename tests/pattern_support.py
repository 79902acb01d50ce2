"""Has the planner swap in a graph's sites, with stand-in records whose kernel is torch, and compares with eager."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from graph_support import Interpreted, tensors

from tuner.compiler.inductor_pass import apply_plan
from tuner.compiler.planning import Planner
from tuner.compiler.sites import find_subgraphs, without_overlap
from tuner.definitions import Template
from tuner.runtime.dispatch import as_declared
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.space import Candidate

BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
STRICT = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:there is no tuning database", "error:the .* pattern failed"),
]


_THROUGH_TORCH = SimpleNamespace(
    sources=lambda *_: [], bind=lambda _, workload, *__: lambda *given: as_declared(workload.operator, given)
)
_TEMPLATE = Template("through_torch", "", "cpu", (), lambda: _THROUGH_TORCH)


def _resolve(winners, workload, device):
    if workload not in winners:
        return Resolution(workload, device, Outcome.MISS)
    times = {"own_us": 1.0, "baseline_us": 2.0, "flops": 0, "peak_bytes_per_s": 0}
    candidate = Candidate(_TEMPLATE.name, {})
    race = SimpleNamespace(id=workload.text, workload=workload.text, schedule={}, candidate=candidate, **times)
    return Resolution(workload, device, Outcome.HIT, race, _TEMPLATE)


def find_sites(graph):
    """The largest subgraphs that do not overlap, each with the smaller ones that could take its place."""
    subgraphs = find_subgraphs(graph)
    largest = without_overlap(subgraphs, bool)
    for head in largest:
        rivals = [subgraph for subgraph in subgraphs if subgraph.anchor is head.anchor]
        yield [subgraph for subgraph in rivals if not any(subgraph.overlaps(o) for o in largest if o is not head)]


def swap_in_as_winners(graph, subgraphs):
    """Plans and rewrites as the product does, if exactly the workloads of these subgraphs had winning records."""
    winners = {subgraph.workload for subgraph in subgraphs}
    with patch.object(Policy, "resolve", lambda _, *asked: _resolve(winners, *asked)):
        apply_plan(graph, Planner().plan(graph))


def swapped(function, inputs, choice=0, dynamic=False, tolerance=1e-4, freezing=False):
    """Swaps in one subgraph of every site, and compares with eager. Returns the sites, and the graph after that."""
    found, graphs = [], []

    def swap_all(graph):
        sites = list(find_sites(graph))
        found.extend(sites)
        swap_in_as_winners(graph, [site[min(choice, len(site) - 1)] for site in sites])
        graphs.append(graph)

    torch.compiler.reset()
    backend = Interpreted(swap_all, freezing=freezing)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        expected = function(*(x.clone() for x in inputs))
        got = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*(x.clone() for x in inputs))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert len(backend.calls) >= len(found)  # a smaller match may leave room for another
    return found, graphs[0]


def name_of(subgraph):
    """The workload's text without the output's type."""
    return ",".join(field for field in subgraph.workload.text.split(",") if not field.startswith("dtype="))


def options_of(function, inputs, *arguments, **options):
    return [[name_of(subgraph) for subgraph in site] for site in swapped(function, inputs, *arguments, **options)[0]]


def first_options(function, *inputs, **options):
    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 0.05
    return [site[0] for site in options_of(function, inputs, **{"tolerance": tolerance, **options})]


def matched(function, *shapes, dtype=torch.float32):
    return first_options(function, *tensors(*shapes, dtype=dtype))
