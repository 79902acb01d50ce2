"""Carries the strides of sites' outputs through a graph, and restores eager torch's wherever they could be noticed.

A site's output may have other strides than the node that it replaced, and so may what is computed from it.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tuner.compiler.matching import value_of
from tuner.compiler.sites import add_call, at_example, aten
from tuner.runtime.library import SITE, WRITING_SITE
from tuner.torch_internals.core import OpOverload, get_layout_constraint_tag, tree_leaves

_READS_STRIDES = (
    aten.as_strided,
    aten.as_strided_,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten.resize,
    aten.resize_as,
    aten.sym_storage_offset,
    aten.sym_stride,
    aten.view_as_complex,
)
_WANTS_EAGERS_STRIDES = (torch.Tag.needs_exact_strides, torch.Tag.needs_fixed_stride_order)


def _layout(value: Any) -> list[str]:
    """The strides and offsets of a node's tensors, as text. The stride of a dimension of size 1 does not count."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    strides = [x.stride(axis) for x in tensors for axis in range(x.ndim) if str(x.shape[axis]) != "1"]
    return list(map(str, [*strides, *(x.storage_offset() for x in tensors)]))


def _can_rerun(node: Node) -> bool:
    is_plain = isinstance(node.target, OpOverload) or node.target is getitem
    return is_plain and not node.meta.get("unbacked_bindings")


def _may_read_strides(node: Node) -> bool:
    """The graph's output may, and so may a higher-order operator, such as the one around a custom op that writes."""
    target = node.target
    if not isinstance(target, OpOverload) or target in (SITE, WRITING_SITE) or not _can_rerun(node):
        return not _can_rerun(node)
    is_listed = target.overloadpacket in _READS_STRIDES or target is aten.view.dtype
    return is_listed or get_layout_constraint_tag(target) in _WANTS_EAGERS_STRIDES


def _is_view(node: Node) -> bool:
    return _is_view(node.all_input_nodes[0]) if node.target is getitem else getattr(node.target, "is_view", False)


def _with_strides_of(graph: Graph, node: Node, before: Tensor, is_output: bool) -> Node:
    """A dense copy of the node whose dimensions are in the order that they were."""
    order = sorted(range(before.ndim), key=lambda axis: -at_example(before.stride(axis)))
    # Torch 2.13 fails on an output that is a view, if a convolution's stride cut its sizes. Anywhere else, 2.11 needs
    # the views, or it lays the copy out as it likes.
    if is_output and order == sorted(order):
        return add_call(graph, aten.clone.default, node, memory_format=torch.contiguous_format)
    permuted = add_call(graph, aten.permute.default, node, order)
    dense = add_call(graph, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return add_call(graph, aten.permute.default, dense, [order.index(axis) for axis in range(before.ndim)])


class _Updater:
    def __init__(self, graph: Graph, replacements: Mapping[Node, Node]) -> None:
        self._graph, self._results = graph, set(replacements.values())
        self._eager_values = {new: value_of(old) for old, new in replacements.items()}
        self._restored: dict[Node, Node] = {}

    def _has_changed(self, node: Node) -> bool:
        return node in self._eager_values and _layout(self._eager_values[node]) != _layout(value_of(node))

    def _as_in_eager(self, node: Node, is_output: bool = False) -> Node:
        """A tensor is copied once, and its views are taken from that copy, so that they still share their memory."""
        if node not in self._restored:
            restored = node
            if _is_view(node) and node not in self._results:
                source, *rest = node.args
                if (copy := self._as_in_eager(node.all_input_nodes[0])) is not source:
                    restored = add_call(self._graph, node.target, copy, *rest, **node.kwargs)  # type: ignore[arg-type]
            elif self._has_changed(node):
                restored = _with_strides_of(self._graph, node, self._eager_values[node], is_output)
            self._restored[node] = restored
        return self._restored[node]

    def _rerun(self, node: Node) -> None:
        arguments, keywords = map_arg((node.args, node.kwargs), value_of)
        self._eager_values.setdefault(node, value_of(node))
        node.meta["val"] = node.target(*arguments, **keywords)  # type: ignore[operator]

    def update(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if not _may_read_strides(node):
            with suppress(Exception):  # an operator that refuses the new strides gets eager's, below
                if any(map(self._has_changed, inputs)):
                    self._rerun(node)
                return
        with self._graph.inserting_before(node):
            restore = partial(self._as_in_eager, is_output=node.op == "output")
            node.args, node.kwargs = map_arg((node.args, node.kwargs), restore)
        if _can_rerun(node) and node.all_input_nodes != inputs:
            self._rerun(node)


def update_strides(graph: Graph, replacements: Mapping[Node, Node]) -> None:
    """`replacements` maps each node that was taken out to the one that stands in its place."""
    updater = _Updater(graph, replacements)
    for node in list(graph.nodes):
        updater.update(node)
    graph.eliminate_dead_code()
