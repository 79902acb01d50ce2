"""A graph's sites in order, with what Inductor runs between them, and the layer that repeats among them."""

from collections.abc import Sequence
from itertools import groupby
from operator import eq, getitem

from torch import Tensor
from torch.fx import Node

from tuner.compiler.matching import value_of
from tuner.compiler.sites import Subgraph
from tuner.database.rows import LayerSite
from tuner.torch_internals.core import name_of

_OFTEN_FREE = ("clone", "_unsafe_view")  # whether these copy depends on strides that Inductor has yet to choose


def _needs_a_kernel(node: Node) -> bool:
    is_free = node.target is getitem or getattr(node.target, "is_view", False) or name_of(node.target) in _OFTEN_FREE
    return not is_free and isinstance(value_of(node), Tensor | tuple | list)


def outline(cover: Sequence[Subgraph]) -> list[LayerSite]:
    """The graph must still hold the cover's nodes. What depends on no site, such as a mask, is not between any."""
    inside = {node for subgraph in cover for node in subgraph.nodes}
    seen_through = {node for subgraph in cover for node in subgraph.seen_through}
    pending: set[Node] = set()  # the nodes that depend on a site, and that no site has yet been found to need
    for graph in {subgraph.anchor.graph for subgraph in cover}:
        for node in graph.nodes:
            if node not in inside and any(each in inside or each in pending for each in node.all_input_nodes):
                pending.add(node)
    sites = []
    for subgraph in cover:
        needed, frontier = set[Node](), list(subgraph.nodes)
        while frontier:
            found = pending.intersection(frontier.pop().all_input_nodes)
            pending -= found
            needed |= found
            frontier += found
        names = (name_of(node.target) or node.name for node in sorted(needed - seen_through) if _needs_a_kernel(node))
        sites.append(LayerSite(workload=subgraph.workload.text, after=list(dict.fromkeys(names))))
    return sites


def repeated_layer(sites: Sequence[LayerSite]) -> list[LayerSite]:
    """The last period of the longest stretch that repeats, or nothing if that stretch is not most of the graph.

    The last is taken since a first layer may fuse with what comes before it. So may its repetition be a site short.
    """
    workloads, best = [site["workload"] for site in sites], (0, 0, 0)
    for period in range(1, len(sites) // 2 + 1):
        end = period
        for is_repeated, stretch in groupby(map(eq, workloads, workloads[period:])):
            end += (length := len(list(stretch)))
            if is_repeated and length > best[0] and length >= period - 1:
                best = length, period, end
    length, period, end = best
    return list(sites[end - period : end]) if 2 * (length + period) > len(sites) else []
