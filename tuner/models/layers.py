"""Shortens a transformers model for tracing. Each layer takes seconds to trace, and most repeat an earlier one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.fx import Node

from tuner.torch_internals.core import CHILDREN

_LEAST_KEPT = 2  # the first layer may differ in what it fuses with
_STANDS_FOR = "stands_for_layers"


def times_repeated(nodes: Iterable[Node]) -> int:
    """For how many layers of the whole model these nodes stand. The first that names its modules decides."""
    stack: dict[str, Any] = next(filter(None, (node.meta.get("nn_module_stack") for node in nodes)), {})
    return max((getattr(kind, _STANDS_FOR, 1) for _, kind in stack.values()), default=1)


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    return repr(layer), *((type(weight), weight.shape, weight.dtype) for weight in layer.parameters())


def _change(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _shorten(undo: ExitStack, stack: nn.ModuleList, layer_types: Sequence[str] | None = None) -> int:
    """Returns how many layers are kept. The last of each kind stands for the hidden ones, and its class says so."""
    kinds = [(_kind(layer), layer_types and layer_types[index]) for index, layer in enumerate(stack)]
    kept = max(_LEAST_KEPT, 1 + max(map(kinds.index, kinds)))
    for kind, layer in dict(zip(kinds[:kept], stack, strict=False)).items():
        usual, marks = type(layer), {_STANDS_FOR: 1 + kinds[kept:].count(kind)}
        _change(undo, layer, "__class__", type(usual.__name__, (usual,), {"__module__": usual.__module__, **marks}))
    _change(undo, stack, CHILDREN, getattr(stack[:kept], CHILDREN))
    return kept


@contextmanager
def fewer_layers(model: nn.Module) -> Iterator[None]:
    """Hides the layers that come after the first of each kind. A model with no clear stack of layers stays whole."""
    whole: Any = getattr(model, "config", None)
    config = whole.get_text_config() if hasattr(whole, "get_text_config") else None
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) > _LEAST_KEPT]
    main = [stack for stack in stacks if len(stack) == getattr(config, "num_hidden_layers", 0)]
    with ExitStack() as undo:
        if getattr(whole, "is_encoder_decoder", False):
            # transformers gives that attribute to whole layers, and not to their parts.
            for stack in (stack for stack in stacks if hasattr(stack[0], "gradient_checkpointing")):
                _shorten(undo, stack)
        elif len(main) == 1:
            layer_types = vars(config).get("layer_types")
            _change(undo, config, "num_hidden_layers", kept := _shorten(undo, main[0], layer_types))
            if layer_types:
                _change(undo, config, "layer_types", layer_types[:kept])
        yield
