"""Whole models in bfloat16 on a GPU: ours beside Inductor and its max-autotune, with and without CUDA graphs.

python benchmarks/gpu_models.py [--models bert-1 llama-1b] [--time 120s] [--search bert-1] [--output FOLDER]

Each model and contender has a process, so they compile side by side. One job then tunes all the models' workloads, and
the contenders take turns on the idle card. With no GPU, it rehearses on cut-down models.
"""

import argparse
import gc
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from contest import print_header, print_row
from gpu_model_zoo import MODELS, Case, build

import tuner
from tuner.backends.discovery import resolve_kind
from tuner.models.example import running
from tuner.models.extraction import compile_settings, requests_of
from tuner.models.tracing import traced
from tuner.workers import standby
from tuner.workers.locks import device_lock

CONTENDERS = {"inductor": None, "max-autotune": "max-autotune-no-cudagraphs", "ours": None}  # with torch's mode
Key = tuple[str, str]  # a model and a contender
_STEPS_CHECKED = 3  # so that a decoding step reads what the ones before it wrote
_TIMES_EAGERS_ERROR = 2
_TURN_S, _MOST_CALLS_IN_A_TURN = 0.03, 60  # the calls of a turn must fit in the KV cache
_TRIALS_AGAIN, _TIME_AGAIN = 4, "20s"
_LARGE_BYTES = 1 << 30  # of a model's weights
_started = time.monotonic()


class Turn(NamedTuple):
    """Of one call, in microseconds. Where the two are alike, the host sets the pace."""

    total: float
    host: float


def _free_memory() -> None:
    """Torch keeps what it has freed for this process, and two dozen of them share the card."""
    gc.collect()
    torch.cuda.empty_cache()


class Contender:
    """Lives in a process of its own."""

    def __init__(self, name: str, contender: str, options: argparse.Namespace) -> None:
        torch.set_grad_enabled(False)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(options.work.resolve() / "inductor" / f"{name}-{contender}")
        torch._inductor.config.compile_threads = 1
        torch._inductor.config.freezing = MODELS[name].is_frozen  # the option alone does not freeze plain Inductor
        self.name, self.kind, self.db = name, options.device, options.db
        self.backend, self.mode = "tuner" if contender == "ours" else "inductor", CONTENDERS[contender]
        self.case, self.compiled = build(name, self.kind, torch.bfloat16), {}
        self.finish = torch.get_device_module(self.kind).synchronize

    def _options(self, graphs: bool) -> dict[str, Any]:
        ours = {"db": self.db} if self.backend == "tuner" else {}
        return torch._inductor.list_mode_options(self.mode or "default") | {"triton.cudagraphs": graphs} | ours

    def _step(self, model: Callable[..., Any], case: Case | None = None) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return model(**(case or self.case).inputs)[0]

    def _output(self, model: Callable[..., Any], case: Case) -> torch.Tensor:
        case.rewind()
        return [self._step(model, case).float().clone() for _ in range(_STEPS_CHECKED)][-1]

    @cached_property
    def _expected(self) -> torch.Tensor:
        """The output in float32. Large models take turns, since the card could not hold all their copies at once."""
        is_large = sum(weight.nbytes for weight in self.case.model.parameters()) > _LARGE_BYTES
        with device_lock("gpu-models") if is_large else nullcontext():
            exact = build(self.name, self.kind, torch.float32)
            expected = self._output(exact.model, exact).cpu()
            del exact
            _free_memory()
        return expected

    def workloads(self) -> list[tuple[str, int]]:
        """Those that tune_model would tune."""
        config = compile_settings(None, self._options(True))
        with running(self.case.model, self.case.inputs) as example, traced(example, config) as trace:
            return [(request.workload.text, request.count) for request in requests_of(trace, with_rivals=True)]

    def search(self) -> str:
        """Only tune_model's search over the graph. A job for each model would race while the others use the card."""
        self.case.rewind()
        with patch("tuner.models.tuning.tune", return_value=[]):
            return str(tuner.tune_model(self.case.model, self.case.inputs, options=self._options(True)))

    def compile(self, graphs: bool) -> dict[str, Any]:
        """The errors are relative to the norm of a float32 model's output."""
        expected, start = self._expected, time.monotonic()
        fast = self.compiled[graphs] = torch.compile(
            self.case.model, backend=self.backend, options=self._options(graphs)
        )
        self._output(fast, self.case)
        outputs = self._output(fast, self.case), self._output(self.case.model, self.case)
        error, eagers = (((output.cpu() - expected).norm() / expected.norm()).item() for output in outputs)
        sites = list(map(str, tuner.explain_compile())) if self.backend == "tuner" else []
        return {"error": error, "eager's error": eagers, "sites": sites, "seconds": time.monotonic() - start}

    def turn(self, graphs: bool) -> Turn:
        self.case.rewind()
        self._step(self.compiled[graphs])
        self.finish()
        start, calls = time.perf_counter(), 0
        while calls < _MOST_CALLS_IN_A_TURN and time.perf_counter() - start < _TURN_S:
            self._step(self.compiled[graphs])
            calls += 1
        queued = time.perf_counter()
        self.finish()
        return Turn(1e6 * (time.perf_counter() - start) / calls, 1e6 * (queued - start) / calls)

    def kernels(self) -> list[str]:
        """Calls and microseconds. A dependent kernel's time includes its wait, so the sum can exceed the whole."""
        with torch.profiler.profile(acc_events=True):  # its slow start needs no idle card
            self.case.rewind()
        with device_lock("gpu-models"), torch.profiler.profile(acc_events=True) as profile:
            self._step(self.compiled[True])
            self.finish()
        events = (event for event in profile.key_averages() if event.device_type.name == "CUDA")
        ordered = sorted(events, key=lambda event: -event.device_time_total)
        return [f"{event.count:4} {event.device_time_total:8.1f}  {event.key[:90]}" for event in ordered]


def _become(*arguments: Any) -> None:
    global _contender
    _contender = Contender(*arguments)


def _do(method: str, *arguments: Any) -> Any:
    answer = getattr(_contender, method)(*arguments)
    if method != "turn":
        _free_memory()
    return answer


def say(text: str) -> None:
    print(f"[{time.monotonic() - _started:3.0f} s] {text}", flush=True)


class Contest:
    """A contender that fails or hangs is reported and dropped, since the others' figures are still worth having."""

    def __init__(self, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("forkserver")
        # Importing Inductor or transformers starts the CUDA driver, which a forked process could then not use.
        context.set_forkserver_preload(["torch._dynamo"])
        self.processes = {
            (name, contender): ProcessPoolExecutor(1, context, _become, (name, contender, options))
            for contender in reversed(options.contenders)
            for name in options.models
        }
        self.failures: list[str] = []
        self._patience_s = options.patience

    def ask(self, wanted: Callable[[Key], bool], method: str, *arguments: Any) -> dict[Key, Future]:
        return {key: pool.submit(_do, method, *arguments) for key, pool in self.processes.items() if wanted(key)}

    def answers(self, asked: Mapping[Key, Future]) -> dict[Key, Any]:
        deadline, found = time.monotonic() + self._patience_s, {}
        for key, future in asked.items():
            try:
                if key in self.processes:
                    found[key] = future.result(max(0, deadline - time.monotonic()))
            except Exception as error:
                self.failures.append(" ".join(key))
                say(f"{' '.join(key)} failed: {error!r:.300}\n{str(error.__cause__)[-2500:]}")
                for process in self.processes.pop(key)._processes.values():
                    process.kill()
        return found

    def turns(self, compiled: Mapping[bool, Mapping[Key, Any]], rounds: int) -> dict[tuple[Key, bool], list[Turn]]:
        turns: dict[tuple[Key, bool], list[Turn]] = {
            (key, graphs): [] for graphs in compiled for key in compiled[graphs]
        }
        for _ in range(rounds):
            for (key, graphs), taken in sorted(turns.items()):
                taken += self.answers(self.ask(key.__eq__, "turn", graphs)).values()
        return turns


def print_table(times: Mapping[tuple[Key, bool], float], options: argparse.Namespace) -> None:
    headings = ["Model", "Inductor", "max-autotune", "Ours", "Against the best", "Inductor, no graphs", "Ours", "Ratio"]
    print_header("Microseconds, in bfloat16", headings)
    ratios: dict[bool, list[float]] = {True: [], False: []}
    for name in options.models:
        cells = []
        for graphs, contenders in ((True, CONTENDERS), (False, ("inductor", "ours"))):
            *peers, ours = row = [times.get(((name, contender), graphs)) for contender in contenders]
            cells += [f"{us:,.0f}" if us else "-" for us in row]
            if ours and any(peers):
                ratios[graphs].append(min(filter(None, peers)) / ours)
            cells.append(f"{ratios[graphs][-1]:.2f}×" if ours and any(peers) else "-")
        print_row(MODELS[name].title, *cells)
    with_graphs, without = (f"{geometric_mean(each):.2f}×" if each else "-" for each in ratios.values())
    print_row("Geometric mean", "", "", "", with_graphs, "", "", without)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--time", default="120s", help="for tuning all the models' workloads; 0 uses the stored records"
    )
    parser.add_argument("--trials", type=int, help="the most for one workload")
    parser.add_argument("--search", nargs="*", choices=MODELS, default=list(MODELS), help="whose graphs are searched")
    parser.add_argument("--work", type=Path, default=Path("build/gpu-models"), help="keeps Inductor's caches")
    parser.add_argument("--output", type=Path, help="for the database and each model's kernels; by default WORK")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--patience", type=float, default=300, help="the most seconds for one stage")
    options = parser.parse_args()
    options.output, options.device = options.output or options.work, resolve_kind()
    options.output.mkdir(parents=True, exist_ok=True)
    options.db = options.output / "models.db"
    return options


def tune(rows: Sequence[tuple[str, int]], options: argparse.Namespace) -> None:
    """A workload with no record, or whose race was disturbed and not won, would break its chain, so it runs again."""
    shapes = options.output / "models.txt"
    shapes.write_text("".join(f"{text} count={count}\n" for text, count in rows))
    records = tuner.tune(shapes, trials=options.trials, time=options.time, db=options.db, progress=True)
    decided = {record.workload for record in records if record.template != "torch" or not record.provisional}
    if undecided := sorted(dict(rows).keys() - decided):
        say(f"tuning again: {' '.join(undecided)}")
        with suppress(tuner.TunerError):  # none has a record this time either, which the first job has reported
            tuner.tune(undecided, trials=_TRIALS_AGAIN, time=_TIME_AGAIN, db=options.db, progress=True)
    standby.stop_kept()  # or they would stop half a minute later, perhaps during someone's turn


def is_ours(key: Key) -> bool:
    return key[1] == "ours"


def main() -> None:
    options = parse_options()
    contest = Contest(options)
    listing = contest.ask(is_ours, "workloads")
    peers = contest.ask(lambda key: not is_ours(key), "compile", True)
    plain_peers = contest.ask(lambda key: key[1] == "inductor", "compile", False)
    rows = [row for rows in contest.answers(listing).values() for row in rows]
    compiled = {True: contest.answers(peers), False: contest.answers(plain_peers)}
    say(f"the peers have compiled; tuning {len(dict(rows))} workloads")
    if rows and options.time != "0":
        tune(rows, options)
    say("tuned")
    for key, text in contest.answers(
        contest.ask(lambda key: is_ours(key) and key[0] in options.search, "search")
    ).items():
        say(f"searched {key[0]}\n{text}")
    for graphs, asked in {graphs: contest.ask(is_ours, "compile", graphs) for graphs in compiled}.items():
        compiled[graphs] |= contest.answers(asked)
    say("ours have compiled")
    turns = contest.turns(compiled, options.rounds)
    times = {entry: median(turn.total for turn in taken) for entry, taken in turns.items() if taken}
    print_table(times, options)
    peer_times = {key: us for (key, graphs), us in times.items() if graphs and not is_ours(key)}
    best_peers = {key[0]: key for key in sorted(peer_times, key=peer_times.get, reverse=True)}.values()
    kernels = contest.answers(contest.ask(lambda key: is_ours(key) or key in best_peers, "kernels"))
    with (options.output / "kernels.txt").open("w") as file:
        for key in sorted(kernels):
            facts = compiled[True][key]
            heading = f"== {' '.join(key)}: {times[key, True]:.1f} µs; error {facts['error']:.1e}"
            each = ", ".join(f"{turn.total:.0f} ({turn.host:.0f})" for turn in turns[key, True])
            print(
                heading,
                f"each turn, with the host's share: {each}",
                *facts["sites"],
                *kernels[key],
                "",
                sep="\n",
                file=file,
            )
    (options.output / "models.json").write_text(json.dumps([[*key, graphs, us] for (key, graphs), us in times.items()]))
    checked = ((key, facts) for each in compiled.values() for key, facts in each.items())
    for key, facts in checked:
        if not facts["error"] < _TIMES_EAGERS_ERROR * facts["eager's error"]:
            contest.failures.append(f"{' '.join(key)}, whose error is {facts['error']:.1e}")
    if contest.failures:
        raise SystemExit(f"failed: {'; '.join(contest.failures)}")


if __name__ == "__main__":
    main()
