"""The share of a language model's decoding step that lies outside our kernels, on the CPU.

python benchmarks/decoding_step.py [--dtype bfloat16] [--db tuning.db] [--time 60s] [--cache static]

Kernels are timed in C, around each direct call. All else counts as outside: Dynamo's guards, Inductor's wrapper and its
own loops, and any operator that torch won. Where `--db` already has the records, `--time 0` skips the tuning.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tuner
from tuner.backends.cpu.hardware import cpu_device
from tuner.runtime import chain

PROMPT_TOKENS, WARM_UP_STEPS = 64, 4


def decoder(model: Any, forward: Callable[..., Any], cache_kind: str, steps: int) -> Callable[[], None]:
    """Fills a cache with a prompt, and returns a function that decodes one more token."""
    is_static = cache_kind == "static"
    length = PROMPT_TOKENS + steps
    cache = transformers.StaticCache(model.config, length) if is_static else transformers.DynamicCache()
    tokens = torch.arange(PROMPT_TOKENS)[None]
    token = model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)
    return lambda: forward(token, past_key_values=cache)


def measure(step: Callable[[], None], steps: int) -> list[tuple[float, float]]:
    """Of each step: its microseconds, and those within our kernels."""
    inside_ns, samples = chain.extension().time_in_stages, []
    for _ in range(steps):
        before, start = inside_ns(), time.perf_counter_ns()
        step()
        samples.append(((time.perf_counter_ns() - start) / 1e3, (inside_ns() - before) / 1e3))
    return samples


def calls_by_outcome() -> dict[str, int]:
    rows = tuner.stats()
    return {outcome: sum(r.calls for r in rows if r.outcome == outcome) for outcome in {row.outcome for row in rows}}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--cache", choices=["static", "growing"], default="static")
    parser.add_argument("--freezing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--cpp-wrapper", action="store_true")
    parser.add_argument("--layers", type=int, help="keeps only the first layers, for a quick check")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--time", default="60s", help="for tuning")
    parser.add_argument("--db", type=Path, help="keeps the records, and resumes from them")
    given = parser.parse_args()
    fewer = {"num_hidden_layers": given.layers} if given.layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype, **fewer).eval()
    options, total_steps = {"freezing": given.freezing}, WARM_UP_STEPS + given.steps
    with tempfile.TemporaryDirectory() as folder:
        db = given.db or Path(folder, "tuning.db")
        if given.time != "0":
            extract = lambda token, **kwargs: tuner.extract(model, (token,), kwargs, options=options)  # noqa: E731
            requests = decoder(model, extract, given.cache, total_steps)()
            longest = [
                r.workload.replace(keys=PROMPT_TOKENS + total_steps) for r in requests if "keys" in r.workload.values
            ]
            tuner.tune([*requests, *map(str, longest)], time=given.time, db=db, device="cpu")
        fast = torch.compile(model, backend="tuner", options={**options, "db": db, "cpp_wrapper": given.cpp_wrapper})
        step = decoder(model, fast, given.cache, total_steps)
        measure(step, WARM_UP_STEPS)
        before = calls_by_outcome()
        samples = measure(step, given.steps)
        calls = {
            outcome: (count - before.get(outcome, 0)) / given.steps for outcome, count in calls_by_outcome().items()
        }
    total_us, inside_us = map(statistics.median, zip(*samples, strict=True))
    share = statistics.median(1 - inside / total for total, inside in samples)
    print(f"{cpu_device().key}; {given.model}, {given.dtype}, {given.cache} cache, freezing={given.freezing}\n")
    print("| A step | In our kernels | Outside | Calls in a step |\n|--:|--:|--:|---|")
    listed = ", ".join(f"{count:g} {outcome}" for outcome, count in sorted(calls.items()) if count)
    print(f"| {total_us / 1e3:.2f} ms | {inside_us / 1e3:.2f} ms | {share:.1%} | {listed} |")


if __name__ == "__main__":
    main()
