"""The vendor's fused calls, and Inductor at its best, which kernels on a GPU must beat."""

import pytest
import torch
from host.devices import H100
from host.harness import make_arguments

from search_spaces.matmul.gpu_baselines import gpu_baselines
from tuner.backends.discovery import device_at
from tuner.checking.check import Check
from tuner.workloads.applicability import races_inductor
from tuner.workloads.workload import parse_workload

MATMUL, CONV = "matmul:m=48,n=64,k=32,", "conv2d:batch=2,channels=16,height=9,width=9,filters=32,window=3,"
FUSED = {
    MATMUL + "bias=true,activation=relu": "cuBLASLt",
    MATMUL + "bias=true,activation=gelu_tanh": "cuBLASLt",
    MATMUL + "residual=true,activation=silu": "cuBLASLt",
    CONV + "activation=relu,end_padding=1": "fused cuDNN",
    CONV + "activation=relu,bias=true,residual=true": "fused cuDNN",
}


@pytest.mark.gpu
@pytest.mark.parametrize("text", FUSED)
def test_fused_calls_are_offered_and_right(text):
    workload = parse_workload(text, "cuda")
    problem = workload.operator.problem()
    assert not Check(problem, make_arguments(workload, "cuda")).fault(problem.baselines(workload)[FUSED[text]])


@pytest.mark.parametrize("text", [text for text in FUSED if text.startswith("matmul")])
def test_cublaslt_never_stands_for_a_call_on_a_cpu(text, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    workload = parse_workload(text, "cuda")
    with pytest.raises(RuntimeError, match="needs a GPU"):
        gpu_baselines(workload)["cuBLASLt"](*make_arguments(workload))


@pytest.mark.parametrize(
    ("types", "races", "autotunes"),
    [
        ("weights=int8", True, True),
        ("weights=float8", True, True),
        ("weights=int8,inputs=int8", True, False),
        ("weights=float8,inputs=float8", False, False),
        ("weights=int4", False, False),
    ],
)
def test_inductor_is_raced_where_eager_torch_widens_or_scales_in_a_pass_of_its_own(types, races, autotunes):
    workload = parse_workload(MATMUL + types, "cuda")
    assert races_inductor(workload, H100) == races
    assert workload.operator.problem().inductor_options(workload).get("max_autotune", False) == autotunes
    assert not races_inductor(workload, device_at(torch.device("cpu")))
