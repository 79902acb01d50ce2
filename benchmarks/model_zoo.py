"""The models of models.py, each with its example inputs."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

TOKENS = 128
TITLES = {
    "bert-base": f"BERT-base, 1×{TOKENS}",
    "minilm": "all-MiniLM-L6-v2, 1×24",
    "vit-base": "ViT-base, 1×224²",
    "resnet-50": "ResNet-50, 1×224²",
    "mobilenet-v2": "MobileNetV2, 1×224², random weights",
    "distilbert": "DistilBERT, 4×50",
    "gpt2": f"GPT-2, 1×{TOKENS}, random weights",
    "gpt2-decode": f"GPT-2, one token after {TOKENS}, random weights",
    "llama": f"Llama-3-8B layer, 1×{TOKENS}, random weights",
    "llama-decode": f"Llama-3-8B layer, one token after {TOKENS}, random weights",
}
DEFAULT_MODELS = list(TITLES)[:5]
_ENCODERS = {
    "bert-base": ("google-bert/bert-base-uncased", (1, TOKENS)),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (1, 24)),
    "distilbert": ("distilbert/distilbert-base-uncased", (4, 50)),
}
_CLASSIFIERS = {"vit-base": "google/vit-base-patch16-224", "resnet-50": "microsoft/resnet-50"}
_LLAMA_LAYER = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 1}


class FirstOutput(nn.Module):
    """Gives only the logits or the last hidden state, so that every runtime computes the same thing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Tensor:
        return self.model(*inputs)[0]


def _mobilenet() -> nn.Module:
    """The configuration of google/mobilenet_v2_1.0_224, which is transformers' default."""
    config = transformers.MobileNetV2Config()
    config.num_labels = 1001
    model = transformers.MobileNetV2ForImageClassification(config)
    # With their initial statistics, batch norms let activations shrink until they are subnormal, which is slow.
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    model.train()(torch.randn(2, 3, 224, 224))
    return model


def _bare(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    image = torch.randn(1, 3, 224, 224)
    if name in _ENCODERS:
        repository, shape = _ENCODERS[name]
        tokens = torch.randint(1000, 20000, shape)
        return transformers.AutoModel.from_pretrained(repository), (tokens, torch.ones_like(tokens))
    if name in _CLASSIFIERS:
        return transformers.AutoModelForImageClassification.from_pretrained(_CLASSIFIERS[name]), (image,)
    if name == "mobilenet-v2":
        return _mobilenet(), (image,)
    tokens = torch.randint(1000, (1, TOKENS))
    if name.startswith("gpt2"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config()), (tokens,)
    return transformers.LlamaModel(transformers.LlamaConfig(**_LLAMA_LAYER, vocab_size=1000)), (tokens,)


def is_decoding(name: str) -> bool:
    return name.endswith("decode")


def build(name: str) -> tuple[FirstOutput, tuple[Any, ...]]:
    torch.manual_seed(0)
    bare, inputs = _bare(name)
    model = FirstOutput(bare).float().eval()
    if not is_decoding(name):
        return model, inputs
    # The cache goes by position, because transformers has renamed this argument.
    cache = (None,) * (2 if name.startswith("llama") else 0) + (transformers.DynamicCache(),)
    model(*inputs, *cache)
    return model, (inputs[0][:, -1:].clone(), *cache)
