"""Scores the samplers on recorded spaces, and measures what a trial costs them.

    python benchmarks/samplers.py FOLDER [--seeds 10] [--first-seed 0] [--part scores|others|costs]

FOLDER holds files that `tuner replay` reads, named KERNEL_DEVICE.csv.gz. Files of one kernel are each other's priors.
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median, stdev

from tuner.search.priors import Observations
from tuner.search.recordings import read_recordings
from tuner.search.replay import Recording, replay
from tuner.search.search import Search
from tuner.space import Candidate, Space

PARTS = ("scores", "others", "costs")  # the model; the other samplers, bad priors and convergence; times
BUDGETS = (10, 25, 50)
NOISE = 0.02
Case = tuple[Recording, Mapping[str, Space], Sequence[Observations]]


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def mean_and_error(by_seed: Sequence[float]) -> str:
    error = f" ± {stdev(by_seed) / len(by_seed) ** 0.5:.3f}" if len(by_seed) > 1 else ""
    return f"{fmean(by_seed):.3f}{error}"


def print_scores(title: str, sampler: str, cases: Sequence[Case], seeds: range, budgets: Sequence[int]) -> None:
    """Each budget has its own search, as under `tuner replay --trials`."""

    def scores(case: Case, seed: int) -> list[float]:
        recording, spaces, priors = case
        searches = {
            trials: Search(spaces, sampler=sampler, seed=seed, trials=trials, priors=priors) for trials in budgets
        }
        return [
            recording.score(list(replay(search, recording.times_us, trials))) for trials, search in searches.items()
        ]

    by_seed = [list(map(fmean, zip(*(scores(case, seed) for case in cases), strict=True))) for seed in seeds]
    print_row(title, *map(mean_and_error, zip(*by_seed, strict=True)), *[""] * (len(BUDGETS) - len(budgets)))


def upside_down(recording: Recording) -> Observations:
    return {candidate: time_us and 1 / time_us for candidate, time_us in recording.times_us.items()}


def print_convergence(cases: Iterable[Case], seeds: range) -> None:
    counts, scores = [], []
    for (recording, spaces, _), seed in itertools.product(cases, seeds):
        noise = random.Random(seed)
        noisy_us = {each: time_us and time_us * noise.gauss(1, NOISE) for each, time_us in recording.times_us.items()}
        search, visited = Search(spaces, sampler="model", seed=seed), []
        for candidate in replay(search, noisy_us, len(noisy_us)):
            visited.append(candidate)
            if search.converged:
                break
        counts.append(len(visited))
        scores.append(recording.score(visited))
    print(
        f"\nWith {NOISE:.0%} simulated noise, `model` converged after a median of {median(counts):.0f} trials "
        f"({min(counts)} to {max(counts)}), with a mean score of {fmean(scores):.3f}."
    )


class InventedTimes(dict[Candidate, float]):
    def __missing__(self, candidate: Candidate) -> float:
        return 100.0 + sum((value - at - 1) ** 2 for at, value in enumerate(candidate.schedule.values()))


def print_cost(title: str, sampler: str, spaces: Mapping[str, Space], times_us: Observations) -> None:
    """Processor time, in ms, of asking and telling."""
    start = time.process_time()
    search = Search(spaces, sampler=sampler, seed=0)
    clock = [time.process_time()]
    clock += [time.process_time() for _ in replay(search, times_us, 1010)]
    early, late = ((clock[first + 100] - clock[first]) * 10 for first in (0, 900))
    print_row(title, sampler, f"{(clock[0] - start) * 1e3:.0f}", f"{early:.2f}", f"{late:.2f}", f"{late / early:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--part", choices=PARTS, action="append", help="By default, all.")
    arguments = parser.parse_args()
    parts = arguments.part or PARTS
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    recordings = {path.name: read_recordings(path)[0] for path in sorted(arguments.folder.glob("*.csv*"))}
    if not recordings:
        parser.error(f"{arguments.folder} holds no .csv or .csv.gz file")
    spaces = {name: recording.spaces() for name, recording in recordings.items()}
    alone: list[Case] = [(recording, spaces[name], ()) for name, recording in recordings.items()]
    pairs = [(a, b) for a, b in itertools.permutations(recordings, 2) if a.split("_")[0] == b.split("_")[0]]

    if {"scores", "others"} & set(parts):
        print(f"Best possible time ÷ best found: {len(alone)} spaces, {len(seeds)} seeds, mean ± standard error.")
        print_header("Sampler", *(f"{budget} trials" for budget in BUDGETS))
    if "scores" in parts:
        print_scores("model", "model", alone, seeds, BUDGETS)
    if "scores" in parts and pairs:
        guided = [(recordings[a], spaces[a], [recordings[b].times_us]) for a, b in pairs]
        print_scores(f"model, another device as prior ({len(pairs)} pairs)", "model", guided, seeds, BUDGETS[:2])
    if "others" in parts:
        for sampler in ("random", "tpe"):
            print_scores(sampler, sampler, alone, seeds, BUDGETS)
        misled = [(recording, own, [upside_down(recording)]) for recording, own, _ in alone]
        print_scores("model, the space upside down as prior", "model", misled, seeds, BUDGETS)
        print_convergence(alone, seeds)
    if "costs" in parts:
        print_costs(alone)


def print_costs(alone: Sequence[Case]) -> None:
    print_header("Space", "Sampler", "Set-up, ms", "ms a trial, 1 to 100", "ms a trial, 901 to 1,000", "Growth")
    large_enough = sorted((case for case in alone if len(case[0].rows) > 1010), key=lambda case: len(case[0].rows))
    for (recording, own, _), sampler in itertools.product(large_enough[:1] + large_enough[-1:], ("tpe", "model")):
        print_cost(f"{len(recording.rows):,} schedules", sampler, own, recording.times_us)
    billion = {"huge": Space({f"p{at}": range(1, 11) for at in range(9)})}
    print_cost("10⁹ points, invented times", "model", billion, InventedTimes())


if __name__ == "__main__":
    main()
