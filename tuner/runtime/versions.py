"""Loads versions.c, with which a frozen graph's guard learns that no module has been written."""

import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

from tuner.program import executor
from tuner.runtime import kernels
from tuner.source import Source


def source() -> Source:
    return executor.host_source(Path(__file__).with_name("versions.c"), TUNER_PYTHON=sysconfig.get_config_var("SOABI"))


@cache
def extension() -> Any:
    """None, after a warning, if it does not build or load."""
    return kernels.or_torch("quick guards", lambda: executor.load_extension("tuner_versions", source()))
