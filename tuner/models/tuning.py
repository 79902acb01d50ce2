"""From a model to its records: extract, tune, and then verify on the whole model."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.backends.discovery import device_at
from tuner.compiler.planning import Planner
from tuner.database.records import Record
from tuner.database.store import Database
from tuner.errors import BadInputError, TunerWarning
from tuner.job.api import tune
from tuner.job.settings import Settings, read_settings
from tuner.models import verification
from tuner.models.example import Example, Model, is_on_meta, running
from tuner.models.extraction import (
    CoveredOperator,
    compile_settings,
    coverage_of,
    describe_coverage,
    requests_of,
    warn_if_forward_only,
)
from tuner.models.generation import is_generate
from tuner.models.inputs import read_examples
from tuner.models.layers import fewer_layers
from tuner.models.recipe import CUDA_GRAPHS
from tuner.models.summary import model_row
from tuner.models.tracing import Trace, traced
from tuner.runtime.settings import served_database
from tuner.support.paths import PathLike
from tuner.support.units import format_us
from tuner.terminal.output import say
from tuner.terminal.phases import phase
from tuner.torch_internals.inductor import inductor_config
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import Request

_DEFAULT_TIME_S = 120


@dataclass(frozen=True)
class TunedModel:
    """The times are NaN where the model was not timed."""

    eager_us: float
    inductor_us: float
    tuned_us: float
    records: list[Record]
    vetoes: dict[str, str]  # the reason, by workload
    _compile: Callable[[], Model] = field(repr=False, compare=False)

    def compile(self) -> Model:
        """A function that takes what the tuned one takes, and runs it as it was tuned. Its first call compiles.

        It has the same options, database, ranges of sizes, cache, and gradient and autocast modes. The model itself
        stays as it is, and shares its weights.
        """
        return self._compile()

    @property
    def speedup(self) -> float:
        """The speed-up over Inductor."""
        return self.inductor_us / self.tuned_us

    def __str__(self) -> str:
        times = {"eager": self.eager_us, "Inductor": self.inductor_us, "tuner": self.tuned_us}
        lines = []
        if not math.isnan(self.speedup):
            lines.append(f"{'':<10}{'time':>10}{'speed-up':>10}")
            lines += (f"{name:<10}{format_us(us):>10}{self.inductor_us / us:>9.2f}×" for name, us in times.items())
        won = sum(record.template != "torch" for record in self.records)
        lines.append(f"records: {len(self.records)}, faster than torch: {won}, vetoed: {len(self.vetoes)}")
        return "\n".join([*lines, *(f"vetoed {workload}: {reason}" for workload, reason in self.vetoes.items())])


def _advice(rows: Sequence[CoveredOperator]) -> str:
    """What to change in a model of which nothing can be tuned."""
    if not rows:
        return "it runs no matmul, convolution, attention, softmax or norm; tune your own kernels with tuner.tunable"
    largest = f"{rows[0].workload or rows[0].operator}: {rows[0].reason}"
    if rows[0].workload:
        return f"{largest}. Convert the model to a type that `tuner ops` lists, such as with model.float()"
    return f"{largest}. Call model.eval(), and use the operators that `tuner ops` lists"


def _main_device(trace: Trace) -> Device:
    """A model that uses an accelerator is tuned for it, and not for the operators that it leaves on the host."""
    return device_at(min(trace.torch_devices, key=lambda each: (backend(each.type).USES_HOST_CORES, each.index or 0)))


def _tunable(trace: Trace) -> list[Request]:
    if not trace.torch_devices:
        return []
    device = _main_device(trace)
    requests = requests_of(trace, device, with_rivals=True)
    return [request for request in requests if usable_templates(request.workload, device)]


def _asks_for_cuda_graphs(config: Mapping[str, Any], mode: str | None) -> bool | None:
    """None where the caller has left that open."""
    return config.get(CUDA_GRAPHS, True if inductor_config.triton.cudagraphs else None if mode is None else False)


def _shortened(model: Any, keywords: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A call that asks for more than tokens, such as Whisper's timestamps, may look at any layer."""
    wants_more = any(name.startswith(("return_", "output_")) for name in keywords)
    return fewer_layers(model.__self__) if is_generate(model) and not wants_more else nullcontext()


def _on_the_callers_cache(opened: AbstractContextManager[Example], config: Mapping[str, Any]) -> list[Request]:
    """The workloads of `generate` where it cannot have our static cache, as after `model.compile()`."""
    with opened as example:
        if not (decoders := [part for part, extents in example.recipe.extents.items() if extents]):
            return []
        with traced(replace(example, recipe=replace(example.recipe, parts=decoders)), config) as trace:
            return _tunable(trace)


def _tune(requests: Sequence[Request], device: Device, settings: Settings) -> list[Record]:
    say(f"Tuning {len(requests)} workloads" + (f" for up to {settings.time_s:.0f} s..." if settings.time_s else "..."))
    threads = device.cores if backend(device.kind).USES_HOST_CORES else None  # those that the model will run with
    budget: dict[str, Any] = {"trials": settings.trials, "time": settings.time_s, "seed": settings.seed}
    return tune(requests, **budget, device=device.kind, threads=threads, db=settings.db, progress=True)


def tune_model(
    model: Model,
    example_inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
    verify: bool = True,
    time: str | float | None = None,
    trials: int | None = None,
    seed: int = 0,
    mode: str | None = None,
    db: PathLike | None = None,
) -> TunedModel:
    """Tunes the model's workloads, then times the model and vetoes the records that slow it. Prints to stderr.

    The inputs, `examples` and `options` are as for `extract`, and `mode` is as for torch.compile. The result's
    `compile()` gives the tuned model.

    `time` bounds the tuning, and is two minutes unless `trials` is given. Tracing comes on top, and so do compiling and
    timing the model, which `verify=False` skips.
    """
    config, options = compile_settings(mode, options), {"mode": mode, **(options or {})}
    time = _DEFAULT_TIME_S if time is None and trials is None else time
    settings = read_settings(db=served_database(db or options.get("db")), time=time, trials=trials, seed=seed)
    Database.read(settings.db, missing_ok=True).close()  # refuses a file that is not ours before the slow steps
    if is_on_meta(model, example_inputs, kwargs, examples):
        raise BadInputError("a model on the meta device cannot be timed: use tuner.tune(tuner.extract(model, inputs))")
    cuda_graphs = _asks_for_cuda_graphs(config, options["mode"])
    config.pop(CUDA_GRAPHS, None)  # the recipe sets it for each graph
    options = {**({"freezing": True} if inductor_config.freezing else {}), **options, "db": settings.db.absolute()}
    keywords = read_examples(example_inputs, kwargs, examples)[0].kwargs
    run = partial(running, model, example_inputs, kwargs, examples)
    with ExitStack() as stack:
        with phase("Tracing the model"):
            with _shortened(model, keywords):
                others = _on_the_callers_cache(run(), config) if is_generate(model) else []
            if not verify:
                stack.enter_context(_shortened(model, keywords))
            example = stack.enter_context(run())
            example = replace(example, recipe=example.recipe.fastest(cuda_graphs))
            trace = stack.enter_context(traced(example, config))
            rows, requests = coverage_of(trace), _tunable(trace)
        listed = {request.workload for request in requests}
        requests += [replace(other, count=1) for other in others if other.workload not in listed]
        serve = partial(example.recipe.served, example.model, options)
        warn_if_forward_only(example, stacklevel=3)
        say(describe_coverage(rows))
        if not requests:
            warnings.warn(f"no template takes any operator of this model: {_advice(rows)}", TunerWarning, stacklevel=2)
            return TunedModel(math.nan, math.nan, math.nan, [], {}, serve)
        records = _tune(requests, _main_device(trace), settings)
        planner = Planner(settings.db, options.get("borrow", True))
        found = verification.verify(trace, planner) if verify else verification.Verification({}, [])
        used = options | ({CUDA_GRAPHS: True} if example.recipe.cuda_graphs else {})
        row = model_row(trace, _main_device(trace), planner, used, found)
        with Database.write(settings.db) as database:
            database.add([*found.verdicts, row])
    eager_us, inductor_us, tuned_us = (found.times_us.get(name, math.nan) for name in ("eager", "inductor", "tuned"))
    vetoes = {verdict.workload: verdict.reason for verdict in found.verdicts if verdict.vetoed}
    result = TunedModel(eager_us, inductor_us, tuned_us, records, vetoes, serve)
    say(str(result))
    return result
