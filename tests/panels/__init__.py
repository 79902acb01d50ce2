"""A matmul template whose schedule says how frozen weights are packed: their rows are padded by `padding` floats."""

import sys
from pathlib import Path

import pytest
import torch
from support import plant

from tuner.backends.cpu.launch import Plan, cpu_program, longs
from tuner.definitions import Preparation, Template
from tuner.program import Output, inputs_of
from tuner.source import Source
from tuner.space import Space
from tuner.workloads import registry

KERNEL = Path(__file__).with_name("kernel.c")
packs = []  # the layout of each packing that ran


class PanelPlan(Plan):
    _fields_ = longs("m n k a_row_stride b_k_stride b_column_stride")


def declines(workload, device):
    return None if (workload["batch"], workload["activation"]) == (1, "none") else "it takes plain matmuls"


def space(workload, device):
    return Space({"padding": (1, 2, 3)})


def sources(workload, schedule, device):
    return [Source.from_file(KERNEL, "generic", {})]


def suits_constants(workload, arguments):
    return bool(arguments[1].isfinite().all())


def bind(modules, workload, schedule, device, arguments):
    (a, b, _, _, residual, *_), (m, n, k), padding = arguments, (workload[size] for size in "mnk"), schedule["padding"]
    if a.ndim != 2 or a.stride(1) != 1 or not (residual is None or residual.is_contiguous()):
        return None

    def pack(a, b, *_):
        packs.append(padding)
        return torch.nn.functional.pad(b.contiguous(), (0, padding))

    preparations = [Preparation(1, f"padded by {padding}", pack)] if workload["frozen"] else []
    k_stride, column_stride = (n + padding, 1) if preparations else b.stride()
    plan = PanelPlan(m=m, n=n, k=k, a_row_stride=a.stride(0), b_k_stride=k_stride, b_column_stride=column_stride)
    inputs = [inputs_of(arguments)[position] for position in (0, 1, 2, 4)]
    return cpu_program(modules[0], plan, inputs, [Output.dense((m, n), a.dtype)], 4 * k, preparations)


TEMPLATE = Template(
    "panels", "matmul", "cpu", ("float32",), lambda: sys.modules[__name__], (KERNEL,), extensions=("residual",)
)


@pytest.fixture
def plant_panels(db, monkeypatch):
    """Installs the template, and returns a function that plants records of it."""
    monkeypatch.setattr(registry, "_added_templates", lambda: [TEMPLATE])
    packs.clear()

    def plant_records(*texts, padding=1, **changes):
        winner = {"winner": "panels"} if changes.get("won", True) else {}
        own = {"template": "panels", "source_hash": TEMPLATE.source_hash, "schedule": {"padding": padding}}
        return plant(db, *texts, **own, **winner, **changes)

    return plant_records
