"""A language model in bfloat16, int8 and int4 under our backend, beside llama.cpp. They take turns, on a CPU.

python benchmarks/language_models.py --prepare                 downloads and writes the GGUF files; times nothing
python benchmarks/language_models.py                           tunes and times all three, a few minutes each
python benchmarks/language_models.py --weights int4 --no-tune  times one with the records that it has

It needs torchao, gguf and llama-cpp-python. Let pip build the last from source, so that it uses this processor's
instructions. Each runtime reads 128 tokens of a text at once (prefill), and then the following tokens one at a time
(decoding). Neither samples. llama.cpp's Q4_0 keeps SmolLM2's output layer in 8 bits, so our int4 does too.
"""

import argparse
import copy
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from statistics import geometric_mean
from typing import Any, Protocol

import torch
import transformers
from contest import median_seconds, parse_options, print_header, print_row
from torch import Tensor, nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tuner
from tuner.backends.discovery import device_at

PROMPT = 128
GROUP = 32
TEXT = topics["execmodel"]  # English prose that comes with Python
FILE_TYPES = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
LARGEST_ERROR_RATIO = 1.5  # of our logits' error to eager's


class Runner(Protocol):
    def restart(self) -> None:
        """Empties the cache."""

    def feed(self, tokens: Tensor) -> Tensor:
        """Adds the tokens to the cache, and gives the logits after the last."""


class Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, cache: transformers.Cache) -> Tensor:
        # The cache goes by position, because transformers has renamed this argument.
        return self.model(tokens, None, None, cache, logits_to_keep=1).logits


class Transformers:
    def __init__(self, step: Callable[..., Tensor], cache: transformers.Cache) -> None:
        self._step, self.cache = step, cache

    def restart(self) -> None:
        if isinstance(self.cache, transformers.StaticCache):
            self.cache.reset()
        else:
            self.cache = transformers.DynamicCache()

    def feed(self, tokens: Tensor) -> Tensor:
        return self._step(tokens, self.cache)


def quantised(checkpoint: nn.Module, weights: str) -> Any:
    model = copy.deepcopy(checkpoint)
    if weights == "int4":
        quantize_(model.model, PrototypeInt4WeightOnlyConfig(group_size=GROUP, set_inductor_config=False))
    if weights != "bfloat16":
        quantize_(model.lm_head if weights == "int4" else model, Int8WeightOnlyConfig(set_inductor_config=False))
    return model


def linear_in_float32(weight: Any, x: Tensor) -> Tensor:
    if hasattr(weight, "scale_and_zero"):
        return torch._weight_int4pack_mm_for_cpu(x[0], weight.qdata, GROUP, weight.scale_and_zero.float())[None]
    return x @ (weight.qdata * weight.scale.float() if hasattr(weight, "qdata") else weight.float()).T


def logits_in_float32(checkpoint: nn.Module, model: nn.Module, steps: Sequence[Tensor]) -> Tensor:
    """With the weights of `model`, quantised or not, and every sum and activation in float32."""
    wide = copy.deepcopy(checkpoint).float()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            wide.get_submodule(name).forward = partial(linear_in_float32, layer.weight)
    return wide(torch.cat(list(steps), 1), logits_to_keep=len(steps)).logits[0]


def logits_of(runner: Runner, steps: Sequence[Tensor]) -> Tensor:
    runner.restart()
    return torch.stack([runner.feed(tokens).flatten().to(torch.float32, copy=True) for tokens in steps])


def error_of(logits: Tensor, expected: Tensor) -> float:
    """The root mean square, leaving out the shift that a row's logits share, since softmax ignores it."""
    return (logits - expected).std(-1).square().mean().sqrt().item()


def timed_turn(runner: Runner, steps: Sequence[Tensor]) -> dict[str, float]:
    """Seconds for each token."""
    runner.restart()
    start = time.perf_counter()
    runner.feed(steps[0])
    middle = time.perf_counter()
    for token in steps[1:]:
        runner.feed(token)
    return {"prefill": (middle - start) / PROMPT, "decoding": (time.perf_counter() - middle) / (len(steps) - 1)}


def eager_runner(model: Any, steps: Sequence[Tensor], options: argparse.Namespace) -> Transformers:
    static = options.cache == "static"
    cache = transformers.StaticCache(model.config, options.context) if static else transformers.DynamicCache()
    runner = Transformers(Step(model).eval(), cache)
    runner.feed(steps[1])  # a static cache allocates itself on first use, which must not happen in compiled code
    runner.restart()
    return runner


def load(name: str, layers: int | None) -> Any:
    cut = {"num_hidden_layers": layers} if layers else {}
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **cut).eval()


def compile_options(options: argparse.Namespace) -> dict[str, Any]:
    return {"freezing": True, **options.options}


def tune(weights: str, steps: Sequence[Tensor], options: argparse.Namespace) -> None:
    """Tunes prefill, and the first and last steps of decoding. Two layers have every workload, and trace faster."""
    model = quantised(load(options.model, layers=2), weights)
    step, eager, requests = Step(model).eval(), eager_runner(model, steps, options), []
    for position, tokens in enumerate(steps):
        if position < 2 or (options.cache == "growing" and position == len(steps) - 1):
            requests += tuner.extract(step, (tokens, eager.cache), options=compile_options(options))
        eager.feed(tokens)
    tuner.tune(requests, time=options.time, device="cpu", threads=torch.get_num_threads(), db=options.db)


def our_runner(model: Any, steps: Sequence[Tensor], options: argparse.Namespace) -> Runner:
    dynamic = False if options.cache == "static" else None
    settings = {**compile_options(options), "db": options.db}
    compiled = torch.compile(Step(model).eval(), backend="tuner", dynamic=dynamic, options=settings)
    return Transformers(compiled, eager_runner(model, steps, options).cache)


def llama_cpp_runner(checkpoint: nn.Module, weights: str, options: argparse.Namespace) -> Runner:
    from llama_cpp_runner import LlamaCpp, gguf_file

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    stem = options.work / f"{options.model.rpartition('/')[2]}-{checkpoint.config.num_hidden_layers}-layers"
    return LlamaCpp(gguf_file(checkpoint, FILE_TYPES[weights], stem), options.context)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, by name or folder")
    parser.add_argument("--layers", type=int, help="keep only this many layers, for a quick trial")
    parser.add_argument("--weights", nargs="+", choices=FILE_TYPES, default=list(FILE_TYPES))
    parser.add_argument("--contenders", nargs="+", choices=("eager", "llama.cpp"), default=["llama.cpp"])
    parser.add_argument("--cache", choices=("static", "growing"), default="static", help="transformers' KV cache")
    parser.add_argument("--context", type=int, default=256, help="tokens that a static cache and llama.cpp's hold")
    parser.add_argument("--tokens", type=int, default=32, help="to decode")
    options = parse_options(parser, rounds=5)
    if not 0 < options.tokens < options.context - PROMPT:
        parser.error(f"--tokens must be from 1 to {options.context - PROMPT - 1}, to fit in the context")
    return options


@torch.no_grad()
def main() -> None:
    options = read_options()
    transformers.logging.set_verbosity_error()
    checkpoint = load(options.model, options.layers)
    text = transformers.AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids
    parts = text[:, : PROMPT + options.tokens].split([PROMPT] + [1] * options.tokens, 1)
    steps = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    unquantised = logits_in_float32(checkpoint, checkpoint, steps)
    if options.prepare:
        for weights in options.weights:
            error = error_of(logits_of(llama_cpp_runner(checkpoint, weights, options), steps), unquantised)
            print(f"prepared {FILE_TYPES[weights]}; its logits are within {error:.3f} of float32's")
        return
    title = f"Tokens a second of {options.model} on {device_at(torch.device('cpu')).key}, with a {options.cache} cache"
    print_header(title, ["Weights and phase", *options.contenders, "ours", "Ours against the best"])
    speedups, errors = [], {}
    for weights in options.weights:
        if not options.no_tune:
            tune(weights, steps, options)
        torch.compiler.reset()
        model = quantised(checkpoint, weights)
        runners = {"ours": our_runner(model, steps, options), "eager": eager_runner(model, steps, options)}
        if "llama.cpp" in options.contenders:
            runners["llama.cpp"] = llama_cpp_runner(checkpoint, weights, options)
        logits = {name: logits_of(runner, steps) for name, runner in runners.items()}
        same_weights = unquantised if weights == "bfloat16" else logits_in_float32(checkpoint, model, steps)
        errors[weights] = {name: error_of(logits[name], same_weights) for name in ("ours", "eager")}
        errors[weights] |= {f"{name}, with quantising": error_of(logits[name], unquantised) for name in logits}
        turns = {name: partial(timed_turn, runners[name], steps) for name in (*options.contenders, "ours")}
        times = median_seconds(turns, options.rounds)
        for phase in ("prefill", "decoding"):
            speedups.append(min(times[name][phase] for name in options.contenders) / times["ours"][phase])
            rates = [f"{1 / times[name][phase]:.1f}" for name in turns]
            print_row(f"{weights}, {phase}", *rates, f"{speedups[-1]:.2f}×")
    print_row("Geometric mean", *[""] * (len(options.contenders) + 1), f"{geometric_mean(speedups):.2f}×")
    print("\nError of the logits against float32 with the same weights, and then against the unquantised model:")
    for weights, found in errors.items():
        print(f"{weights}: {'; '.join(f'{name} {error:.3f}' for name, error in found.items())}")
    if far := [name for name, found in errors.items() if not found["ours"] <= LARGEST_ERROR_RATIO * found["eager"]]:
        raise SystemExit(f"our error is over {LARGEST_ERROR_RATIO} times eager's for: {', '.join(far)}")


if __name__ == "__main__":
    main()
