"""A match of conv2d whose result goes straight into another."""

from collections.abc import Iterator

from torch.fx import Node

from search_spaces.conv2d import pattern as conv2d
from search_spaces.conv2d.operands import Operands
from search_spaces.expanded_depthwise.operands import joined
from search_spaces.nodes import aten, sole_user
from tuner.compiler.matching import Match, nodes_in, value_of


def _with_no_residual(node: Node | None) -> Iterator[tuple[Operands, Match]]:
    """Only matches that hold their bias, which leaves a result that is the operator's own output."""
    for match in conv2d.matches(node) if node else ():
        operands, (result,) = Operands(*match.arguments), match.replacements.values()
        if not operands.residual and not any(nodes_in(result)):
            yield operands, match


def _reader(image: Node) -> Node | None:
    user = sole_user(image)
    return sole_user(user) if user and user.target is aten.constant_pad_nd.default else user


def matches(node: Node) -> Iterator[Match]:
    for first, expanding in _with_no_residual(node):
        (image,) = expanding.replacements
        for second, match in _with_no_residual(_reader(image) if value_of(image).is_cpu else None):
            if second.groups > 1 and list(nodes_in(second.x)) == [image]:
                yield Match(joined(first, second), match.replacements)
