"""Traces a model once, to list its workloads and then to compile it in several ways."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from functorch.compile import make_boxed_func
from torch.fx import GraphModule

from tuner.compiler.compiling import compile_through
from tuner.compiler.covering import worth_tuning
from tuner.compiler.sites import Subgraph
from tuner.compiler.symbolic import SymbolicWorkload, Values, size_arguments
from tuner.database.rows import LayerSite
from tuner.errors import BadInputError
from tuner.models.example import NEEDS_VALUES, Example, Model
from tuner.models.generation import Generation
from tuner.models.heavy import TO_BE_TRACED, HeavyOperator, heavy_node, heavy_operator, is_heavy
from tuner.models.inputs import Span
from tuner.models.layers import times_repeated
from tuner.models.outline import outline
from tuner.torch_internals.core import TorchDispatchMode
from tuner.torch_internals.dynamo import (
    PARAMETER_SOURCES,
    SOURCE,
    USER_STACKS,
    CompileContext,
    TracingContext,
    compile_context,
    tracing,
)
from tuner.torch_internals.inductor import inductor_config

Backend = Callable[[GraphModule, Sequence[Any]], Any]
_NOT_TRACED = "it runs outside the graphs that torch.compile captures"


@dataclass(eq=False)
class TracedGraph:
    """A forward or backward graph, as the backend sees it."""

    sites: Counter[SymbolicWorkload]
    unmatched: Counter[HeavyOperator]
    spans: Mapping[int, Span]  # of the inputs that it was traced with
    runs: list[Values] = field(default_factory=list)  # its dynamic sizes, each time that it ran
    rivals: Counter[SymbolicWorkload] = field(default_factory=Counter)  # the sites of other covers that could win
    outline: list[LayerSite] = field(default_factory=list)
    spared_steps: list[int] = field(default_factory=list)  # of `generate`, for which some of `runs` stand


class _Run(NamedTuple):
    graph: TracedGraph
    values: Values
    step: int  # of `generate`


class _OutsideGraphs(TorchDispatchMode):
    """Counts the heavy operators that run eagerly, such as those of an LSTM."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[HeavyOperator] = Counter()
        self.is_inside = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self.is_inside and (heavy := heavy_operator(func, args, result)):
            self.operators[replace(heavy, reason=_NOT_TRACED + TO_BE_TRACED.get(heavy.name, ""))] += 1
        return result


def counted(subgraphs: Iterable[Subgraph]) -> Counter[SymbolicWorkload]:
    counts: Counter[SymbolicWorkload] = Counter()
    for subgraph in subgraphs:
        counts[SymbolicWorkload.of(subgraph)] += times_repeated([subgraph.anchor, *subgraph.nodes])
    return counts


def _copy_of(module: GraphModule) -> GraphModule:
    """Compiling edits a graph. The copy shares the weights, and keeps what Dynamo notes for AOTAutograd."""
    copied = GraphModule(module, copy.deepcopy(module.graph))
    for name, value in vars(module).items():
        if name in ("meta", PARAMETER_SOURCES, USER_STACKS):
            setattr(copied, name, copy.copy(value))
    placeholders = (each.graph.find_nodes(op="placeholder") for each in (module, copied))
    for original, placeholder in zip(*placeholders, strict=True):
        vars(placeholder)[SOURCE] = vars(original)[SOURCE]
    return copied


class _CapturedGraph:
    """A graph from Dynamo, with the context in which a backend can compile it after Dynamo has finished."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._inputs, self._options = _copy_of(module), list(inputs), dict(options)
        self._tracing, self._compiling = TracingContext.get(), CompileContext.get()
        self.compiled: dict[Backend, Callable[..., Any]] = {}

    def compile(self, backend: Backend) -> None:
        shape_env = self._tracing.fake_mode and self._tracing.fake_mode.shape_env
        with tracing(self._tracing), compile_context(self._compiling), patch.object(shape_env, "frozen", False):
            self.compile_as_given(backend, _copy_of(self._module), list(self._inputs))

    def compile_as_given(self, backend: Backend, module: GraphModule, inputs: Sequence[Any]) -> None:
        with inductor_config.patch(self._options):
            self.compiled[backend] = backend(module, inputs)


class Trace:
    """What the example's calls ran. `variant` gives the model under another backend, without tracing it again."""

    def __init__(self, example: Example, config: Mapping[str, Any]) -> None:
        self.example, self.config = example, config
        self.graphs: list[TracedGraph] = []  # in the order of their first run
        self.torch_devices: set[torch.device] = set()
        self.generated_operators: set[str] = set()  # those for which Inductor writes code, rather than call a library
        self._outside = _OutsideGraphs()
        self._runs: list[_Run] = []
        self._spans: Mapping[int, Span] = {}
        self._backend: Backend = self._listing
        self._model = example.compiled(self._capture)

    @property
    def outside_graphs(self) -> Counter[HeavyOperator]:
        return self._outside.operators

    def _capture(self, module: GraphModule, inputs: Sequence[Any], options: Any = None) -> Callable[..., Any]:
        """`options` are Inductor's for this graph alone: a decoding step has CUDA graphs, and its prefill has none."""
        graph = _CapturedGraph(module, inputs, options or {})
        graph.compile_as_given(self._backend, module, inputs)

        def run(*arguments: Any) -> Any:
            if self._backend not in graph.compiled:
                graph.compile(self._backend)
            return graph.compiled[self._backend](*arguments)

        return run

    def _listing(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """A backend that notes the sites, and runs the graph without generating code."""
        return compile_through(self._list_sites, module, inputs, self.config)

    def _list_sites(self, module: GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
        with patch.object(self._outside, "is_inside", True):
            subgraphs, rivals = worth_tuning(module, inputs)
        self.torch_devices.update(subgraph.torch_device for subgraph in subgraphs)
        for subgraph in subgraphs:
            if not any(is_heavy(node.target) for node in subgraph.nodes):
                self.generated_operators.add(subgraph.workload.operator.name)
        matched = {node for subgraph in subgraphs for node in subgraph.nodes}
        nodes = (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)
        graph = TracedGraph(
            counted(subgraphs), Counter(), self._spans, rivals=counted(rivals), outline=outline(subgraphs)
        )
        for node in nodes:
            if node not in matched and (heavy := heavy_node(node)):
                graph.unmatched[heavy] += times_repeated([node])
        symbols, model = size_arguments(module), self.example.model
        module.recompile()

        def run(*arguments: Any) -> Any:
            values = {symbol: arguments[position] for position, symbol in symbols.items()}
            self._runs.append(_Run(graph, values, model.steps.taken if isinstance(model, Generation) else 0))
            with patch.object(self._outside, "is_inside", True):
                return module(*arguments)

        return make_boxed_func(run)

    def _later_steps(self) -> Iterator[_Run]:
        """The runs of the steps that `generate` was spared: each size goes on growing as it did in the last step."""
        if not isinstance(model := self.example.model, Generation):
            return
        last, before = ([run for run in self._runs if run.step == model.steps.taken - back] for back in (0, 1))
        for run, earlier in zip(last, before if len(before) == len(last) else last, strict=True):
            growth = {symbol: size - earlier.values.get(symbol, size) for symbol, size in run.values.items()}
            for step in range(1, model.steps.left_out + 1):
                values = {symbol: run.values[symbol] + step * by for symbol, by in growth.items()}
                yield _Run(run.graph, values, run.step + step)

    def run_examples(self) -> None:
        for index, inputs in enumerate(self.example.calls):
            self._spans, self._runs = inputs.spans, []
            call = self.example.prepare(self._model, index)
            try:
                with self._outside:
                    call()
            except NEEDS_VALUES as error:
                raise BadInputError(
                    f"the model reads a tensor's values ({error.func}), so it needs real weights"
                ) from None
            later = list(self._later_steps())
            for run in later:
                run.graph.spared_steps.append(run.step)
            for run in [*self._runs, *later]:
                if not run.graph.runs:
                    self.graphs.append(run.graph)
                run.graph.runs.append(run.values)

    def variant(self, backend: Backend) -> Model:
        def run(*args: Any, **kwargs: Any) -> Any:
            self._backend = backend
            return self._model(*args, **kwargs)

        return run


@contextmanager
def traced(example: Example, config: Mapping[str, Any]) -> Iterator[Trace]:
    """`config` is Inductor's. Dynamo reads `freezing` too, and only from the global switch."""
    with inductor_config.patch({name: value for name, value in config.items() if name == "freezing"}):
        trace = Trace(example, config)
        trace.run_examples()
        yield trace
