"""Small decoders of transformers, with random weights, and the inputs of one decoding step."""

import torch

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "Llama": {},
    "Qwen2": {},
    "Qwen3": {"head_dim": 32},
    "Mistral": {"sliding_window": None},
    "Gemma": {"head_dim": 32},
    "Gemma3Text": {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]},
}


def decoder(family, dtype=torch.bfloat16, **changes):
    import transformers

    torch.manual_seed(0)
    settings = SIZES | {"num_hidden_layers": 2, "vocab_size": 96, "pad_token_id": 0, "eos_token_id": None}
    config = getattr(transformers, f"{family}Config")(**settings | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # gains of one and biases of zero would hide their own absence
        torch.nn.init.normal_(parameter, float(parameter.detach().mean()), 0.2 if parameter.ndim == 1 else 0.1)
    return model.to(dtype).eval().requires_grad_(False)


def step_inputs(model, batch=1, capacity=24):
    """For the token after a prompt. With no capacity, the cache grows."""
    import transformers

    config = model.config
    cache = transformers.StaticCache(config, capacity) if capacity else transformers.DynamicCache(config=config)
    tokens = torch.randint(1, config.vocab_size, (batch, 6), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(model.device)
    model(tokens[:, :-1], past_key_values=cache)
    return {"input_ids": tokens[:, -1:].clone(), "past_key_values": cache}
