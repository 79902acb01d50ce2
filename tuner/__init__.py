"""Search kernel schedules, keep the winners, and serve them to PyTorch.

The names in `__all__` are the public surface. Each is imported on first use, so that
`import tuner` costs neither torch, Ray nor Optuna.
"""

from pkgutil import resolve_name
from typing import Any

_PUBLIC = {
    "BadInputError": "tuner.errors:BadInputError",
    "InductorPass": "tuner.compiler.inductor_pass:InductorPass",
    "Kernel": "tuner.own_kernels.compiled:Kernel",
    "Record": "tuner.database.records:Record",
    "TunerError": "tuner.errors:TunerError",
    "TunerWarning": "tuner.errors:TunerWarning",
    "coverage": "tuner.models.extraction:coverage",
    "explain_compile": "tuner.compiler.explain:explain_compile",
    "extract": "tuner.models.extraction:extract",
    "lookup": "tuner.runtime.lookup:lookup",
    "ops": "tuner.ops",
    "stats": "tuner.runtime.traffic:stats",
    "study": "tuner.search.studies:study",
    "triton": "tuner.triton",
    "tunable": "tuner.own_kernels.decorator:tunable",
    "tune": "tuner.job.api:tune",
    "tune_model": "tuner.models.tuning:tune_model",
    "use": "tuner.runtime.lookup:use",
}
__all__ = [name for name in _PUBLIC if name != "triton"]  # which needs an optional package


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("schedule-tuner")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    globals()[name] = resolve_name(_PUBLIC[name])
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
