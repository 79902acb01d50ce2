"""The row reductions in torch's terms. Each takes a matrix [rows, cols], and gives contiguous outputs."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.rows.operands import Operands
from tuner.definitions import Arguments
from tuner.problem import Problem, alike, dtype_name, random_tensor
from tuner.workloads.workload import Workload


class RowProblem(Problem):
    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x = arguments[0]
        if x.ndim != 2 or not alike(x):
            return None
        return {"rows": x.shape[0], "cols": x.shape[1], "dtype": dtype_name(x.dtype)}

    def gains_from_inductor(self, workload: Workload) -> bool:
        return True

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        arguments = self.make_arguments(workload, generator)
        arguments[0][:, -1] = 30  # the last column dominates each row's sum
        yield arguments

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        for step in (3, 8, 0):
            yield workload.replace(rows=workload["rows"] + 1, cols=workload["cols"] + step)


class Softmax(RowProblem):
    schema = "(Tensor x) -> Tensor[]"

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        return (random_tensor(workload, generator, workload["rows"], workload["cols"]),)

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        return [arguments[0].new_empty(arguments[0].shape)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        return [torch.softmax(arguments[0], -1)]


class Norm(RowProblem):
    """With a residual, the outputs are the norm of x + residual, and that sum."""

    schema = (
        "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool plus_one=False,"
        " Tensor? addend=None) -> Tensor[]"
    )
    has_bias: bool

    @abstractmethod
    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor: ...

    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        x, residual, weight, bias, _, plus_one, addend = Operands(*arguments)
        matrix = super().describe(x)
        if not matrix or not alike(x, residual, weight, bias, addend) or (bias is not None and not self.has_bias):
            return None
        shapes = (residual, x.shape), (addend, x.shape), (weight, x.shape[1:]), (bias, x.shape[1:])
        if any(tensor is not None and tensor.shape != shape for tensor, shape in shapes):
            return None
        extensions = {name: True for name, is_set in (("plus_one", plus_one), ("addend", addend is not None)) if is_set}
        return None if plus_one and weight is None else {**matrix, "residual": residual is not None, **extensions}

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        rows, cols = workload["rows"], workload["cols"]
        x = random_tensor(workload, generator, rows, cols).add_(0.5)  # a mean of zero would hide a missing mean
        residual = random_tensor(workload, generator, rows, cols) if workload["residual"] else None
        bias = random_tensor(workload, generator, cols) if self.has_bias else None
        weight, plus_one = random_tensor(workload, generator, cols), workload.values.get("plus_one", False)
        addend = random_tensor(workload, generator, rows, cols) if workload.values.get("addend") else None
        return Operands(x, residual, weight, bias, 1e-5, plus_one, addend)

    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        x, residual = arguments[:2]
        return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        x, residual, weight, bias, eps, plus_one, addend = Operands(*arguments)
        total = x if residual is None else x + residual
        if plus_one and weight is not None:
            wide = torch.promote_types(x.dtype, torch.float32)
            result = self.normalise(total.to(wide), 1 + weight.to(wide), bias, eps).to(x.dtype)
        else:
            result = self.normalise(total, weight, bias, eps)
        return [result if addend is None else result + addend, *([] if residual is None else [total])]


class LayerNorm(Norm):
    has_bias = True

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], weight, bias, eps)


class RmsNorm(Norm):
    has_bias = False

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return functional.rms_norm(x, list(x.shape[1:]), weight, eps)

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """On a GPU torch's own kernel may go by way of a row's mean, and one infinity then makes the whole row NaN."""
        return _RmsNormByDefinition().reference(*arguments)


class _RmsNormByDefinition(Norm):
    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        scaled = x * (x.square().mean(1, keepdim=True) + eps).rsqrt()
        return scaled if weight is None else scaled * weight


SOFTMAX, LAYER_NORM, RMS_NORM = Softmax(), LayerNorm(), RmsNorm()
