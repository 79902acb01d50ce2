"""A transformers Llama model as a GGUF file, run by llama.cpp through its C interface."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy
import torch
from torch import Tensor

_FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def _rotary_pairs_adjacent(weight: Tensor, heads: int) -> Tensor:
    """Transformers rotates element i of a head with element i + dim / 2, and llama.cpp rotates neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _named_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """A tied output layer is listed only as the embedding, which is how llama.cpp expects it."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        heads = rotated.get(name.split(".")[-2])
        yield names.get_name(name, (".weight",)), _rotary_pairs_adjacent(weight, heads) if heads else weight


def _write_bfloat16(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")  # the benchmark passes token numbers
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in _named_weights(model):
        if weight.ndim == 1:
            writer.add_tensor(name, weight.detach().float().numpy())
        else:
            raw = weight.detach().bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(model: Any, file_type: str, stem: Path) -> Path:
    """Writes the file if it is missing. Quantised files come from llama.cpp's own quantiser, at its defaults."""
    path = stem.with_name(f"{stem.name}-{file_type}.gguf")
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    if file_type == "BF16":
        _write_bfloat16(model, unfinished)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.nthread = _FILE_TYPES[file_type], torch.get_num_threads()
        source = gguf_file(model, "BF16", stem)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(unfinished), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp could not quantise {source}")
    return unfinished.rename(path)


class LlamaCpp:
    """With llama.cpp's default settings, and torch's number of threads."""

    def __init__(self, path: Path, length: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def restart(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def feed(self, tokens: Tensor) -> Tensor:
        """The logits after the last token. The next call overwrites them."""
        numbers = tokens[0].tolist()
        batch = (llama_cpp.llama_token * len(numbers))(*numbers)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(batch, len(numbers))):
            raise SystemExit("llama_decode failed")
        logits = llama_cpp.llama_get_logits_ith(self._context, -1)
        return torch.from_numpy(numpy.ctypeslib.as_array(logits, (self._vocabulary,)))
