"""Lists the workloads of a model, with the matcher that the backend uses. Nothing is compiled to code."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from functorch.compile import make_boxed_func
from torch.fx import GraphModule

from tuner.compiler.backend import compile_through, inductor_settings
from tuner.compiler.example import NEEDS_VALUES, Example, Model, running
from tuner.compiler.sites import Site, find_sites, prepared_graphs
from tuner.errors import BadInputError
from tuner.workloads.workload import Request, Workload


def sites_run(example: Example, mode: str | None = None) -> list[Site]:
    """Each site of one call of the model, as often as its graph runs."""
    met: list[Site] = []

    def record(module: GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
        sites = [site for graph in prepared_graphs(module, inputs) for site in find_sites(graph)]
        module.recompile()

        def run(*arguments: Any) -> Any:
            met.extend(sites)
            return module(*arguments)

        return make_boxed_func(run)

    config = inductor_settings(mode)
    example.prepare(example.compiled(lambda module, inputs: compile_through(record, module, inputs, config)))()
    return met


def counted(workloads: Iterable[Workload], model: Model) -> list[Request]:
    origin = getattr(model, "__name__", type(model).__name__)
    return [Request(workload, count, origin=origin) for workload, count in Counter(workloads).items()]


def extract(model: Model, example_inputs: Any = (), kwargs: Mapping[str, Any] | None = None) -> list[Request]:
    """The workloads of one call of the model, each with its `workload` and `count`, in the order of first use.

    `example_inputs` is a tensor, a tuple of arguments or a dictionary of keyword arguments.
    A model on the meta device is traced as if on the best device present, and its weights are never allocated.
    """
    with running(model, example_inputs, kwargs) as example:
        try:
            return counted((site[0].workload for site in sites_run(example)), model)
        except NEEDS_VALUES as error:
            raise BadInputError(f"the model reads a tensor's values ({error.func}), so it needs real weights") from None
