"""A pretrained language model, from its download to a faster generate(). Needs transformers.

python examples/pretrained_model.py [--model distilbert/distilgpt2] [--time 2m] [--db tuning.db]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tuner

PROMPT = "The quick brown fox jumps over the lazy dog. " * 4 + "The quick brown fox"
NEW_TOKENS = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model: a hub name or a folder")
parser.add_argument("--time", default="2m", help="for tuning")
parser.add_argument("--db", help="by default TUNER_DB, or the one in your data folder")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", "auto")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
# Kernels from the hub would hide torch's operators from the compiler.
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_kernels=False).to(device)
inputs = {**tokenizer(PROMPT, return_tensors="pt").to(device), "max_new_tokens": NEW_TOKENS, "do_sample": False}

tuned = tuner.tune_model(model.generate, inputs, time=arguments.time, db=arguments.db)  # prints a table of speed-ups
generate = tuned.compile()

print(tokenizer.decode(generate(**inputs)[0]))
print(*tuner.stats()[:10], sep="\n")
