"""Grouped matmul in torch's terms. A is [m, k], B is [groups, k, n], and an int32 offset ends each group's rows.

Rows beyond the last offset belong to no group, and their outputs are zeros.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.epilogue import small_integers
from search_spaces.matmul.layouts import layout_of
from tuner.definitions import Arguments, Call
from tuner.problem import Problem, alike, dtype_name, random_tensor, widened
from tuner.torch_internals.core import grouped_mm
from tuner.workloads.workload import Workload


def _native(a: Tensor, b: Tensor, offsets: Tensor) -> Sequence[Tensor]:
    return [grouped_mm(a, b, offsets)]


def _by_group(a: Tensor, b: Tensor, offsets: Tensor) -> Sequence[Tensor]:
    ends = offsets.tolist()
    groups = zip([0, *ends], ends, b, strict=False)
    parts = [a[start:end] @ weights for start, end, weights in groups if end > start]
    return [torch.cat([*parts, a.new_zeros((a.shape[0] - ends[-1], b.shape[2]))])]


class GroupedMatmul(Problem):
    schema = "(Tensor a, Tensor b, Tensor offsets) -> Tensor[]"

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        a, b, offsets = arguments
        if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[1] or not alike(a, b):
            return None
        if offsets.shape != b.shape[:1] or offsets.dtype != torch.int32 or offsets.device != a.device:
            return None
        if layout_of(a.shape, a.stride(), "n") != "n" or not (b_layout := layout_of(b.shape, b.stride(), "t")):
            return None
        sizes = {"groups": b.shape[0], "m": a.shape[0], "n": b.shape[2], "k": a.shape[1]}
        return {**sizes, "layout": "n" + b_layout, "dtype": dtype_name(a.dtype)}

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        """Groups are uneven, as a router makes them. Their sizes depend only on the workload, so times compare."""
        groups, m, n, k = (workload[size] for size in ("groups", "m", "n", "k"))
        a = random_tensor(workload, generator, m, k).mul_(k**-0.5)
        transposed = workload["layout"] == "nt"
        b = random_tensor(workload, generator, groups, *((n, k) if transposed else (k, n)))
        router = torch.Generator().manual_seed(0)
        chosen = torch.multinomial(torch.randn(groups, generator=router).mul(0.5).exp(), m, True, generator=router)
        offsets = chosen.bincount(minlength=groups).cumsum(0).to(a.device, torch.int32)
        return a, b.mT if transposed else b, offsets

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        a, b, _ = arguments
        return [a.new_empty((a.shape[0], b.shape[2]))]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        """Torch's own operator does not wait for the device, but takes only some types and strides."""
        a, b, offsets = arguments
        strides = (a.stride(0), b.stride(0), max(b.stride()[1:]), b.shape[2])
        is_aligned = not any(x.data_ptr() % 16 for x in (a, b)) and not any(x * a.itemsize % 16 for x in strides)
        if not is_aligned or a.dtype == torch.float64:
            return _by_group(a, b, offsets)
        in_no_group = torch.arange(a.shape[0], device=a.device).unsqueeze(1) >= offsets[-1]
        return [grouped_mm(a, b, offsets).masked_fill_(in_no_group, 0)]

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        return _by_group(*map(widened, arguments))

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        return {"eager": self.compute, "grouped_mm": _native}

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        a, b, offsets = small_integers(self.make_arguments(workload, generator), generator)
        yield a, b, offsets
        yield a, b, (offsets >= offsets[len(offsets) // 2]).int() * workload["m"]  # all rows in one group
        yield a, b, offsets // 2  # half of the rows in none

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        for step in (1, 8, 0):
            yield workload.replace(m=workload["m"] + 1, n=workload["n"] + step, k=workload["k"] + step)


PROBLEM = GroupedMatmul()
