"""Reading the nodes of a post-grad graph, for the operators' patterns."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tuner.compiler.matching import Computed, Term, is_constant, value_of
from tuner.torch_internals.core import OpOverload, schema_of

aten, prims = torch.ops.aten, torch.ops.prims
_DEQUANTISING_STEPS = (aten.mul, aten.div, aten.sub, aten.add, aten.clone, prims.convert_element_type)
_MOST_DEQUANTISING_NODES = 24


def parts(node: Any) -> tuple[Any, ...]:
    """A call's target, and then every argument of its schema with defaults filled in. Made for `match`."""
    if not (isinstance(node, Node) and node.op == "call_function"):
        return ()
    schema = schema_of(node.target).arguments if isinstance(node.target, OpOverload) else []
    rest = (node.kwargs.get(argument.name, argument.default_value) for argument in schema[len(node.args) :])
    return node.target, *node.args, *rest


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), Tensor)


def has_shape(node: Any, shape: Sequence[Any]) -> bool:
    """Whether the node is a tensor of this shape, for every value that dynamic sizes may take."""
    return is_tensor(node) and statically_known_true(sym_eq(tuple(value_of(node).shape), tuple(shape)))


def broadcasts_as(node: Any, shape: Sequence[Any], onto: Node) -> bool:
    """Whether a tensor has this shape, but for leading 1s that add no dimension to the other."""
    most_ones = value_of(onto).ndim - len(shape)
    return any(has_shape(node, (1,) * ones + tuple(shape)) for ones in range(most_ones + 1))


def is_same(first: Any, second: Any) -> bool:
    """Whether two nodes are one, or equal views of one. After a write in place, each use gets views of its own."""
    if first is second or not (isinstance(first, Node) and getattr(first.target, "is_view", False)):
        return first is second
    target, source, *rest = parts(first)
    match parts(second):
        case (other_target, other_source, *other_rest):
            return other_target is target and other_rest == rest and is_same(source, other_source)
    return False


def sizes_of(node: Node) -> list[Term]:
    shape = value_of(node).shape
    return [size if isinstance(size, int) else Computed(aten.sym_size.int, node, i) for i, size in enumerate(shape)]


def reshaped(term: Term, sizes: Sequence[Term]) -> Term:
    return Computed(aten.reshape.default, term, sizes)


def converted(term: Term, dtype: torch.dtype) -> Term:
    return term if value_of(term).dtype == dtype else Computed(prims.convert_element_type.default, term, dtype)


def unwidened(node: Any) -> Any:
    """The 16-bit tensor that a float32 one was converted from, if it was."""
    match parts(node):
        case (prims.convert_element_type.default, source, torch.float32):
            if value_of(source).dtype in (torch.bfloat16, torch.float16):
                return source
    return node


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def keeps_precision(node: Node | None, dtype: torch.dtype) -> bool:
    """Whether the node converts to the given type, or to the float32 in which 16-bit arithmetic is done."""
    match parts(node):
        case (prims.convert_element_type.default, _, target):
            return target == dtype or (target == torch.float32 and dtype.itemsize < 4)
    return False


def with_conversions(node: Node, dtype: torch.dtype) -> Iterator[Node]:
    """The node, and the conversions after it that keep the precision of `dtype`."""
    yield node
    if (user := sole_user(node)) and keeps_precision(user, dtype):
        yield from with_conversions(user, dtype)


def next_step(node: Node, target: Any) -> tuple[Node, Node] | None:
    """The node's only user and its other operand, if that user is `node + other`, `node * other` or `node - other`."""
    user = sole_user(node)
    match parts(user):
        case (found, first, second) | (found, first, second, 1) if user and found is target:
            other: Any = second if first is node else None if target is aten.sub.Tensor else first
            if is_tensor(other) and other is not node and value_of(other).device == value_of(node).device:
                return user, other
    return None


def _may_dequantise(target: Any) -> bool:
    is_listed = getattr(target, "overloadpacket", None) in _DEQUANTISING_STEPS
    return is_listed or getattr(target, "is_view", False) or str(target).startswith("quantized_decomposed.dequantize")


def is_dequantised(operand: Node) -> bool:
    """Whether the operand is made from integers or float8."""
    nodes = [operand]
    for node in nodes:
        if not (value := value_of(node)).is_floating_point() or value.itemsize == 1:
            if value.ndim >= 2 and value.dtype != torch.bool:
                return True
        elif _may_dequantise(node.target) and len(nodes) < _MOST_DEQUANTISING_NODES:
            nodes += filter(is_tensor, node.all_input_nodes)
    return False


def expands_weights(*operands: Node) -> bool:
    """Whether an operand is a frozen weight that the graph dequantises. A site would hold it expanded for good."""
    return any(is_constant(operand) and is_dequantised(operand) for operand in operands)
