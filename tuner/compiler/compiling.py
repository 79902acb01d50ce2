"""Runs Inductor on a graph, with our kernels wherever a record wins."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from tuner.compiler import counting, explain, freezing, guards
from tuner.compiler.attaching import copy_of, with_weights_attached
from tuner.compiler.epsilons import fix_epsilons
from tuner.compiler.fallback import or_plain_inductor
from tuner.compiler.inductor_pass import apply_plan, passes_in
from tuner.compiler.left_matmuls import pad_matmuls, reduce_vector_products
from tuner.compiler.planning import Plan, Planner
from tuner.compiler.sites import patterns, prepared_graphs
from tuner.errors import BadInputError
from tuner.runtime import settings
from tuner.torch_internals.core import module_of
from tuner.torch_internals.dynamo import without_aot_cache
from tuner.torch_internals.inductor import (
    CustomGraphPass,
    compile_fx,
    compile_fx_inner,
    inductor_config,
    select_decomp_table,
)
from tuner.torch_internals.releases import is_unchecked, plain_inductor

_PADDING, _DESCENT = "shape_padding", "coordinate_descent_tuning"


def _setting(config: Mapping[str, Any], name: str) -> Any:
    return config.get(name, getattr(inductor_config, name))


def _freezes(config: Mapping[str, Any]) -> bool:
    return _setting(config, "freezing") and not torch.is_grad_enabled()


def _run_inductor(
    compile_graph: Callable[..., Any], config: Mapping[str, Any], module: GraphModule, inputs: Sequence[Any]
) -> Any:
    """Two rewrites of matmuls would hide them from the matcher, and so wait for it: see `left_matmuls`."""
    added: dict[Any, Any] = {}
    for _, pattern in patterns():
        if simplify := getattr(pattern, "simplify", None):
            simplify(module)
        added.update(getattr(pattern, "decompositions", {}))
    fix_epsilons(module)
    with inductor_config.patch(dict(config)):
        decompositions = {**select_decomp_table(), **added}
    compile_graph = inductor_config.patch(_DESCENT, _setting(config, _DESCENT))(compile_graph)
    with without_aot_cache():
        return compile_fx(module, inputs, compile_graph, {**config, _PADDING: False, _DESCENT: False}, decompositions)


def compile_through(
    compile_graph: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], config: Mapping[str, Any]
) -> Any:
    """Hands each forward and backward graph to `compile_graph`, as the backend's matcher would see it.

    Under freezing its constants are marked, but nothing is folded or packed, and the weights are still arguments.
    """
    if not _freezes(config):
        return _run_inductor(compile_graph, config, module, inputs)

    def mark_and_compile(graph_module: GraphModule, *arguments: Any, **keywords: Any) -> Any:
        for part in [part for part in graph_module.modules() if isinstance(part, GraphModule)]:
            freezing.mark_constants(part)
        return compile_graph(graph_module, *arguments, **keywords)

    run = partial(_run_inductor, mark_and_compile, {**config, "freezing": False})
    return with_weights_attached(run, module, inputs)


def inductor_settings(mode: str | None, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read and checked as for the default backend."""
    return plain_inductor(mode, options or {}).config


@dataclass(frozen=True, eq=False)
class _BeforeFreezing(CustomGraphPass):
    """The last of Inductor's joint-graph passes, after which it freezes the graph."""

    rewrite: Callable[[Graph], Plan]
    users_passes: Sequence[Callable[..., None]]
    plans: list[Plan] = field(default_factory=list)

    def __call__(self, graph: Graph) -> None:
        module = module_of(graph)
        for run in self.users_passes:
            run(graph)
        with freezing.marked_constants(module):
            self.plans.append(self.rewrite(module.graph))
        freezing.mark_static_inputs(module.graph)

    def uuid(self) -> str:
        """Inductor's cache key holds the graph that these passes have already made."""
        return "tuner"


@dataclass(frozen=True, eq=False)
class Compiler:
    """It plans ahead of Inductor's cache: a hit there must still load kernels, log misses and be explained."""

    planner: Planner
    config: Mapping[str, Any]
    on_plan: Callable[[Plan], None] = explain.report

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        rewrite = partial(self._rewrite, pads=_setting(self.config, _PADDING), reduces=_setting(self.config, _DESCENT))
        if not _freezes(self.config):
            return _run_inductor(partial(_rewrite_and_compile, rewrite), self.config, module, inputs)
        ours = _BeforeFreezing(rewrite, passes_in(_setting(self.config, "joint_custom_post_pass")))
        config = {**self.config, "joint_custom_post_pass": ours}
        run = partial(_run_inductor, partial(_compile_frozen, ours.plans), config)
        return with_weights_attached(run, module, inputs)

    def _rewrite(self, graph: Graph, pads: bool, reduces: bool) -> Plan:
        plan = self.planner.plan(graph)
        self.on_plan(plan)
        apply_plan(graph, plan)
        if reduces:
            reduce_vector_products(graph)
        if pads:
            pad_matmuls(graph)
        module_of(graph).recompile()
        return plan


def _compile_planned(plans: Sequence[Plan], module: GraphModule, inputs: Sequence[Any], **arguments: Any) -> Any:
    arguments.pop("get_decomp_fn", None)  # our decompositions are done, and their table cannot be part of a cache key
    return counting.counted(compile_fx_inner(module, inputs, **arguments), module, plans)


def _compile_frozen(plans: Sequence[Plan], module: GraphModule, inputs: Sequence[Any], **arguments: Any) -> Any:
    arguments["static_input_idxs"] = freezing.static_inputs(module.graph)
    freezing.copy_constant_outputs(module.graph)
    uncached = {} if freezing.make_safe_to_cache(module) else {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with inductor_config.patch(uncached):
        return freezing.owning_its_constants(partial(_compile_planned, plans, module, inputs, **arguments))


def _following_switches(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A CUDA graph's replay reads no switch, so each setting gets its own compile, and verifying captures none."""
    if not config.get("triton.cudagraphs", inductor_config.triton.cudagraphs):
        return config
    guards.guard_value("tuner_switches_are_unchanged", settings.fingerprint)
    return {**config, "triton.cudagraphs": not settings.verifying()}


def _rewrite_and_compile(
    rewrite: Callable[[Graph], Plan], module: GraphModule, inputs: Sequence[Any], **arguments: Any
) -> Any:
    def ours(module: GraphModule) -> Any:
        return _compile_planned(list(map(rewrite, prepared_graphs(module, inputs))), module, inputs, **arguments)

    if not (arguments.get("is_backward") and is_unchecked()):
        return ours(module)
    # A backward graph is compiled when it first runs, which is after the backend has returned.
    return or_plain_inductor(
        lambda: ours(copy.deepcopy(module)), lambda: _compile_planned([], module, inputs, **arguments)
    )


def compile_with_options(
    module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Any:
    rest = dict(options)
    planner = Planner(rest.pop("db", None), rest.pop("borrow", True))
    if not isinstance(planner.borrow, bool):
        raise BadInputError(f"the option borrow must be True or False, not {planner.borrow!r}")
    if is_unchecked():
        guards.require_builder()
        module = copy_of(module)  # plain Inductor may yet need the graph as it was
    return Compiler(planner, _following_switches(inductor_settings(mode, rest)))(module, inputs)
