"""The models of gpu_models.py. Their weights are random, since GPU machines often have no network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.models.vit import modeling_vit

LAYERS = 6  # of ViT and the Llamas; each further layer would only add the same time
CACHE_LENGTH, PROMPT_LENGTH = 1024, 512
_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336}


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]
    rewind: Callable[[], object] = lambda: None  # puts the KV cache back to the end of the prompt


def _bert(batch: int, is_small: bool) -> Case:
    tokens = torch.randint(1000, (1 if is_small else batch, 128))
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1 if is_small else 12))
    return Case(model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})


def _vit(batch: int, is_small: bool) -> Case:
    """Some releases of transformers make up an all-true mask, which would cost the peers their fused attention."""
    modeling_vit.create_bidirectional_mask = lambda **_: None
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=1 if is_small else LAYERS))
    return Case(model, {"pixel_values": torch.randn(1 if is_small else batch, 3, 224, 224)})


def _resnet(batch: int, is_small: bool) -> Case:
    config = transformers.ResNetConfig(**{"depths": [1], "hidden_sizes": [256]} if is_small else {})
    images = torch.randn(1 if is_small else batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return Case(transformers.ResNetModel(config).to(memory_format=torch.channels_last), {"pixel_values": images})


def _llama(widths: dict[str, int], batch: int, decodes: bool, is_small: bool) -> Case:
    widths = {"hidden_size": 512, "intermediate_size": 512} if is_small else widths
    layers = 1 if is_small else LAYERS
    config = transformers.LlamaConfig(**widths, num_key_value_heads=8, num_hidden_layers=layers, vocab_size=1000)
    model, prompt = transformers.LlamaModel(config), torch.randint(1000, (batch, 8 if is_small else PROMPT_LENGTH))
    if not decodes:
        return Case(model, {"input_ids": prompt, "use_cache": False})
    cache, position = transformers.StaticCache(config, max_cache_len=CACHE_LENGTH), torch.tensor([[prompt.shape[1]]])

    def rewind() -> None:
        cache.reset()
        model(prompt, past_key_values=cache)

    return Case(model, {"input_ids": prompt[:, :1].clone(), "past_key_values": cache, "position_ids": position}, rewind)


class Entry(NamedTuple):
    title: str
    make: Callable[[bool], Case]
    is_frozen: bool


MODELS = {
    "bert-1": Entry("BERT-base, 1×128", lambda small: _bert(1, small), True),
    "bert-32": Entry("BERT-base, 32×128", lambda small: _bert(32, small), True),
    "vit-32": Entry(f"ViT-B, {LAYERS} layers, batch 32", lambda small: _vit(32, small), True),
    "resnet-32": Entry("ResNet-50, batch 32", lambda small: _resnet(32, small), True),
    "llama-1b": Entry("Llama-1B, one token", lambda small: _llama(_LLAMA_1B, 1, True, small), False),
    "llama-8b": Entry("Llama-8B, one token", lambda small: _llama(_LLAMA_8B, 1, True, small), False),
    "llama-8b-16": Entry("Llama-8B, 16 sequences", lambda small: _llama(_LLAMA_8B, 16, True, small), False),
    "llama-prefill": Entry("Llama-8B, prefill of 512", lambda small: _llama(_LLAMA_8B, 1, False, small), False),
}


def build(name: str, device_kind: str, dtype: torch.dtype) -> Case:
    """The same weights and inputs in any type, all exact in bfloat16. On a CPU they are cut down, for a rehearsal."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # all the contenders' models would not fit on a card in float32
    with torch.device(device_kind):
        case = MODELS[name].make(device_kind == "cpu")
    torch.set_default_dtype(torch.float32)
    for weight in case.model.eval().parameters():
        weight.data = weight.data.to(dtype)
    for norm in case.model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.to(dtype)
    if "pixel_values" in case.inputs:
        case.inputs["pixel_values"] = case.inputs["pixel_values"].to(dtype)
    case.rewind()
    return case
