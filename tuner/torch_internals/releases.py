"""Which releases of torch have been checked, and the little that is needed to get by on a newer one."""

from collections.abc import Mapping
from typing import Any

import torch

NEWEST_CHECKED = "2.14"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def is_unchecked() -> bool:
    return _release(torch.__version__) > _release(NEWEST_CHECKED)


def plain_inductor(mode: str | None, options: Mapping[str, Any]) -> Any:
    """The default backend. It checks the options, and holds them with the mode's as its `config`."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


def is_restart(error: Exception) -> bool:
    """Whether Dynamo is asking to trace the frame again, which is no failure."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)
