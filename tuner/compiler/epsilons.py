"""Makes the epsilon of a norm a constant, where Dynamo has made it an input of the graph."""

import operator

import torch
from torch.fx import GraphModule, Node

_SUMS = (operator.add, operator.iadd, torch.add, "add", "add_")
_SPREADS = ("mean", "var", torch.mean, torch.var)


def fix_epsilons(module: GraphModule) -> None:
    """Under `dynamic=True` every float of a module is passed as a tensor, and a kernel takes epsilon as a number.

    Torch then sees that the input is no longer computed with, and guards on its value.
    """
    for node in module.graph.nodes:
        if node.target in _SUMS and any(source.target in _SPREADS for source in node.all_input_nodes):
            for position, operand in enumerate(node.args):
                if isinstance(operand, Node) and _is_float_input(operand):
                    node.update_arg(position, float(operand.meta["example_value"]))
    module.recompile()


def _is_float_input(node: Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, torch.SymFloat) and value.node.hint is not None and node.target == "item"
