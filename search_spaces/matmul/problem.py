"""Matmul in torch's terms. A is [m, k] and B is [k, n], both with a leading batch or both without."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from search_spaces.epilogue import ACTIVATE, small_integers
from search_spaces.matmul.layouts import layout_of
from tuner.definitions import Arguments
from tuner.problem import Problem, alike, dtype_name, random_tensor
from tuner.workloads.workload import Workload

_TF32_ERROR = 2**-8  # four units in the last of its ten bits


class Matmul(Problem):
    schema = "(Tensor a, Tensor b, Tensor? bias, str activation) -> Tensor[]"

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        a, b, bias, activation = arguments
        if a.ndim not in (2, 3) or b.shape[:-1] != (*a.shape[:-2], a.shape[-1]) or not alike(a, b, bias):
            return None
        a_layout, b_layout = layout_of(a.shape, a.stride(), "n"), layout_of(b.shape, b.stride(), "t")
        if not (a_layout and b_layout) or (bias is not None and bias.shape != b.shape[-1:]):
            return None
        return {
            "m": a.shape[-2],
            "n": b.shape[-1],
            "k": a.shape[-1],
            "batch": a.shape[0] if a.ndim == 3 else 1,
            "layout": a_layout + b_layout,
            "bias": bias is not None,
            "activation": activation,
            "tf32": a.is_cuda and a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
            "dtype": dtype_name(a.dtype),
        }

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        m, n, k = workload["m"], workload["n"], workload["k"]
        batch = (workload["batch"],) if workload["batch"] > 1 else ()

        def matrix(rows: int, columns: int, layout: str) -> Tensor:
            if layout == "n":
                return random_tensor(workload, generator, *batch, rows, columns)
            return random_tensor(workload, generator, *batch, columns, rows).mT

        # Sums of unit spread keep an activation in the range where it bends.
        a, b = matrix(m, k, workload["layout"][0]).mul_(k**-0.5), matrix(k, n, workload["layout"][1])
        return a, b, random_tensor(workload, generator, n) if workload["bias"] else None, workload["activation"]

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        a, b = arguments[:2]
        return [a.new_empty((*a.shape[:-1], b.shape[-1]))]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        a, b, bias, activation = arguments
        if a.ndim == 2:
            product = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
        else:
            product = torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)
        return [ACTIVATE[activation](product)]

    def least_error(self, dtype: torch.dtype) -> float:
        """Where TF32 is allowed, cuBLAS may still use full precision, and so be no sample of TF32's error."""
        return _TF32_ERROR if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else 0.0

    def gains_from_inductor(self, workload: Workload) -> bool:
        return workload["activation"] != "none"

    @contextmanager
    def torch_settings(self, workload: Workload) -> Iterator[None]:
        before = torch.backends.cuda.matmul.fp32_precision
        torch.backends.cuda.matmul.fp32_precision = "tf32" if workload["tf32"] else before
        try:
            yield
        finally:
            torch.backends.cuda.matmul.fp32_precision = before

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        yield small_integers(self.make_arguments(workload, generator), generator)

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        m, n, k = workload["m"], workload["n"], workload["k"]
        for rows, step in ((m + 1, 1), (m + 1, 8), (m + 8, 8), (m, 1), (m, 8)):
            yield workload.replace(m=rows, n=n + step, k=k + step)


PROBLEM = Matmul()
