"""Shortens a transformers model for tracing. Each layer takes seconds to trace, and most repeat an earlier one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from tuner.models.tracing import Trace
from tuner.torch_internals.core import CHILDREN

Item = TypeVar("Item")
_LEAST_KEPT = 2  # so that what runs once in each layer can be told from what runs once in the model


@dataclass(frozen=True)
class Shortening:
    layers: int = 1
    kept: int = 1

    def _scaled(self, counts: Mapping[Item, int]) -> Counter[Item]:
        return Counter({item: count // self.kept * self.layers + count % self.kept for item, count in counts.items()})

    def count_all_layers(self, trace: Trace) -> None:
        """Scales the trace's counts to the whole model. They are estimates where the layers are of several kinds."""
        for graph in trace.graphs:
            # The cache of each layer may have a symbol of its own for the same length.
            alike = {(site.traced, site.varying): site for site in graph.sites}
            sites = Counter(alike[site.traced, site.varying] for site in graph.sites.elements())
            graph.sites, graph.unmatched = self._scaled(sites), self._scaled(graph.unmatched)


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    return repr(layer), *((type(weight), weight.shape, weight.dtype) for weight in layer.parameters())


@contextmanager
def fewer_layers(model: nn.Module) -> Iterator[Shortening]:
    """Hides the layers that come after the first of each kind. A model with no single stack of layers stays whole."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else None
    layers = getattr(config, "num_hidden_layers", 0)
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == layers]
    if len(stacks) != 1 or layers <= _LEAST_KEPT:
        yield Shortening()
        return
    layer_types = vars(config).get("layer_types")
    kinds = [(_kind(layer), layer_types and layer_types[index]) for index, layer in enumerate(stacks[0])]
    kept = max(_LEAST_KEPT, 1 + max(map(kinds.index, kinds)))
    changes = [(stacks[0], CHILDREN, getattr(stacks[0][:kept], CHILDREN)), (config, "num_hidden_layers", kept)]
    changes += [(config, "layer_types", layer_types[:kept])] if layer_types else []
    with ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield Shortening(layers, kept)
