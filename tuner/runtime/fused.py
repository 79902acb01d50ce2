"""Inductor's code for one site, at the sizes where the site has no kernel and eager torch would take several."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tuner.definitions import Call
from tuner.runtime.site import Site
from tuner.runtime.stages import Link
from tuner.torch_internals.core import FakeTensorMode, without_autocast, without_dispatch_modes
from tuner.torch_internals.dynamo import compile_lock, sources, without_aot_cache
from tuner.torch_internals.inductor import compile_fx, compile_fx_inner

LinkAt = Callable[..., Link]  # a site's link, at any values of its chain's dynamic sizes
_OPTIONS: dict[str, Any] = {"triton.cudagraphs": False, "cpp_wrapper": False, "freezing": False, "size_asserts": False}
_OPTIONS |= dict.fromkeys(("post_grad_custom_pre_pass", "joint_custom_post_pass"))  # where InductorPass may be set
# For one site and one geometry. After that many, it runs eager torch at the sizes that none of them takes.
_MOST_COMPILES = 4


def _geometry(link: Link) -> Hashable:
    return link.sizes, tuple((view.layout, link.inputs.index(view)) for view in link.inputs)


def _generated(module: GraphModule, examples: list[Any]) -> Callable[[list[Any]], Sequence[Tensor]]:
    """Inductor's generated function itself. The wrappers around it take longer than a small kernel does."""
    graphs: list[Any] = []

    def compile_and_keep(*arguments: Any, **keywords: Any) -> Any:
        graphs.append(compile_fx_inner(*arguments, **keywords))
        return graphs[0]

    with without_aot_cache():
        compile_fx(module, examples, compile_and_keep, _OPTIONS)
    return graphs[0].current_callable


class _Compiled:
    def __init__(self, link_at: LinkAt, sizes: Sequence[int], torch_device: torch.device) -> None:
        self._geometry_at = lru_cache(1)(lambda *sizes: _geometry(link_at(*sizes)))  # each layer asks in turn
        self._place, self._shapes = (len(sizes), torch_device), ShapeEnv()
        symbols = list(map(self._symbol, range(len(sizes)), sizes))
        with FakeTensorMode(shape_env=self._shapes):
            link = link_at(*symbols)
            # Equal views are one tensor, so that a write through one is seen through the other.
            made = {
                str(view): torch.empty_strided(*view.layout[1:], dtype=view.layout.dtype, device=torch_device)
                for view in link.inputs
            }
            arguments = link.site.arguments([made[str(view)] for view in link.inputs], link.sizes)
        self._positions = list({id(x): at for at, x in enumerate(arguments) if isinstance(x, Tensor | SymInt)}.values())
        examples = [*symbols, *(arguments[at] for at in self._positions)]

        def compute(*given: Any) -> list[Tensor]:
            traced = dict(zip(map(id, examples), given, strict=True))
            return list(link.site.operator.problem().compute(*(traced.get(id(each), each) for each in arguments)))

        with torch.no_grad(), without_autocast():
            self._run = _generated(make_fx(compute, tracing_mode="symbolic")(*examples), examples)
        self._guards = self._shapes.produce_guards_expression(symbols) or "True"

    def _symbol(self, index: int, size: int) -> Any:
        name = sources.ConstantSource(f"size{index}")
        symbol = self._shapes.create_symbol(size, name, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(symbol, hint=size, source=name)

    def is_for(self, link: Link, sizes: Sequence[int], torch_device: torch.device) -> bool:
        """Layers of other widths may share the site."""
        return self._place == (len(sizes), torch_device) and self._geometry_at(*sizes) == _geometry(link)

    def call_at(self, sizes: Sequence[int]) -> Call | None:
        """None if the sizes break anything that the compile assumed."""
        if not self._shapes.evaluate_guards_expression(self._guards, sizes):
            return None
        return lambda *arguments: self._run([*sizes, *[arguments[at] for at in self._positions]])


_compiled: dict[Site, list[_Compiled | None]] = defaultdict(list)


def fused_call(link: Link, link_at: LinkAt, sizes: Sequence[int], torch_device: torch.device) -> Call | None:
    """The first call that needs it compiles it, for all dynamic sizes and for every layer that is alike."""
    # Tracing patches torch for the whole process, so it takes turns with Dynamo's. Torch runs a graph's first call
    # under a dispatch mode that cannot take traced tensors.
    with compile_lock, without_dispatch_modes():
        known = _compiled[link.site]
        alike = [each for each in known if not each or each.is_for(link, sizes, torch_device)]
        calls = (each.call_at(sizes) for each in alike if each)
        if (call := next(filter(None, calls), None)) or len(alike) >= _MOST_COMPILES:
            return call
        known.append(None)  # a failure counts too
        known[-1] = made = _Compiled(link_at, sizes, torch_device)
        return made.call_at(sizes)
