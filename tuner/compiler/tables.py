"""Has Inductor compute a table of sines or cosines once, as rotary position embeddings need.

Inductor counts these functions as cheap. It would compute the table again for every head of every layer.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tuner.compiler.matching import value_of
from tuner.compiler.sites import at_example, aten


def _is_broadcast(node: Node) -> bool:
    """Whether a larger tensor is computed from the node, either directly or after steps that read nothing else."""
    for user in node.users:
        if isinstance(value := value_of(user), Tensor):
            if torch.Tag.pointwise in getattr(user.target, "tags", ()) and _size(value) > _size(value_of(node)):
                return True
            if sum(isinstance(value_of(one), Tensor) for one in user.all_input_nodes) == 1 and _is_broadcast(user):
                return True
    return False


def _size(tensor: Tensor) -> int:
    return at_example(tensor.numel()) or 0  # a size that depends on data has no example


def store_tables(graph: Graph) -> None:
    for target in (aten.sin.default, aten.cos.default):
        for node in filter(_is_broadcast, graph.find_nodes(op="call_function", target=target)):
            node.meta["inductor_realize_to_strides"] = True
