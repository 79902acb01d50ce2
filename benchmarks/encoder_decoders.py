"""Pretrained Whisper and T5, from their download to a faster generate(), on a CPU. Needs transformers.

python benchmarks/encoder_decoders.py [whisper] [t5] [--time 60s] [--options '{"freezing": true}']

Inductor gets the same options and a compiled encoder, and runs both on a growing cache and on our static one. The
speed-up is over the faster of those. With --prepare, ours is only tuned and checked, and nothing is timed.
"""

import argparse
import copy
import time
from collections import Counter
from functools import partial

import torch
import transformers
from contest import median_seconds, parse_options, print_header, print_row

import tuner
from tuner.database.rows import ModelResult
from tuner.database.store import Database
from tuner.models.example import running

NAMES = {"whisper": "openai/whisper-tiny", "t5": "google/flan-t5-small"}
LENGTH = {"max_new_tokens": 48, "min_new_tokens": 48}
TEXT = (
    "Translate to German: The compiler searches for the fastest schedule of each operator, checks that it is right, "
    "and stores it in a database. A service then reads the winners when it starts, and never has to search again."
)


def load(model_name, layers):
    name = NAMES[model_name]
    if model_name == "t5":
        depth = dict.fromkeys(("num_layers", "num_decoder_layers") if layers else (), layers)
        inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **depth), {**inputs, **LENGTH}
    depth = dict.fromkeys(("encoder_layers", "decoder_layers") if layers else (), layers)
    seconds = torch.arange(10 * 16000) / 16000
    sweep = torch.sin(2 * torch.pi * (100 + 40 * seconds) * seconds)  # the time does not depend on what is said
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(sweep, sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, **depth)
    return model, {**inputs, **LENGTH, "language": "en"}


def under_inductor(model, inputs, options):
    growing = copy.deepcopy(model)
    for part in (growing, growing.get_encoder()):
        part.compile(dynamic=True, options=options)
    with running(model.generate, inputs) as example:
        static = example.recipe.fastest(None).compile(example.model.whole, "inductor", options)
    return {"growing": growing.generate, "static": static}


def turn(generate, inputs):
    start = time.perf_counter()
    generate(**inputs)
    return {"call": time.perf_counter() - start}


def measure(model_name, options):
    model, inputs = load(model_name, options.layers)
    budget = {"trials": 1} if options.no_tune else {"time": options.time}
    fast = tuner.tune_model(model.generate, inputs, options=options.options, db=options.db, verify=False, **budget)
    contenders = {"eager": model.generate, "ours": fast.compile()}
    with Database.read(options.db) as database:
        operators = database.rows(ModelResult)[-1].operators
    covered = sum(row["share"] for row in operators if row["outcome"] != "left to torch")
    before = Counter({(row.workload, row.outcome): row.calls for row in tuner.stats()})
    tokens = [generate(**inputs) for generate in contenders.values()]
    calls = Counter({(row.workload, row.outcome): row.calls for row in tuner.stats()}) - before
    misses = sum(count for (_, outcome), count in calls.items() if outcome == "miss")
    cells = [NAMES[model_name], f"{covered:.1%}", f"{misses} of {calls.total()}", str(torch.equal(*tokens)).lower()]
    if options.prepare:
        return cells
    contenders |= under_inductor(model, inputs, options.options)
    times = median_seconds({name: partial(turn, run, inputs) for name, run in contenders.items()}, options.rounds)
    ms = {name: 1000 * times[name]["call"] for name in ("eager", "growing", "static", "ours")}
    return [*cells, *(f"{each:.0f}" for each in ms.values()), f"{min(ms['growing'], ms['static']) / ms['ours']:.2f}×"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(NAMES), help=" or ".join(NAMES))
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick try")
    options = parse_options(parser, rounds=7)
    rows = [measure(name, options) for name in options.models]
    headings = "Model", "FLOPs covered", "Misses", "Eager's tokens", "Eager", "Inductor", "Inductor, static", "Ours"
    print_header(f"One generate() of {LENGTH['max_new_tokens']} tokens, in ms", [*headings, "Speed-up"])
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
