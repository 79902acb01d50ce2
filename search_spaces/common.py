"""What the operators' declarations share."""

from pathlib import Path
from typing import Any

from tuner import fields
from tuner.definitions import Template, lazy
from tuner.workloads.workload import Workload

# In a checkout the folder is at the top, with no __init__.py: it would shadow the `kernels` that transformers imports.
_INSTALLED_KERNELS = Path(__file__).with_name("kernels")
KERNELS = _INSTALLED_KERNELS if _INSTALLED_KERNELS.is_dir() else Path(__file__).parent.with_name("kernels")
ALL_ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu", "relu6")  # kernels number them in this order
EPILOGUE_FIELDS = (
    fields.flag("bias"),
    fields.choice("activation", *ALL_ACTIVATIONS),
    fields.flag("residual", extension=True),
)
NORMS = ("none", "rms", "rms_1p")  # the last multiplies by 1 + gain. Kernels number them in this order
NORM_EXTENSIONS = ("plus_one", "addend")  # of rms_norm
FROZEN = fields.flag("frozen")  # the weights never change, so a template may prepare them once
FLOAT_TYPES = ("float32", "bfloat16", "float16")


def built_in_template(
    name: str, operator: str, device_kind: str, dtypes: tuple[str, ...], module: str, summary: str, **options: Any
) -> Template:
    """`module` is the implementation's name within this package."""
    implementation = lazy(f"search_spaces.{module}")
    return Template(name, operator, device_kind, dtypes, implementation, (), summary, kernel_folder=KERNELS, **options)


def element_bytes(workload: Workload) -> int:
    return fields.DTYPE_BYTES[workload["dtype"]]


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)
