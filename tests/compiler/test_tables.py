"""Sines and cosines are stored where they would otherwise be computed again for each head."""

import torch
from graph_support import tensors
from torch.fx.experimental.proxy_tensor import make_fx

from tuner.compiler.tables import store_tables


def test_only_tables_that_are_broadcast_are_stored():
    def function(heads, angles):
        table = (angles.cos() * 2).to(torch.bfloat16)[None]
        return heads * table, heads.sin() * heads, angles.sin().sum(0)

    graph = make_fx(function, tracing_mode="fake")(*tensors((3, 5, 8), (5, 8))).graph
    store_tables(graph)
    assert [node.name for node in graph.nodes if node.meta.get("inductor_realize_to_strides")] == ["cos"]
