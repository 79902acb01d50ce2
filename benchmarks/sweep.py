"""Checks and times every legal schedule of some templates, or a sample, without a search. Exits with 1 on any fault.

python benchmarks/sweep.py WORKLOAD_OR_FILE... [--only hopper] [--sample 200] [--baselines] [--output sweep.csv]

The output is a CSV file of trials, which `tuner replay` reads. Schedules are timed as trials are. With --baselines,
each workload's best is then timed beside torch's calls, as in a race.
"""

import argparse
import csv
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tuner.backends import backend, hardware
from tuner.backends import cache as binaries
from tuner.backends.device import Device
from tuner.backends.discovery import device_at, resolve_kind
from tuner.checking.check import Check, many_copies
from tuner.definitions import Call
from tuner.errors import BuildError
from tuner.inputs import read_inputs
from tuner.measuring.preparing import PreparedSets, preparing
from tuner.program import settled
from tuner.source import Source
from tuner.space import Candidate, schedule_text
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

COLUMNS = ("workload", "device", "template", "schedule", "status", "time_us", "log")
FORK = multiprocessing.get_context("fork")  # children inherit torch, and this process never touches the device
Outcome = tuple[str, float | None, str]  # a status, a time and a log


@cache
def timer() -> Any:
    kind = resolve_kind()
    return hardware(kind).timer(device_at(torch.device(kind)))


def own_device() -> Device:
    return timer().device


def sources_of(text: str, candidate: Candidate, device: Device) -> Sequence[Source]:
    workload = parse_workload(text, device.kind)
    template = registry.templates(workload.operator)[candidate.template]
    return template.implementation().sources(workload, candidate.schedule, device)


def build(source: Source) -> str | None:
    try:
        binaries.build(source)
    except BuildError as error:
        return str(error)
    return None


@cache
def module_of(source: Source) -> Any:
    return binaries.load(binaries.build(source))


class Bench:
    """One workload's arguments on the device."""

    def __init__(self, text: str) -> None:
        timer().make_room(0)
        self.text, self.workload = text, parse_workload(text, own_device().kind)
        self.problem = self.workload.operator.problem()
        arguments = self.problem.make_arguments(self.workload, torch.Generator(timer().torch_device).manual_seed(0))
        self.check = Check(self.problem, arguments)
        count = math.ceil(2 * own_device().last_cache_bytes / self.workload.operator.bytes_moved(self.workload))
        self.sets = PreparedSets(many_copies(arguments, min(count, 64)))
        self.launches = 0

    def bind(self, candidate: Candidate) -> Call:
        device, template = own_device(), registry.templates(self.workload.operator)[candidate.template]
        modules = list(map(module_of, sources_of(self.text, candidate, device)))
        return template.implementation().bind(modules, self.workload, candidate.schedule, device, self.check.arguments)

    def measure(self, call: Call, racing: bool = False) -> Outcome:
        if fault := self.check.fault(preparing(call)):
            return "wrong", None, fault
        sets, positions = self.sets(call), self.problem.settled()
        self.launches = self.launches or timer().calibrate(call, sets)
        with settled(x for each in sets for at, x in enumerate(each) if at in positions and torch.is_tensor(x)):
            sample = timer().sampler(call, sets, racing, self.launches)
        return "ok", median(sample() for _ in range(9 if racing else 3)), ""


bench_of = lru_cache(1)(Bench)


def trial(text: str, candidate: Candidate, racing: bool = False) -> Outcome:
    bench = bench_of(text)
    return bench.measure(bench.bind(candidate), racing)


def baselines_of(text: str) -> dict[str, float | str]:
    bench, times = bench_of(text), dict[str, float | str]()
    with bench.problem.torch_settings(bench.workload):
        for name, call in bench.problem.baselines(bench.workload).items():
            try:
                status, time_us, _ = bench.measure(call, racing=True)
                times[name] = round(time_us, 2) if time_us else status
            except RuntimeError:
                times[name] = "refused"
    return times


class DeviceProcess(ExitStack):
    """Runs functions in a child that holds the device, and replaces the child after an error or a hang."""

    def __init__(self) -> None:
        super().__init__()
        self._start()

    def _start(self) -> None:
        self._pool = self.enter_context(ProcessPoolExecutor(1, FORK))
        self._pid = self._pool.submit(os.getpid).result()

    def run(self, function: Callable[..., Any], *arguments: Any, timeout_s: float = 60) -> Any:
        try:
            return self._pool.submit(function, *arguments).result(timeout_s)
        except Exception as error:
            if not isinstance(error, BrokenExecutor):
                os.kill(self._pid, signal.SIGKILL)
            self._start()
            raise RuntimeError(f"{type(error).__name__}: {error}") from None


def listed(text: str, device: Device, options: argparse.Namespace) -> list[Candidate]:
    """The default schedule of each template, and then the others in a random order."""
    workload, candidates = parse_workload(text, device.kind), []
    for template in usable_templates(workload, device):
        if any(part in template.name for part in options.only):
            space = template.implementation().space(workload, device)
            schedules = list((space.without_heuristics() if options.no_heuristics else space).legal())
            count = min(options.sample or len(schedules), len(schedules))
            drawn = random.Random(f"{options.seed} {text}").sample(schedules, count)
            candidates += [Candidate(template.name, schedule) for schedule in (*schedules[:1], *drawn)]
    return list(dict.fromkeys(candidates))


def outcomes(
    text: str, builds: dict[Candidate, list[Future]], process: DeviceProcess
) -> Iterator[tuple[Candidate, Outcome]]:
    process.run(prepare, text)
    for candidate, futures in builds.items():
        if log := next(filter(None, (future.result() for future in futures)), None):
            yield candidate, ("build_error", None, log)
            continue
        try:
            yield candidate, process.run(trial, text, candidate, timeout_s=10)
        except RuntimeError as error:
            yield candidate, ("run_error", None, str(error))
            process.run(prepare, text)


def prepare(text: str) -> None:
    bench_of(text)


def report(text: str, times_us: dict[Candidate, float], process: DeviceProcess | None) -> None:
    print(f"{text}: {len(times_us)} right")
    for name in dict.fromkeys(candidate.template for candidate in times_us):
        own = [candidate for candidate in times_us if candidate.template == name]
        best = min(own, key=times_us.__getitem__)
        print(f"  {name}: first {times_us[own[0]]:.2f} µs, best {times_us[best]:.2f} {schedule_text(best.schedule)}")
    if process and times_us:
        _, own_us, _ = process.run(trial, text, min(times_us, key=times_us.__getitem__), True)
        print(f"  as in a race: ours {own_us:.2f}, {process.run(baselines_of, text)}")
    sys.stdout.flush()


def sweep(
    texts: Sequence[str], choose: Callable[[str, Device, Any], Iterable[Candidate]], options: argparse.Namespace
) -> int:
    """Returns the number of faults. Later workloads are built while earlier ones are timed, except on a CPU."""
    faults, deadline = 0, time.monotonic() + options.seconds
    with DeviceProcess() as process, options.output.open("w", newline="", buffering=1) as file, ExitStack() as stack:
        pool = ProcessPoolExecutor(options.jobs, FORK, os.nice, (10,))
        stack.callback(pool.shutdown, cancel_futures=True)
        device, built = process.run(own_device), cache(lambda source: pool.submit(build, source))
        lists = [pool.submit(choose, text, device, options) for text in texts]
        builds = [
            {each: list(map(built, sources_of(text, each, device))) for each in candidates.result()}
            for text, candidates in zip(texts, lists, strict=True)
        ]
        if backend(device.kind).USES_HOST_CORES:
            pool.shutdown()
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for text, own_builds in zip(texts, builds, strict=True):
            times_us = {}
            for candidate, (status, time_us, log) in outcomes(text, own_builds, process):
                schedule = schedule_text(candidate.schedule)
                writer.writerow(
                    [text, device.key, candidate.template, schedule, status, time_us and round(time_us, 3), log]
                )
                if time_us:
                    times_us[candidate] = time_us
                else:
                    faults += 1
                    print(f"{status}: {text} {candidate.template} {schedule}: {log[:300]}", flush=True)
                if time.monotonic() > deadline:
                    print("out of time")
                    return faults
            report(text, times_us, process if options.baselines else None)
    return faults


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=__doc__)
    made.add_argument("inputs", nargs="+", help="workloads or files")
    made.add_argument("--only", nargs="+", default=[""], help="parts of templates' names")
    made.add_argument("--sample", type=int, default=0, help="schedules of each template and workload; 0 for all")
    made.add_argument("--seed", type=int, default=0)
    made.add_argument("--no-heuristics", action="store_true", help="include the schedules that are thought to be slow")
    made.add_argument("--baselines", action="store_true", help="time torch's calls too")
    made.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    made.add_argument("--jobs", type=int, help="building processes; by default one for each core")
    made.add_argument("--output", type=Path, default=Path("sweep.csv"))
    return made


def main() -> int:
    options = parser().parse_args()
    with DeviceProcess() as process:
        kind = process.run(resolve_kind)
    return int(sweep([each.workload.text for each in read_inputs(options.inputs, kind).requests], listed, options) > 0)


if __name__ == "__main__":
    sys.exit(main())
