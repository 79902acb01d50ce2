"""What the first key and each later one cost under `tuner.triton.autotune`, and on a GPU under Triton's own.

python benchmarks/autotune_keys.py [--keys 4]     # without a GPU, set TRITON_INTERPRET=1

Each tuner gets the same matmul and configs, and an empty cache of Triton's.
"""

import argparse
import itertools
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton

import tuner.triton

IS_ON_A_GPU = torch.cuda.is_available()
KERNEL = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "triton_matmul.py"))["triton_matmul"].fn
CHOICES = itertools.product((64, 128), (64, 128), (32, 64), (2, 3, 4))
CONFIGS = [triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_stages=s) for m, n, k, s in CHOICES]


def seconds_by_key(autotune: Callable[..., Any], keys: int) -> list[float]:
    device, size, configs = ("cuda", 2048, CONFIGS) if IS_ON_A_GPU else ("cpu", 32, CONFIGS[::6])
    tuned, seconds = autotune(configs=configs, key=["m", "n", "k"])(KERNEL), []
    for m in range(size, size + 16 * keys, 16):
        a, b, c = (torch.randn(rows, size, dtype=torch.float16, device=device) for rows in (m, size, m))

        def grid(meta: dict[str, int], m: int = m) -> tuple[int, int]:
            return triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(size, meta["BLOCK_N"])

        start = time.perf_counter()
        tuned[grid](a, b, c, m, size, size)
        c.sum().item()
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keys", type=int, default=4)
    keys = max(2, parser.parse_args().keys)
    print("| Tuner | First key, s | A later key, s | Later ÷ first |\n|---|--:|--:|--:|")
    for name, autotune in {"Triton's": triton.autotune, "Ours": tuner.triton.autotune}.items():
        if name == "Ours" or IS_ON_A_GPU:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["TRITON_CACHE_DIR"] = folder
                tuner.use(Path(folder, "keys.db"))
                first, *later = seconds_by_key(autotune, keys)
            print(f"| {name} | {first:.2f} | {median(later):.2f} | {median(later) / first:.2f} |", flush=True)


if __name__ == "__main__":
    main()
