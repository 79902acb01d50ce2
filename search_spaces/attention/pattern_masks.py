"""Drops a mask that hides nothing, before torch chooses a back end for it.

Under Dynamo, transformers 5.17 gives an encoder that has no mask `(arange(queries) >= 0).expand(...)`. No fused
kernel of a GPU takes a mask that is broadcast along the keys, so torch would spell the attention out in float32.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention


def _only_read(value: Any) -> tuple[Any, ...]:
    """The call that made a tensor which has one user, so that nothing can have written it."""
    is_plain = isinstance(value, Node) and len(value.users) == 1 and value.kwargs.keys() <= {"device"}
    return (value.target, *value.args) if is_plain else ()


def _is_never_negative(indices: Any) -> bool:
    match _only_read(indices):
        case (torch.arange, _):
            return True
        case (operator.getitem, source, _) | (operator.add, source, 0):
            return _is_never_negative(source)
    return False


def _hides_nothing(mask: Node) -> bool:
    if mask.target != "expand" or any(user.target is not scaled_dot_product_attention for user in mask.users):
        return False
    match _only_read(mask.args[0]):
        case (operator.ge, indices, 0):
            return _is_never_negative(indices)
    return False


def drop_idle_masks(module: GraphModule) -> None:
    """A CPU's fused kernel takes such a mask. It stays there, so that an exported graph finds the same records."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        mask = node.kwargs.get("attn_mask")
        if isinstance(mask, Node) and _hides_nothing(mask) and not mask.meta["example_value"].is_cpu:
            node.update_kwarg("attn_mask", None)
    module.recompile()
