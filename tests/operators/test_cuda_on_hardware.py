"""What only a GPU can show, for every CUDA template: streams, graphs, devices, threads and compute-sanitizer."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from host.devices import H100
from host.harness import bind_on_gpu, make_arguments

from tuner.backends.cuda.hardware import cuda_device
from tuner.checking.check import Check
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

WORKLOADS = [
    parse_workload(text, "cuda")
    for text in (
        "matmul:m=3000,n=2056,k=328,bias=true,activation=gelu",
        "matmul:m=3,n=1000,k=4104",
        "matmul:m=16,n=1000,k=4096,weights=int4,group=128",
        "matmul:m=300,n=1008,k=4112,weights=float8,inputs=float8",
        "grouped_matmul:groups=8,m=700,n=520,k=328",
        "conv2d:batch=9,channels=72,height=57,width=55,filters=136,window=3,stride=2,padding=1,bias=true",
        "conv2d:batch=9,channels=3,height=57,width=55,filters=72,window=7,stride=2,padding=3,bias=true,activation=relu",
        "conv2d:batch=9,channels=3,height=57,width=56,filters=136,window=14,stride=14,bias=true",
        "conv2d:batch=9,channels=72,height=29,width=27,filters=136,window=3,padding=1,residual=true",
        "matmul:m=3000,n=776,k=328,bias=true,residual=true",
        "matmul:m=300,n=1000,k=328,gated=true,activation=silu",
        "attention:batch=3,heads=16,queries=517,keys=517,dim=128,kv_heads=4,causal=true",
        "attention:batch=2,heads=8,queries=1,keys=3001,dim=64,mask=keys",
        "decode_attention:batch=2,heads=8,keys=3001,dim=64,kv_heads=2,norm=rms",
        "softmax:rows=300,cols=5000",
        "layer_norm:rows=300,cols=770,residual=true",
        "rms_norm:rows=3,cols=70000",
    )
]
PAIRS = [(template, workload) for workload in WORKLOADS for template in usable_templates(workload, H100)]


@pytest.fixture(params=PAIRS, ids=lambda pair: f"{pair[0].name}-{pair[1]}")
def subject(request):
    return Subject(*request.param)


class Subject:
    """A template's default schedule, bound on one device."""

    def __init__(self, template, workload, torch_device="cuda:0"):
        implementation, device = template.implementation(), cuda_device(torch.device(torch_device).index)
        if reason := implementation.declines(workload, device):
            pytest.skip(reason)
        self.template, self.workload = template, workload
        self.arguments = make_arguments(workload, torch_device)
        schedule = implementation.space(workload, device).default()
        self.call = bind_on_gpu(template, workload, schedule, self.arguments)

    def fault(self, call, arguments=None):
        return Check(self.workload.operator.problem(), arguments or self.arguments).fault(call)

    def overwrite_arguments(self, *values):
        for argument, value in zip(self.arguments, values, strict=True):
            if isinstance(argument, torch.Tensor):
                argument.copy_(value)

    def hand_back_writes(self, *values):
        for position in self.workload.operator.problem().mutated():
            values[position].copy_(self.arguments[position])


def test_every_cuda_template_is_covered():
    declared = (template for operator in registry.operators().values() for template in operator.templates)
    assert {template for template, _ in PAIRS} == {template for template in declared if template.device_kind == "cuda"}


@pytest.mark.gpu
def test_default_schedule_is_right_and_deterministic(subject):
    assert not subject.fault(subject.call)
    assert all(map(torch.equal, subject.call(*subject.arguments), subject.call(*subject.arguments)))


@pytest.mark.gpu
def test_launch_waits_its_turn_on_a_side_stream(subject):
    def late_call(*values):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a launch on another stream would now see the old arguments
            subject.overwrite_arguments(*values)
            outputs = subject.call(*subject.arguments)
        torch.cuda.synchronize()
        subject.hand_back_writes(*values)
        return outputs

    assert not subject.fault(late_call, make_arguments(subject.workload, "cuda:0", seed=1))


@pytest.mark.gpu
def test_a_graph_replays_on_new_values(subject):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call of all, then one that may overlap it
        subject.call(*subject.arguments)
        outputs = subject.call(*subject.arguments)
    subject.call(*make_arguments(subject.workload, "cuda:0", seed=2))

    def replay(*values):
        subject.overwrite_arguments(*values)
        graph.replay()
        subject.hand_back_writes(*values)
        return outputs

    assert not subject.fault(replay, make_arguments(subject.workload, "cuda:0", seed=1))


@pytest.mark.gpu
def test_a_new_thread_can_call(subject):
    with ThreadPoolExecutor(1) as pool:
        assert not subject.fault(lambda *arguments: pool.submit(subject.call, *arguments).result())


@pytest.mark.gpu
def test_runs_on_the_device_of_its_tensors(subject):
    if torch.cuda.device_count() < 2 or cuda_device(1) != cuda_device(0):
        pytest.skip("needs two GPUs of one model")
    other = Subject(subject.template, subject.workload, "cuda:1")
    with torch.cuda.device(0):
        assert not other.fault(other.call)
        assert not other.fault(subject.call)
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_chain_of_dependent_launches_sees_each_result():
    workload = parse_workload("matmul:m=8,n=4096,k=4096", "cuda")
    for template in usable_templates(workload, cuda_device(0)):
        subject = Subject(template, workload)
        start, _, *rest = subject.arguments
        shift = torch.eye(4096, dtype=start.dtype, device=start.device).roll(1, 0).T
        x, graph = start, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(50):
                (x,) = subject.call(x, shift, *rest)
        graph.replay()
        assert torch.equal(x, start.roll(50, 1))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_under_compute_sanitizer(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # else an overrun stays within torch's pool
    # Counting a kernel's parameters ends in a refused driver call, which is no fault.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    tests = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_default_schedule"]
    done = subprocess.run([*sanitizer, *tests], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
