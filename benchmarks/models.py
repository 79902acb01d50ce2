"""Whole models on a CPU under our backend, beside the runtimes that a user would otherwise pick. They take turns.

python benchmarks/models.py --prepare                    downloads, exports and compiles the others; times nothing
python benchmarks/models.py                              tunes and times five models, a few minutes each
python benchmarks/models.py --models minilm --no-tune    times one model with the records that it has

Models run in float32 with frozen weights, and every runtime gets torch's number of threads. That needs onnx,
onnxscript, onnxruntime and openvino. gpu_models.py is for a GPU.
"""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from contest import median_seconds, parse_options, print_header, print_row
from model_zoo import DEFAULT_MODELS, TITLES, FirstOutput, build, is_decoding
from peers import Runner, onnxruntime_runner, openvino_runner
from torch import Tensor

import tuner
from tuner.backends.cpu.hardware import cpu_device

CONTENDERS = {
    "eager": "Eager",
    "inductor": "Inductor",
    "max-autotune": "max-autotune",
    "frozen": "Inductor, frozen",
    "frozen-max-autotune": "Frozen, max-autotune",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "package": "Ours, as a package",
    "ours": "Ours",
}
DEFAULT_CONTENDERS = ["frozen", "frozen-max-autotune", "onnxruntime", "openvino", "ours"]
EXPORTED = {"onnxruntime", "openvino", "package"}
LARGEST_ERROR = 1e-4  # relative to the norm of eager's output


def onnx_file(name: str, model: FirstOutput, inputs: Sequence[Tensor], work: Path) -> Path:
    path = work / f"{name}.onnx"
    if not path.exists():
        plain = copy.deepcopy(model)
        # Exported fused attention has guards against NaN, which keep these runtimes from fusing it again.
        plain.model.set_attn_implementation("eager")
        unfinished = path.with_suffix(".part")
        torch.onnx.export(plain, tuple(inputs), unfinished, dynamo=True, external_data=False, verbose=False)
        unfinished.rename(path)
    return path


def our_runner(model: FirstOutput, inputs: Sequence[Any], options: argparse.Namespace) -> Runner:
    compiling = {"freezing": True, **options.options}
    if not options.no_tune:
        budget = {"time": options.time, "verify": not options.no_verify}
        tuner.tune_model(model, inputs, options=compiling, db=options.db, **budget)
    return torch.compile(model, backend="tuner", options={**compiling, "db": options.db})


def package_runner(name: str, model: FirstOutput, inputs: Sequence[Any], options: argparse.Namespace) -> Runner:
    """An AOTInductor package has the same kernels, and none of torch.compile's guards."""
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(options.db)}
    program, path = torch.export.export(model, tuple(inputs)), str(options.work / f"{name}.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=configs)
    return torch._inductor.aoti_load_package(path)


def make_runner(
    contender: str, name: str, model: FirstOutput, inputs: Sequence[Any], options: argparse.Namespace
) -> Runner:
    makers: dict[str, Callable[[], Runner]] = {
        "eager": lambda: model,
        "inductor": lambda: torch.compile(model),
        "max-autotune": lambda: torch.compile(model, mode="max-autotune"),
        "frozen": lambda: torch.compile(model, options={"freezing": True}),
        "frozen-max-autotune": lambda: torch.compile(model, options={"freezing": True, "max_autotune": True}),
        "onnxruntime": lambda: onnxruntime_runner(onnx_file(name, model, inputs, options.work)),
        "openvino": lambda: openvino_runner(onnx_file(name, model, inputs, options.work)),
        "package": lambda: package_runner(name, model, inputs, options),
        "ours": lambda: our_runner(model, inputs, options),
    }
    return makers[contender]()


def fresh(inputs: Sequence[Any]) -> list[Any]:
    """A decoding step adds to its cache, so each call gets its own."""
    return [x if isinstance(x, Tensor) else copy.deepcopy(x) for x in inputs]


def timed_call(runner: Runner, inputs: Sequence[Any]) -> dict[str, float]:
    inputs = fresh(inputs)
    start = time.perf_counter()
    runner(*inputs)
    return {"call": time.perf_counter() - start}


def contenders_for(name: str, contenders: Sequence[str]) -> list[str]:
    """A decoding step takes a KV cache as an input, which torch.export refuses."""
    return [one for one in contenders if not (is_decoding(name) and one in EXPORTED)]


def measure(name: str, options: argparse.Namespace) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's milliseconds, and how far its output is from eager's."""
    torch.compiler.reset()
    model, inputs = build(name)
    expected = model(*fresh(inputs)).float()
    # Ours is made first, because tuning resets the model's compiled code.
    order = sorted(contenders_for(name, options.contenders), key=lambda contender: contender != "ours")
    turns, errors = {}, {}
    for contender in order:
        runner = make_runner(contender, name, model, inputs, options)
        turns[contender] = partial(timed_call, runner, inputs)
        difference = torch.as_tensor(runner(*fresh(inputs))).float() - expected
        errors[contender] = (difference.norm() / expected.norm()).item()
    times = {} if options.prepare else median_seconds(turns, options.rounds)
    return {contender: 1000 * phases["call"] for contender, phases in times.items()}, errors


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=TITLES, default=DEFAULT_MODELS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=DEFAULT_CONTENDERS)
    parser.add_argument("--no-verify", action="store_true", help="tune without timing records in the whole model")
    options = parse_options(parser, rounds=10)
    others = [contender for contender in options.contenders if contender != "ours"]
    peers = {name: set(contenders_for(name, others)) - {"package"} for name in options.models}
    for name in options.models:
        if not peers[name]:
            parser.error(f"name a contender other than ours that can run {name}")
    options.contenders = others if options.prepare else [*others, "ours"]
    if not options.prepare:
        title = f"Milliseconds on {cpu_device().key}, in float32"
        print_header(title, ["Model", *map(CONTENDERS.get, options.contenders), "Ours against the best", "Our error"])
    speedups, wrong = [], []
    for name in options.models:
        times, errors = measure(name, options)
        wrong += [f"{one} on {name}, by {error:.1e}" for one, error in errors.items() if not error < LARGEST_ERROR]
        if options.prepare:
            print(f"prepared {name}; errors: {', '.join(f'{one} {error:.0e}' for one, error in errors.items())}")
            continue
        speedups.append(min(times[other] for other in peers[name]) / times["ours"])
        cells = [f"{times[contender]:.2f}" if contender in times else "-" for contender in options.contenders]
        print_row(TITLES[name], *cells, f"{speedups[-1]:.2f}×", f"{errors['ours']:.0e}")
    if speedups:
        print_row("Geometric mean", *[""] * len(options.contenders), f"{geometric_mean(speedups):.2f}×", "")
    if wrong:
        raise SystemExit(f"these outputs differ from eager's: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
