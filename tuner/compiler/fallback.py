"""What happens under a release of torch that is newer than any that we have checked."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from tuner.errors import TunerError
from tuner.runtime import settings
from tuner.torch_internals import releases

_log = logging.getLogger(__name__)


def or_plain_inductor(ours: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    """Under a release that was checked, a failure is a fault of ours or of the model, and is not hidden."""
    if not releases.is_unchecked():
        return ours()
    settings.warn_once(
        "newer torch",
        f"torch {torch.__version__} is newer than {releases.NEWEST_CHECKED}, the newest that schedule-tuner has been "
        "checked with: a graph that it fails to compile gets plain Inductor",
    )
    try:
        return ours()
    except Exception as error:
        if isinstance(error, TunerError) or releases.is_restart(error):
            raise
        cause = f"a compile failed under torch {torch.__version__} with {type(error).__name__}: {error!s:.200}"
        if settings.strict():
            raise TunerError(cause) from error
        _log.warning("%s; using plain Inductor", cause)
    return plain()
