"""What an operator's pattern tells the compiler.

A pattern never edits the graph. It says how to get the operator's arguments from nodes, and which nodes equal
which of its outputs. Each of those is a term: a node, a literal, a list of terms, or one of the classes here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

Term = Any
CONSTANT = "tuner_constant"  # the key in a node's `meta` by which freezing marks it


class Computed:
    """A torch operator applied to terms. It joins the graph only if the match is used."""

    def __init__(self, target: Callable[..., Any], *operands: Term) -> None:
        self.target, self.operands = target, operands


@dataclass(frozen=True)
class InFormat:
    """An argument that Inductor must lay out densely. It copies only what it cannot produce that way."""

    source: Term
    memory_format: torch.memory_format = torch.contiguous_format


@dataclass(frozen=True)
class Output:
    position: int = 0


@dataclass(frozen=True)
class Match:
    arguments: tuple[Term, ...]  # in the order of the operator's schema
    replacements: Mapping[Node, Term]
    writes: tuple[Node, ...] = ()  # the graph's `copy_` into each input that the call updates in place


class Pattern(Protocol):
    """A module or an object with this function.

    It may also have `decompositions`, a mapping as Inductor's, for torch operators that hide what it looks for.
    And it may have `simplify(module)`, which edits Dynamo's graph before torch decomposes anything.
    """

    def matches(self, node: Node) -> Iterable[Match]:
        """The ways to compute the region around a node of a post-grad graph, the most fused first.

        The compiler drops those that no workload describes, and those whose inner nodes are needed elsewhere.
        Matches may overlap, within one operator or between two. Their records decide which are used.
        """


def value_of(term: Term, outputs: Sequence[Tensor] = ()) -> Any:
    """The value of a term, with fake tensors in place of real ones."""
    match term:
        case Node():
            return term.meta.get("val")
        case Computed():
            return term.target(*(value_of(operand, outputs) for operand in term.operands))
        case InFormat():
            return torch.empty_like(value_of(term.source, outputs), memory_format=term.memory_format)
        case Output():
            return outputs[term.position]
        case list() | tuple():
            return [value_of(item, outputs) for item in term]
    return term


def nodes_in(term: Term) -> Iterator[Node]:
    match term:
        case Node():
            yield term
        case Computed():
            yield from nodes_in(term.operands)
        case InFormat():
            yield from nodes_in(term.source)
        case list() | tuple():
            for item in term:
                yield from nodes_in(item)


def is_gathered(node: Node) -> bool:
    """Whether the node holds matrices that were picked from a stack by index, as each token's experts may be.

    Inductor can read those where they lie, but a call of ours would need them copied out.
    """
    if getattr(node.target, "is_view", False):
        return is_gathered(node.all_input_nodes[0])
    is_picked = node.target is torch.ops.aten.index.Tensor and len(node.args[1]) == 1  # type: ignore[arg-type]
    return is_picked and value_of(node).ndim == value_of(node.args[0]).ndim == 3


def is_constant(term: Term) -> bool:
    """Whether the term depends only on literals and frozen weights, so that it is computed once, at compile time.

    Without freezing no tensor is constant.
    """
    return all(CONSTANT in node.meta for node in nodes_in(term))
