"""Torch's grouped matmul, and the operator that transformers puts in its place for types other than bfloat16."""

from collections.abc import Iterator

from torch.fx import Node

from search_spaces.nodes import aten, expands_weights, parts
from tuner.compiler.matching import InFormat, Match, Output

_FALLBACK = "transformers.grouped_mm_fallback.default"  # by name, since it exists only once transformers is imported


def matches(node: Node) -> Iterator[Match]:
    match parts(node):
        case (aten._grouped_mm.default, a, b, Node() as offsets, None, None) if not expands_weights(a, b):
            yield Match((InFormat(a), b, InFormat(offsets)), {node: Output()})
        case (target, a, b, offsets) if str(target) == _FALLBACK and not expands_weights(a, b):
            yield Match((InFormat(a), b, InFormat(offsets)), {node: Output()})
