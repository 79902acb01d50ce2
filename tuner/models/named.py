"""The workloads of a model that the command line names: `hf:NAME`, or a torch.export archive."""

import logging
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor, nn

from tuner.errors import BadInputError
from tuner.fields import MAX_SIZE
from tuner.models.example import running_calls
from tuner.models.extraction import compile_settings, coverage_of, describe_coverage, requests_of
from tuner.models.inputs import Inputs, Span, spans_by_size
from tuner.models.layers import fewer_layers
from tuner.models.tracing import Trace, traced
from tuner.terminal.output import say
from tuner.terminal.phases import phase
from tuner.torch_internals.core import shapes_config, tree_leaves
from tuner.workloads.workload import Request

_DEFAULT_TOKENS, _DEFAULT_IMAGE_SIZE = (16, 512), 224
_HUB_TIMEOUT_S = 3


@dataclass(frozen=True)
class ModelOptions:
    """The options of `tuner tune` that describe a model. None stands for the default."""

    batch: Span | None = None
    tokens: Span | None = None
    dtype: str | None = None
    freezing: bool = False
    device: str = "auto"


@contextmanager
def _one_line_errors(what: str) -> Iterator[None]:
    """Other packages' loaders raise many types, and log each retry."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    except BadInputError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise BadInputError(f"{what}: {cause[:300]}") from None
    finally:
        logging.disable(level)


@contextmanager
def _tracing(model: Any, calls: Sequence[Inputs], options: ModelOptions) -> Iterator[Trace]:
    config = compile_settings(None, {"freezing": True} if options.freezing else None)
    with (
        torch.no_grad(),
        # Otherwise a length that happens to equal the head size would become a constant.
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        running_calls(model, calls, any(call.spans for call in calls), options.device) as example,
        traced(example, config) as trace,
    ):
        yield trace


def _requests(trace: Trace, name: str) -> list[Request]:
    say(describe_coverage(coverage_of(trace)))
    if not (requests := requests_of(trace)):
        raise BadInputError(f"{name} runs no operator that can be tuned; `tuner ops` lists those")
    return [replace(request, origin=name) for request in requests]


def _why_no_hub(name: str) -> str | None:
    """Asks once, where the hub's client would retry for half a minute without a word."""
    import huggingface_hub as hub

    url = hub.hf_hub_url(name, "config.json")
    try:
        hub.get_session().head(url, timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # its type depends on the client's HTTP library
        return f"cannot reach {url}: {error}"
    return None


def _configuration(name: str) -> Any:
    """Without the hub, a copy from an earlier download will do."""
    from transformers import AutoConfig

    cause = None if Path(name).exists() else _why_no_hub(name)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False, local_files_only=bool(cause))
    except OSError as error:
        raise OSError(cause or error) from None


def _build(config: Any, dtype: torch.dtype) -> nn.Module:
    """The class that the checkpoint was saved from, with no weights."""
    import transformers

    known = [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]
    with torch.device("meta"):
        if known and issubclass(known[0], transformers.PreTrainedModel):
            return known[0]._from_config(config, dtype=dtype).eval()
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True)
        automatic = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return automatic.from_config(config, dtype=dtype, trust_remote_code=False).eval()


def _token_range(config: Any, given: Span | None) -> Span:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if given and limit and given[1] > limit:
        raise BadInputError(f"--tokens reaches {given[1]}, but the model takes at most {limit}")
    least, greatest = given or _DEFAULT_TOKENS
    return min(least, limit or least), min(greatest, limit or greatest)


def _call(model: Any, batch: int, options: ModelOptions) -> Inputs:
    """One call at this batch size, which stands for the ranges of the options."""
    config, ranges = model.config, [(batch, *options.batch)] if options.batch and batch > 1 else []
    if model.main_input_name == "pixel_values" and not options.tokens:
        size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
        shape = batch, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        return Inputs((torch.empty(shape, dtype=model.dtype, device="meta"),), {}, spans_by_size(ranges))
    if model.main_input_name != "input_ids":
        raise BadInputError(f"the model takes {model.main_input_name}, not tokens: give tuner.tune_model an example")
    least, greatest = _token_range(config, options.tokens)
    middle = (least + greatest + 1) // 2
    length = next((size for size in (middle, greatest, least) if size not in (1, batch)), middle)
    tokens = torch.zeros(batch, length, dtype=torch.long, device="meta")
    kwargs: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
    if config.is_encoder_decoder:
        kwargs["decoder_input_ids"] = (tokens[:, :1] if model.can_generate() else tokens).clone()
    elif model.can_generate():
        kwargs = {"max_new_tokens": max(2, greatest - length)} | (kwargs if batch > 1 else {})
        least = max(least, min(2, greatest))  # the decoding steps have the matmuls of one token
    return Inputs((tokens,), kwargs, spans_by_size([*ranges, (length, least, greatest)]))


def hub_model_requests(name: str, options: ModelOptions) -> list[Request]:
    """`name` is a transformers model on the hub, or a folder. Only its configuration is read, and none of its code."""
    if not find_spec("transformers"):
        raise BadInputError(f"hf:{name} needs transformers: pip install transformers")
    with _one_line_errors(f"cannot load hf:{name}"):
        config = _configuration(name)
        stated = config.dtype or config.get_text_config().dtype or torch.float32
        dtype = getattr(torch, options.dtype) if options.dtype else stated
        model: Any = _build(config, dtype)
    if config.is_encoder_decoder and not model.can_generate():
        model = model.base_model  # a classifier's small head looks for the end of the text, and so needs values
    least, greatest = options.batch or (1, 1)
    calls = [_call(model, batch, options) for batch in sorted({greatest, 1 if least == 1 else greatest}, reverse=True)]
    if getattr(config, "quantization_config", None):
        say(f"hf:{name} is quantised, but its configuration gives only the plain layers: use tuner.tune_model.")
    run = model.generate if "max_new_tokens" in calls[0].kwargs else model
    with (
        phase(f"Tracing hf:{name}"),
        _one_line_errors(f"cannot trace hf:{name}"),
        fewer_layers(model),
        _tracing(run, calls, options) as trace,
    ):
        return _requests(trace, f"hf:{name}")


def _exported_ranges(program: torch.export.ExportedProgram, example: Inputs) -> Iterator[tuple[int, int, int]]:
    """Each dynamic size of the example with its bounds. A size with no upper bound goes up to the example's."""
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    declared = [value for name in program.graph_signature.user_inputs if isinstance(value := values.get(name), Tensor)]
    given = [leaf for leaf in tree_leaves((example.args, example.kwargs)) if isinstance(leaf, Tensor)]
    for fake, real in zip(declared, given, strict=True):
        for size, example_size in zip(fake.shape, real.shape, strict=True):
            if isinstance(size, SymInt) and (bounds := program.range_constraints.get(size.node.expr)):
                greatest = int(bounds.upper) if bounds.upper < MAX_SIZE else example_size
                yield example_size, max(1, int(bounds.lower)), greatest


def archive_requests(path: Path, options: ModelOptions) -> list[Request]:
    """Loading an archive unpickles parts of it, so it must come from a trusted source."""
    if not zipfile.is_zipfile(path):
        raise BadInputError(
            f"cannot load {path}: " + ("it is not a torch.export archive" if path.exists() else "no such file")
        )
    with _one_line_errors(f"cannot load {path} as an archive from torch.export.save"):
        program = torch.export.load(path)
        if not program.example_inputs:
            raise BadInputError(f"{path} has no example inputs: export the model again")
        example = Inputs(*program.example_inputs)
        call = replace(example, spans=spans_by_size(_exported_ranges(program, example)))
        model = program.module()
    with phase(f"Tracing {path}"), _one_line_errors(f"cannot trace {path}"), _tracing(model, [call], options) as trace:
        return _requests(trace, str(path))
