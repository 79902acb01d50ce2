"""Greedy decoding in a loop that only replays one step, which on a GPU is a CUDA graph. Needs transformers.

python examples/decoding_loop.py [HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import tuner


@torch.no_grad()
def tuned_decoder(model, capacity, **tuning):
    """Returns a function from a prompt of shape (1, length) to its next tokens, up to `capacity` in all."""
    cache = StaticCache(model.config, capacity)

    def step(tokens):  # the cache keeps the position, on the device
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    token = step(torch.ones(1, 1, dtype=torch.long, device=model.device))  # allocates the cache
    replay = tuner.tune_model(step, token, **tuning).compile()

    @torch.no_grad()
    def decode(prompt, new_tokens):
        cache.reset()
        tokens = [step(prompt)]
        while len(tokens) < new_tokens:  # nothing here waits for the device
            tokens.append(replay(tokens[-1]))
        return torch.cat(tokens, 1)

    return decode


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)
    decode = tuned_decoder(model, capacity=256, time="1m", verify=False)
    prompt = tokenizer("The three laws of thermodynamics are", return_tensors="pt").input_ids.to(device)
    print(tokenizer.decode(decode(prompt, 64)[0]))
