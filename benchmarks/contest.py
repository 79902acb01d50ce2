"""What the benchmarks of whole models share: their options, and timing several runtimes in turn."""

import argparse
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

Turn = Callable[[], Mapping[str, float]]  # runs a contender once, and gives the seconds that each phase took
_LEAST_TURN_S = 0.2
_POLL_S = 0.02


def parse_options(parser: argparse.ArgumentParser, rounds: int) -> argparse.Namespace:
    """Adds the shared options, and points Inductor's cache at the work folder."""
    parser.add_argument("--work", type=Path, default=Path("build/models"), help="keeps converted models and caches")
    parser.add_argument("--db", type=Path, help="keeps the records and resumes from them; by default WORK/tuning.db")
    parser.add_argument("--time", default="60s", help="for tuning each model")
    parser.add_argument("--no-tune", action="store_true", help="use the records that the database has")
    parser.add_argument("--prepare", action="store_true", help="only download, convert and compile the other runtimes")
    parser.add_argument("--options", type=json.loads, default={}, help="more torch.compile options for ours, as JSON")
    parser.add_argument("--rounds", type=int, default=rounds, help="turns for each contender")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    options.db = options.db or options.work / "tuning.db"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(options.work.resolve() / "inductor")
    return options


def _wait_for_idle_threads() -> None:
    """Every runtime's threads spin for a while after a call, and would take processor time from the next runtime."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(_POLL_S)
        if time.process_time() - before < _POLL_S / 10:
            return
    raise SystemExit("some threads never stop spinning, so the runtimes cannot take turns; unset OMP_WAIT_POLICY")


def median_seconds(contenders: Mapping[str, Turn], rounds: int) -> dict[str, dict[str, float]]:
    """For each contender and phase. The first run of each turn wakes threads and warms caches, and is not counted."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            _wait_for_idle_threads()
            contenders[name]()
            end = time.perf_counter() + _LEAST_TURN_S
            while time.perf_counter() < end:
                for phase, seconds in contenders[name]().items():
                    samples[name][phase].append(seconds)
    return {name: {phase: median(times) for phase, times in phases.items()} for name, phases in samples.items()}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, headings: Sequence[str]) -> None:
    print(f"{title}; OMP_WAIT_POLICY is {os.environ.get('OMP_WAIT_POLICY', 'unset')}\n")
    print_row(*headings)
    print(f"|---|{'--:|' * (len(headings) - 1)}")
