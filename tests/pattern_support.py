"""Swaps in a graph's sites without any record, so that a pattern's arguments run through torch and can be compared."""

from pathlib import Path

import pytest
import torch
from graph_support import Interpreted, tensors

from tuner.compiler.rewriting import swap_in
from tuner.compiler.sites import find_sites
from tuner.runtime.policy import Policy

BOTH_TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
STRICT = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:there is no tuning database", "error:the .* pattern failed"),
]


def swapped(function, inputs, choice=0, dynamic=False, tolerance=1e-4, freezing=False):
    """Swaps in one subgraph of every site, and compares with eager. Returns the sites, and the graph after that."""
    found, graphs = [], []

    def swap_all(graph):
        sites = list(find_sites(graph))
        found.extend(sites)
        swap_in(graph, [site[min(choice, len(site) - 1)] for site in sites], Policy(Path("/nowhere/tuning.db")))
        graphs.append(graph)

    torch.compiler.reset()
    backend = Interpreted(swap_all, freezing=freezing)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        expected = function(*(x.clone() for x in inputs))
        got = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*(x.clone() for x in inputs))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert len(backend.calls) == len(found)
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
