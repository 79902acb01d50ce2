"""A package of all-MiniLM-L6-v2 for 1 to 16 sequences of 8 to 128 tokens, beside ONNX Runtime and OpenVINO.

python benchmarks/package_range.py               tunes the range, packages it, and serves 200 random requests
python benchmarks/package_range.py --no-tune     uses the records that the database has

A fresh process serves them, with no compiler and no database, and in which importing this project fails. It checks each
answer against eager's. The runtimes take turns at all the requests. It needs what models.py needs.
"""

import argparse
import copy
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contest import median_seconds, parse_options, print_header, print_row
from peers import onnxruntime_runner, openvino_runner
from torch import Tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LARGEST_ERROR = 1e-4  # relative to the norm of eager's output
Request = tuple[Tensor, Tensor]  # tokens, and the mask of a padded batch


def request(batch: int, tokens: int, rng: random.Random) -> Request:
    lengths = torch.tensor([tokens, *(rng.randint(4, tokens) for _ in range(batch - 1))])
    mask = (torch.arange(tokens) < lengths[:, None]).long()
    return torch.randint(1000, 20000, (batch, tokens)) * mask, mask


def make(options: argparse.Namespace) -> None:
    """Writes the package, the peers' model, and the requests with eager's answers."""
    import transformers
    from model_zoo import FirstOutput

    import tuner

    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    model = FirstOutput(transformers.AutoModel.from_pretrained(MODEL, **layers)).eval()
    rng, example = random.Random(0), request(3, 11, random.Random(1))
    dims = {
        0: torch.export.Dim("batch", min=1, max=options.batch),
        1: torch.export.Dim("tokens", min=8, max=options.tokens),
    }
    if not options.no_tune:
        ends = [request(1, 8, rng), request(options.batch, options.tokens, rng)]
        tuner.tune_model(
            model, examples=ends, options={"freezing": True}, db=options.db, time=options.time, verify=False
        )
    start = time.perf_counter()
    program = torch.export.export(model, example, dynamic_shapes=((dims, dims),))
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(options.db)}
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(options.work / "range.pt2"), inductor_configs=configs
    )
    print(*tuner.explain_compile(), sep="\n")
    print(f"Packaged in {time.perf_counter() - start:.0f} s, to {Path(path).stat().st_size / 1e6:.0f} MB.")
    plain = copy.deepcopy(model)
    plain.model.set_attn_implementation("eager")  # as in models.py
    onnx = {"dynamic_shapes": ((dims, dims),), "dynamo": True, "external_data": False, "verbose": False}
    torch.onnx.export(plain, example, options.work / "range.onnx", **onnx)
    sizes = [(rng.randint(1, options.batch), rng.randint(8, options.tokens)) for _ in range(options.requests)]
    requests = [request(*each, rng) for each in [(1, 8), (options.batch, options.tokens), *sizes[2:]]]
    torch.save([(each, model(*each)) for each in requests], options.work / "requests.pt")


def serve(options: argparse.Namespace) -> None:
    sys.modules.update(tuner=None, search_spaces=None, transformers=None)  # type: ignore[call-overload]
    requests, start = torch.load(options.work / "requests.pt"), time.perf_counter()
    package = torch._inductor.aoti_load_package(str(options.work / "range.pt2"))
    package(*requests[0][0])
    print(f"From loading the package to its first answer: {time.perf_counter() - start:.1f} s.")
    onnx = options.work / "range.onnx"
    runners = {"Ours": package, "ONNX Runtime": onnxruntime_runner(onnx), "OpenVINO": openvino_runner(onnx)}
    for name, runner in runners.items():
        errors = ((torch.as_tensor(runner(*given)) - expected).norm() / expected.norm() for given, expected in requests)
        if not (error := float(torch.stack(list(errors)).max())) <= LARGEST_ERROR:
            raise SystemExit(f"{name} differs from eager by {error:.1e}")

    def turn(runner: Callable[..., Any]) -> dict[str, float]:
        start = time.perf_counter()
        for given, _ in requests:
            runner(*given)
        return {"request": (time.perf_counter() - start) / len(requests)}

    seconds = median_seconds({name: partial(turn, runner) for name, runner in runners.items()}, options.rounds)
    ms = {name: 1e3 * phases["request"] for name, phases in seconds.items()}
    print_header(
        f"Mean ms of {len(requests)} requests, on {torch.get_num_threads()} threads", [*ms, "Over the best peer"]
    )
    print_row(*(f"{each:.2f}" for each in ms.values()), f"{min(ms['ONNX Runtime'], ms['OpenVINO']) / ms['Ours']:.2f}×")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=16, help="the most sequences")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--layers", type=int, help="keeps only the first layers, for a quick check")
    parser.add_argument("--serve", action="store_true", help="only serves, from the files that an earlier run left")
    options = parse_options(parser, rounds=3)
    if options.serve:
        return serve(options)
    make(options)
    bare = {"PATH": "", "CC": "none", "CXX": "none", "TUNER_DB": "none"}
    sys.exit(subprocess.run([sys.executable, *sys.argv, "--serve"], env=os.environ | bare).returncode)


if __name__ == "__main__":
    main()
