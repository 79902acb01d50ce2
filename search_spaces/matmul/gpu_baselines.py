"""cuBLASLt's fused epilogues, which beat a matmul and a second kernel. Each refuses a CPU's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from search_spaces.epilogue import ACTIVATE
from search_spaces.matmul import is_quantised
from search_spaces.matmul.operands import Operands
from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload


def _on_gpu(arguments: Arguments) -> Operands:
    x = Operands(*arguments)
    if not x.a.is_cuda:
        raise RuntimeError("cuBLASLt needs a GPU")
    return x


def _with_activation(*arguments: Any) -> Sequence[Tensor]:
    """Its GELU is the tanh form. That stands for the exact one only in types whose rounding hides the difference."""
    x = _on_gpu(arguments)
    return [torch.ops.aten._addmm_activation(x.bias, x.a, x.b, use_gelu=x.activation != "relu")]


def _with_residual(*arguments: Any) -> Sequence[Tensor]:
    x = _on_gpu(arguments)
    return [ACTIVATE[x.activation](torch.ops.aten.addmm(x.residual, x.a, x.b))]


def gpu_baselines(w: Workload) -> Mapping[str, Call]:
    if is_quantised(w) or w["batch"] > 1 or not torch.version.cuda:
        return {}
    if w["residual"]:
        return {} if w["bias"] else {"cuBLASLt": _with_residual}
    return {"cuBLASLt": _with_activation} if w["bias"] and w["activation"] in ("relu", "gelu", "gelu_tanh") else {}
