"""The arguments that name workloads and models, which `tuner tune` and `tuner check` share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from tuner import fields
from tuner.errors import BadInputError
from tuner.workloads.workload import Request

_HUB_PREFIX, _ARCHIVE_SUFFIX = "hf:", ".pt2"


def _read_range(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    first, dots, last = text.partition("..")
    try:
        least, greatest = fields.read_size(first.strip()), fields.read_size((last if dots else first).strip())
    except ValueError:
        raise BadInputError(f"--{option.name} must be a size or a range such as 1..8, not {text[:80]!r}") from None
    if least > greatest:
        raise BadInputError(f"--{option.name} {text} is reversed: write {greatest}..{least}")
    return least, greatest


def _read_dtype(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    try:
        return text and fields.read_dtype(text)
    except ValueError as expected:
        raise BadInputError(f"--dtype must be {expected}, not {str(text)[:80]!r}") from None


def _is_model(argument: str) -> bool:
    return argument.startswith(_HUB_PREFIX) or argument.endswith(_ARCHIVE_SUFFIX)


def with_models_traced(arguments: Sequence[str], described: dict[str, Any], device: str) -> list[str | Request]:
    """Replaces each model among the arguments by its workloads."""
    for name in (name for name, value in described.items() if value):
        if not any(map(_is_model, arguments) if name == "freezing" else (a.startswith(_HUB_PREFIX) for a in arguments)):
            raise BadInputError(f"--{name} describes a model, so it needs an argument such as hf:NAME")
    if not any(map(_is_model, arguments)):
        return list(arguments)
    from tuner.models.named import ModelOptions, archive_requests, hub_model_requests

    options = ModelOptions(**described, device="cpu" if device == "cpu" else "auto")  # a GPU may be on another machine
    inputs: list[str | Request] = []
    for argument in arguments:
        if argument.startswith(_HUB_PREFIX):
            inputs += hub_model_requests(argument.removeprefix(_HUB_PREFIX), options)
        else:
            inputs += archive_requests(Path(argument), options) if _is_model(argument) else [argument]
    return inputs


_DESCRIBED = ("batch", "tokens", "dtype", "freezing")
_PARAMETERS = (
    click.argument("arguments", metavar="(WORKLOAD | FILE | suite:NAME | hf:NAME | MODEL.pt2)...", nargs=-1),
    click.option("--batch", metavar="1..8", callback=_read_range, help="Batch sizes of an hf: model. Default: 1."),
    click.option("--tokens", metavar="16..512", callback=_read_range, help="Its sequence lengths. Default: 16..512."),
    click.option("--dtype", metavar="float32", callback=_read_dtype, help="Its type. Default: as configured."),
    click.option("--freezing", is_flag=True, help="A model will run with torch.compile's freezing option."),
)


def workload_parameters(command: Callable[..., Any]) -> Callable[..., Any]:
    for parameter in reversed(_PARAMETERS):
        command = parameter(command)
    return command


def pop_described(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the options that describe a model out of a command's."""
    return {name: options.pop(name) for name in _DESCRIBED}
