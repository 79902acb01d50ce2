"""Writes values that depend on a graph's dynamic sizes as Python, which `runtime.chain.evaluated` reads."""

from collections.abc import Sequence
from typing import Any

import sympy
from torch import SymInt

from tuner.runtime.site import Site
from tuner.torch_internals.core import tree_leaves
from tuner.torch_internals.inductor import pexpr


def _formula(value: Any) -> Any:
    return value.node.expr if isinstance(value, SymInt) else value


def symbols_in(value: Any) -> list[sympy.Symbol]:
    formulas = map(_formula, tree_leaves(value))
    return sorted({x for each in formulas if isinstance(each, sympy.Expr) for x in each.free_symbols}, key=str)


def _source(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_source, value))
        return f"{type(value).__name__}({items})" if hasattr(value, "_fields") else f"({items}{',' * bool(value)})"
    if isinstance(value, Site):
        return f"site({value.text!r})"
    return pexpr(_formula(value)) if isinstance(value, SymInt | sympy.Expr) else repr(value)


def function_source(value: Any, symbols: Sequence[sympy.Symbol]) -> str:
    """Of a function from the symbols' values to the value, with tuples in the place of its lists."""
    return f"lambda {', '.join(map(str, symbols))}: {_source(value)}"
