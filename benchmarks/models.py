"""Whole models with random weights: eager, Inductor, max-autotune and ours, interleaved.

python benchmarks/models.py [--models bert gpt2 gpt2-decode resnet llama llama-decode] [--time 60s] [--db PATH]

On a CPU in float32. On a GPU in bfloat16, and all but eager under CUDA graphs. Each model takes a few minutes.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch
import transformers

import tuner
from tuner.backends import backend
from tuner.backends.discovery import device_at, resolve_kind
from tuner.compiler.example import running
from tuner.compiler.model_timing import ModelTimer

TOKENS = 128
LLAMA_LAYER = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 1}
MODELS = {
    "bert": f"BERT-base, 1×{TOKENS}",
    "gpt2": f"GPT-2, 1×{TOKENS}",
    "gpt2-decode": f"GPT-2, one token after {TOKENS}",
    "resnet": "ResNet-50, 1×224×224",
    "llama": f"Llama-3-8B layer, 1×{TOKENS}",
    "llama-decode": f"Llama-3-8B layer, one token after {TOKENS}",
}
VARIANTS = ("eager", "Inductor", "max-autotune", "ours")


def build(name: str, place: torch.device) -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    dtype = getattr(torch, backend(place.type).DEFAULT_DTYPE)
    if name == "resnet":
        model = transformers.ResNetModel(transformers.ResNetConfig())
        image = torch.randn(1, 3, 224, 224).to(place, dtype, memory_format=torch.channels_last)
        return model.to(place, dtype, memory_format=torch.channels_last).eval(), (image,)
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig())
    elif name.startswith("gpt2"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    else:
        model = transformers.LlamaModel(transformers.LlamaConfig(**LLAMA_LAYER, vocab_size=1000))
    model, tokens = model.to(place, dtype).eval(), torch.randint(1000, (1, TOKENS), device=place)
    if not name.endswith("decode"):
        return model, (tokens,)
    # By position, because transformers has renamed this argument.
    cache = (None,) * (2 if name.startswith("llama") else 0) + (transformers.DynamicCache(),)
    model(tokens, *cache)
    return model, (tokens[:, -1:].clone(), *cache)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def measure(name: str, place: torch.device, tuning_time: str, db: Path) -> tuple[dict[str, float], int, float]:
    """The times in µs, the number of vetoes, and how far our first output is from eager's."""
    model, inputs = build(name, place)
    mode = "reduce-overhead" if place.type == "cuda" else None
    vetoes = tuner.tune_model(model, inputs, time=tuning_time, mode=mode, db=db).vetoes
    with running(model, inputs) as example:
        variants = {
            "eager": model,
            "Inductor": torch.compile(model, mode=mode),
            "max-autotune": torch.compile(model, mode="max-autotune"),
            "ours": torch.compile(model, backend="tuner", options={"db": db, "mode": mode}),
        }
        error = relative_error(example.prepare(variants["ours"])()[0], example.prepare(model)()[0])
        timer = ModelTimer(example, {place})
        times = timer.medians_us({label: timer.sampler(variant) for label, variant in variants.items()})
    if not error < (1e-4 if place.type == "cpu" else 5e-2):
        raise SystemExit(f"{MODELS[name]}: our output differs from eager's by {error:.1e}")
    return times, len(vetoes), error


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--time", default="60s", help="for tuning each model")
    parser.add_argument("--db", type=Path, help="keeps the records, and resumes from them")
    arguments = parser.parse_args()
    place = torch.empty(0, device=resolve_kind()).device
    print(f"{device_at(place).key}, {backend(place.type).DEFAULT_DTYPE}, tuned for {arguments.time} a model\n")
    headers = ["Model", *(f"{label} ms" for label in VARIANTS), "× Inductor", "× max-autotune", "Vetoes", "Error"]
    print(f"| {' | '.join(headers)} |\n|---|{'--:|' * (len(headers) - 1)}", flush=True)
    speedups = []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            times, vetoes, error = measure(name, place, arguments.time, arguments.db or Path(folder, "tuning.db"))
            speedups.append([times[rival] / times["ours"] for rival in ("Inductor", "max-autotune")])
            figures = [*(times[label] / 1000 for label in VARIANTS), *speedups[-1]]
            cells = [MODELS[name], *(f"{figure:.2f}" for figure in figures), str(vetoes), f"{error:.0e}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    means = " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*speedups, strict=True))
    print(f"| Geometric mean | | | | | {means} | | |")


if __name__ == "__main__":
    main()
