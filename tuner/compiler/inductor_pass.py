"""The post-grad pass, for use with a backend of one's own."""

import hashlib
import inspect
import sys
from functools import cache
from pathlib import Path

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from tuner.backends.cpu.hardware import cpu_device
from tuner.compiler import explain
from tuner.compiler.planning import Planner
from tuner.compiler.rewriting import swap_in
from tuner.runtime import settings
from tuner.runtime.catalog import catalog
from tuner.runtime.policy import Policy
from tuner.support.paths import PathLike
from tuner.workloads import registry

_EVERY_ROW = "SELECT (SELECT group_concat(id) FROM races), (SELECT group_concat(id) FROM verdicts)"


@cache
def _code_digest() -> str:
    """Of the packages that decide what a graph becomes: this one, and those of the operators."""
    patterns = [operator.pattern() for operator in registry.operators().values() if operator.pattern]
    files = set(Path(__file__).parent.glob("*.py"))
    for module in filter(None, map(inspect.getmodule, patterns)):
        package = sys.modules[module.__name__.partition(".")[0]]
        files.add(Path(inspect.getfile(module)))
        files.update(file for folder in getattr(package, "__path__", ()) for file in Path(folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def cache_key(*evidence: object) -> str:
    return hashlib.sha256(repr((_code_digest(), evidence)).encode()).hexdigest()


class InductorPass(CustomGraphPass):
    """Swaps in the operators that have a winning record. Set it as Inductor's `post_grad_custom_pre_pass`."""

    def __init__(self, db: PathLike | None = None, *, borrow: bool = True) -> None:
        self._planner = Planner(db, borrow)

    def __call__(self, graph: Graph) -> None:
        plan = self._planner.plan(graph)
        explain.report(plan)
        if plan.swaps:
            swap_in(graph, [decision.option for decision in plan.swaps], plan.policy)

    def uuid(self) -> str:
        """Inductor asks before it shows the graph, so every record counts as used."""
        policy = Policy.open(self._planner.db, borrow=self._planner.borrow)
        rows = catalog(policy.database).read(lambda database: list(database.query(_EVERY_ROW)))
        templates = [t for operator in registry.operators().values() for t in registry.templates(operator).values()]
        sources = [template.source_hash for template in templates]
        return cache_key(policy.text, rows, sources, settings.fingerprint(), cpu_device().key)
