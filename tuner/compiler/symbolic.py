"""A site's workload at any values of its graph's dynamic sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import sympy
from torch import SymInt
from torch.fx import GraphModule

from tuner.backends.device import Device
from tuner.backends.discovery import device_at
from tuner.compiler.sites import Subgraph
from tuner.errors import BadInputError
from tuner.workloads.workload import Workload

Values = Mapping[sympy.Symbol, int]


def size_arguments(module: GraphModule) -> dict[int, sympy.Symbol]:
    """The graph's arguments that are dynamic sizes, by position."""
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    sizes = {position: value.node.expr for position, value in enumerate(values) if isinstance(value, SymInt)}
    return {position: size for position, size in sizes.items() if size.is_Symbol}


@dataclass(frozen=True)
class SymbolicWorkload:
    """Equal for the sites of a model's repeated layers. It holds no part of the graph."""

    traced: Workload  # at the sizes that the graph was traced with
    device: Device
    sizes: tuple[tuple[str, sympy.Expr], ...]  # each varying field, with its formula
    traced_values: frozenset[tuple[sympy.Symbol, int]]

    @classmethod
    def of(cls, subgraph: Subgraph) -> Self:
        nodes = {name: size.node for name, size in subgraph.varying.items() if size.node.expr.free_symbols}
        values = frozenset(
            (symbol, int(node.shape_env.backed_var_to_val[symbol]))
            for node in nodes.values()
            for symbol in node.expr.free_symbols
        )
        sizes = tuple((name, node.expr) for name, node in nodes.items())
        return cls(subgraph.workload, device_at(subgraph.torch_device), sizes, values)

    @property
    def varying(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.sizes)

    def at(self, values: Values) -> Workload | None:
        """None where the sizes make no workload, as in an empty batch."""
        known = {symbol: sympy.Integer(values.get(symbol, traced)) for symbol, traced in self.traced_values}
        try:
            return self.traced.replace(**{name: int(size.xreplace(known)) for name, size in self.sizes})
        except (BadInputError, ZeroDivisionError):
            return None
