"""The graph pass, for use with AOTInductor or with a backend of one's own."""

import hashlib
import inspect
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner.backends.cpu.hardware import cpu_device
from tuner.compiler import explain, freezing
from tuner.compiler.matching import value_of
from tuner.compiler.planning import Decision, Plan, Planner
from tuner.compiler.rewriting import serving_digest, swap_in
from tuner.compiler.sites import patterns
from tuner.compiler.tables import store_tables
from tuner.errors import TunerError, TunerWarning
from tuner.runtime import settings
from tuner.runtime.catalog import catalog
from tuner.runtime.library import CHECK_INPUTS
from tuner.runtime.policy import NO_RECORD, Policy
from tuner.support.paths import PathLike
from tuner.torch_internals.core import module_of
from tuner.torch_internals.inductor import CustomGraphPass, V, inductor_config
from tuner.workloads import registry

_EVERY_ROW = "SELECT " + ", ".join(
    f"(SELECT group_concat(id) FROM {name})" for name in ("races", "verdicts", "forgets")
)


@cache
def _patterns_digest() -> str:
    """Of the operators' packages, which have a say in what a graph becomes."""
    files = set()
    for module in filter(None, (inspect.getmodule(pattern) for _, pattern in patterns())):
        package = sys.modules[module.__name__.partition(".")[0]]
        files.add(Path(inspect.getfile(module)))
        files.update(file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def passes_in(setting: Any) -> list[Any]:
    """Inductor's settings for custom passes take one pass, several or none."""
    return list(setting) if isinstance(setting, list | tuple) else [setting] if setting else []


def apply_plan(graph: Graph, plan: Plan) -> None:
    if plan.swaps:
        swap_in(graph, plan.swaps)
        store_tables(graph)


def _drop_readers_of_metadata(graph: Graph) -> None:
    """An exported graph asks inner nodes for their sizes and types, which keeps a match from taking those nodes."""
    first_of: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:  # Inductor drops it too, but later
            graph.erase_node(node)
        elif isinstance(size := value_of(node), torch.SymInt):
            first = first_of.setdefault(size.node.expr, node)
            if first is not node and node.target is torch.ops.aten.sym_size.int:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _why_left_out(decision: Decision) -> str:
    has_no_record = decision.resolution.outcome in NO_RECORD and decision.resolution.wants_record
    return decision.why_not or ("it has no current record" if has_no_record and not decision.served else "")


def _finish_package(graph: Graph, plan: Plan) -> None:
    """Says what the package leaves out, and has it check its inputs."""
    for workload, reason in {each.subgraph.workload: _why_left_out(each) for each in plan.decisions}.items():
        if reason:
            warnings.warn(f"the package leaves {workload} to Inductor: {reason}", TunerWarning, stacklevel=1)
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.Tensor)]
    if inputs:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            graph.call_function(CHECK_INPUTS, (inputs[-1],)).meta["val"] = None


class InductorPass(CustomGraphPass):
    """Swaps in the operators that have a winning record. Set it as Inductor's `post_grad_custom_pre_pass`.

    Under Inductor's `freezing`, set it as `joint_custom_post_pass` instead: later, the weights are already packed.
    """

    def __init__(self, db: PathLike | None = None, *, borrow: bool = True) -> None:
        self._planner = Planner(db, borrow)

    def __call__(self, graph: Graph) -> None:
        if self not in passes_in(inductor_config.joint_custom_post_pass):
            self._rewrite(graph)
        elif inductor_config.freezing and not torch.is_grad_enabled():
            module = module_of(graph)
            with freezing.marked_constants(module):
                self._rewrite(module.graph)
        else:
            cause = "InductorPass is set as joint_custom_post_pass, which needs freezing and torch.no_grad()"
            settings.fall_back("joint pass", TunerError(cause))

    def _rewrite(self, graph: Graph) -> None:
        _drop_readers_of_metadata(graph)
        plan = self._planner.plan(graph)
        explain.report(plan)
        apply_plan(graph, plan)
        if V.aot_compilation is True:
            _finish_package(graph, plan)

    def uuid(self) -> str:
        """Inductor asks before it shows the graph, so every record counts as used."""
        policy = Policy.open(self._planner.db, borrow=self._planner.borrow)
        rows = catalog(policy.database).read(lambda database: list(database.query(_EVERY_ROW)))
        templates = [t for operator in registry.operators().values() for t in registry.templates(operator).values()]
        sources = [template.source_hash for template in templates]
        evidence = serving_digest(), _patterns_digest(), policy, rows, sources, settings.fingerprint(), cpu_device().key
        return hashlib.sha256(repr(evidence).encode()).hexdigest()
