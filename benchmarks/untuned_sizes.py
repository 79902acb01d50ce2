"""A graph with our sites beside plain Inductor, at sizes where no site has a kernel. Needs transformers.

python benchmarks/untuned_sizes.py [--freezing] [--layers 6]

The model has all-MiniLM-L6-v2's shape and random weights. It gets made-up records for 4 to 6 sequences of 16 to 24
tokens, and other sizes are timed. Both graphs are compiled once, for dynamic sizes, and take turns.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from contest import print_header, print_row

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import plant

import tuner

TUNED = (4, 16), (6, 24)
TIMED = (2, 4), (3, 12), (8, 32), (16, 64)


def tokens(size: tuple[int, int]) -> torch.Tensor:
    return torch.randint(1000, size)


def paired_ms(
    ours: Callable[..., Any], plain: Callable[..., Any], x: torch.Tensor, seconds: float
) -> list[list[float]]:
    """The times of adjacent calls. Each goes first in half of the pairs."""
    pairs, end = list[list[float]](), time.perf_counter() + seconds
    while time.perf_counter() < end:
        times = {}
        for model in (ours, plain)[:: 1 if len(pairs) % 2 else -1]:
            start = time.perf_counter()
            model(x)
            times[model] = 1e3 * (time.perf_counter() - start)
        pairs.append([times[ours], times[plain]])
    return pairs


def compiled_pair(layers: int, freezing: bool, db: Path) -> tuple[Callable[..., Any], Callable[..., Any]]:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "vocab_size": 1000}
    model = transformers.BertModel(
        transformers.BertConfig(**sizes, num_hidden_layers=layers), add_pooling_layer=False
    ).eval()
    with torch._inductor.config.patch(freezing=freezing):  # plain Inductor freezes only under the global switch
        wanted = tuner.extract(model, examples=list(map(tokens, TUNED)), options={"freezing": freezing})
        plant(db, *(request.workload.text for request in wanted))
        ours = torch.compile(model, backend="tuner", dynamic=True, options={"db": db})
        plain = torch.compile(model, dynamic=True)
        for x in map(tokens, (TUNED[0], *TIMED)):
            torch.testing.assert_close(ours(x)[0], plain(x)[0], rtol=1e-3, atol=1e-3)
    return ours, plain


def hits() -> int:
    return sum(row.calls for row in tuner.stats() if row.outcome in ("hit", "borrowed"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--freezing", action="store_true")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3, help="for timing each size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = compiled_pair(options.layers, options.freezing, Path(folder, "tuning.db"))
        title = f"Median ms of {options.layers} layers, on {torch.get_num_threads()} threads"
        print_header(title, ["Tokens", "Ours", "Inductor", "Speed-up", "Sites that ran our kernel"])
        for size in TIMED:
            before, pairs = hits(), paired_ms(ours, plain, tokens(size), options.seconds)
            times = (f"{median(each):.2f}" for each in zip(*pairs, strict=True))
            speedup = median(plain_ms / our_ms for our_ms, plain_ms in pairs)
            print_row("{}×{}".format(*size), *times, f"{speedup:.2f}×", f"{(hits() - before) // len(pairs)}")


if __name__ == "__main__":
    main()
