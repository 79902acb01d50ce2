"""Whole journeys of a user, each step in a new process. Needs transformers.

python benchmarks/serving.py loop [--model NAME] [--requests 200] [--time 2m]
    Serves random sizes untuned, runs `tuner tune --misses`, and then serves fresh sizes in turn with Inductor.
python benchmarks/serving.py budget [--model NAME] [--time 60s]
    What tune_model takes beyond its tuning time, in cold Inductor compiles of the model.
python benchmarks/serving.py generate [--model NAME] [--time 2m]
    Runs `tuner tune hf:NAME`, and counts what generate() then uses.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

import tuner
from tuner.support.units import parse_seconds

BATCH, TOKENS = (2, 16), (16, 100)
DECIDED = ("hit", "borrowed", "torch won")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tune_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "tuner", "tune", *arguments], check=True)


def load(arguments: argparse.Namespace, kind: Any = transformers.AutoModel, **settings: Any) -> Any:
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    return kind.from_pretrained(arguments.model, **layers, **settings).eval()


def requests(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Padded batches. The first has two different sizes, since Dynamo takes equal ones for the same size."""
    rng = random.Random(seed)
    made = []
    for batch, tokens in [(4, 24), *((rng.randint(*BATCH), rng.randint(*TOKENS)) for _ in range(count - 1))]:
        lengths = torch.tensor([tokens, *(rng.randint(4, tokens) for _ in range(batch - 1))])
        mask = (torch.arange(tokens) < lengths[:, None]).long()
        made.append({"input_ids": torch.randint(1000, 20000, (batch, tokens)) * mask, "attention_mask": mask})
    return made


def print_outcomes() -> None:
    calls: Counter[str] = Counter()
    for row in tuner.stats():
        calls[row.outcome] += row.calls
    decided = sum(calls[outcome] for outcome in DECIDED) / calls.total()
    print(f"{calls.total()} calls: {dict(calls.most_common())}; hit, borrowed or torch won: {decided:.1%}")


@torch.no_grad()
def serve_untuned(arguments: argparse.Namespace) -> None:
    fast = torch.compile(load(arguments), backend="tuner", dynamic=True, options={"freezing": arguments.freezing})
    for request in requests(arguments.requests, seed=0):
        fast(**request)


@torch.no_grad()
def serve_tuned(arguments: argparse.Namespace) -> None:
    model, fresh = load(arguments), requests(arguments.requests, seed=1)
    with torch._inductor.config.patch(freezing=arguments.freezing):
        variants = {name: torch.compile(model, backend=name, dynamic=True) for name in ("tuner", "inductor")}
        for variant in variants.values():
            variant(**fresh[0])
    graphs, seconds, error = counters["stats"]["unique_graphs"], dict.fromkeys(variants, 0.0), 0.0
    for position, request in enumerate(fresh):
        outputs = {}
        for name in sorted(variants, reverse=position % 2 == 1):
            start = time.perf_counter()
            outputs[name] = variants[name](**request)[0]
            seconds[name] += time.perf_counter() - start
        error = max(error, (outputs["tuner"] - model(**request)[0]).abs().max().item())
    print_outcomes()
    print(f"compiles after the first request: {counters['stats']['unique_graphs'] - graphs}")
    print(f"largest difference from eager: {error:.1e}")
    print(f"ours {seconds['tuner']:.2f} s, Inductor {seconds['inductor']:.2f} s", end=": ")
    print(f"{seconds['inductor'] / seconds['tuner']:.2f}× as fast")


def loop(arguments: argparse.Namespace, folder: Path) -> None:
    in_new_process(serve_untuned, arguments)
    tune_command("--misses", "--time", arguments.time)
    in_new_process(serve_tuned, arguments)


@torch.no_grad()
def cold_seconds(arguments: argparse.Namespace, tunes: bool) -> float:
    model, tokens = load(arguments), torch.randint(1000, (1, 128))
    start = time.perf_counter()
    if tunes:
        tuner.tune_model(model, tokens, time=arguments.time)
    else:
        torch.compile(model)(tokens)
    return time.perf_counter() - start


def budget(arguments: argparse.Namespace, folder: Path) -> None:
    seconds = []
    for tunes in (False, True):
        cold = folder / f"cold-{len(seconds)}"
        cold.mkdir()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TUNER_CACHE"] = str(cold)
        seconds.append(in_new_process(cold_seconds, arguments, tunes))
    compiles = (seconds[1] - parse_seconds(arguments.time)) / seconds[0]
    print(f"a cold Inductor compile: {seconds[0]:.0f} s")
    print(f"tune_model: {seconds[1]:.0f} s, which is {arguments.time} and {compiles:.2f} compiles")


def generate_tuned(arguments: argparse.Namespace) -> None:
    model = load(arguments, transformers.AutoModelForCausalLM)
    model.compile(backend="tuner", dynamic=True, options={"freezing": arguments.freezing})
    for length in (24, 100, 7):
        model.generate(torch.randint(1000, (1, length)), min_new_tokens=32, max_new_tokens=32, do_sample=False)
    print_outcomes()
    print(f"graphs compiled: {counters['stats']['unique_graphs']}")


def generate(arguments: argparse.Namespace, folder: Path) -> None:
    freezing = ["--freezing"] if arguments.freezing else []
    tune_command(f"hf:{arguments.model}", "--tokens", "1..256", "--time", arguments.time, *freezing)
    in_new_process(generate_tuned, arguments)


JOURNEYS = {
    "loop": (loop, "sentence-transformers/all-MiniLM-L6-v2", "2m"),
    "budget": (budget, "google-bert/bert-base-uncased", "60s"),
    "generate": (generate, "HuggingFaceTB/SmolLM2-135M-Instruct", "2m"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("journey", choices=JOURNEYS)
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--time", help="for tuning")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--freezing", action="store_true", help="for loop and generate")
    parser.add_argument("--layers", type=int, help="loads only the first layers, for a quick trial")
    parser.add_argument("--db", type=Path, help="keeps the records")
    arguments = parser.parse_args()
    journey, model, tuning_time = JOURNEYS[arguments.journey]
    arguments.model, arguments.time = arguments.model or model, arguments.time or tuning_time
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNER_DB"] = str(arguments.db or Path(folder, "tuning.db"))
        journey(arguments, Path(folder))


if __name__ == "__main__":
    main()
