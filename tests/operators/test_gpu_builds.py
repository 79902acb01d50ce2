"""Every GPU template has schedules, and builds, for each architecture. benchmarks/compile_all.py takes more."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from host import triton_process
from host.devices import A100, B200, H100, RTX_4090, RTX_5090
from host.harness import fault_in_build

from search_spaces.matmul.triton import tiled as triton_tiled
from tuner.backends.cache import build
from tuner.errors import BuildError
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

GROUPED = "grouped_matmul:groups=16,m=512,n=1024,k=512"
ATTENTION = "attention:batch=2,heads=8,kv_heads=2,keys=777,"
CONV = "conv2d:batch=8,height=56,width=56,filters=256,window=3,"
# Between them the cards build each type of matmul.
WORKLOADS = {
    A100: [
        "matmul:m=999,n=1000,k=1000,layout=nn,tf32=true,dtype=float32",
        "matmul:m=4,n=8192,k=2048,weights=int4,group=64",
        ATTENTION + "queries=777,dim=64,causal=true",
        "decode_" + ATTENTION + "dim=256,dtype=float16",
        CONV + "channels=3",
        "softmax:rows=999,cols=5000",
    ],
    RTX_4090: [
        "matmul:m=512,n=1024,k=768,bias=true,activation=gelu,dtype=float32",
        "matmul:m=512,n=4096,k=1024,weights=float8,inputs=float8",
        ATTENTION + "queries=777,dim=80,mask=keys",
        CONV + "channels=64",
        "rms_norm:rows=999,cols=4096,residual=true",
    ],
    H100: [
        "matmul:m=512,n=4096,k=1024,weights=int8,inputs=int8,gated=true,activation=silu",
        ATTENTION + "queries=1,dim=96",
        "matmul:m=16,n=6144,k=4096,n2=1024,n3=1024,norm=rms,weights=float8",
        "decode_" + ATTENTION + "dim=128,norm=rms",
    ],
    B200: [
        "matmul:m=2000,n=2048,k=1024,bias=true,activation=relu",
        ATTENTION + "queries=777,dim=128,dtype=float16",
        "layer_norm:rows=999,cols=770",
    ],
    RTX_5090: [
        "matmul:m=4,n=8192,k=2048,weights=int8,residual=true,activation=relu6",
        ATTENTION + "queries=777,dim=32,mask=full",
    ],
}


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    start = {"initializer": triton_process.leave_the_interpreter, "initargs": (str(tmp_path_factory.mktemp("triton")),)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **start) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.mark.parametrize("device", WORKLOADS, ids=lambda device: device.target)
def test_default_schedules_build(compiler, device):
    for workload in (parse_workload(text, "cuda") for text in (*WORKLOADS[device], GROUPED)):
        templates = usable_templates(workload, device)
        assert templates, workload
        for template in templates:
            implementation = template.implementation()
            schedule = implementation.space(workload, device).default()
            sources = implementation.sources(workload, schedule, device)
            if sources[0].is_triton:
                assert all(compiler(build, source).resources["registers"] for source in sources)
            else:
                assert fault_in_build(template, workload, schedule, device) is None


def drawn_workload(generator):
    m, n, k, rows, keys = (round(2 ** generator.uniform(0, 14)) for _ in range(5))
    dtype = generator.choice(["bfloat16", "float32"])
    weights = generator.choice(["", "weights=int8,", "weights=int8,inputs=int8,", "weights=int4,"])
    return generator.choice(
        [
            f"matmul:m={m},n={n},k={k},layout={generator.choice(['nt', 'nn', 'tn'])},dtype={dtype}",
            f"matmul:m={m},n={16 * n},k={32 * k},{weights}gated={generator.choice(['true', 'false'])},dtype={dtype}",
            f"matmul:m={1 + m % 16},n={16 * n},k={32 * k},{weights}dtype={dtype}",
            f"decode_attention:batch={1 + m % 99},heads={1 + n % 40},kv_heads=1,keys={keys},dim={8 + k % 32 * 8}",
            f"grouped_matmul:groups={generator.choice([1, 8, 256])},m={m},n={n},k={k},dtype={dtype}",
            f"attention:batch=4,heads=8,queries={rows},keys={keys},dim={8 * generator.randint(2, 32)},"
            f"mask={generator.choice(['none', 'full'])},dtype={dtype}",
        ]
    )


@pytest.mark.parametrize("device", [A100, RTX_4090, H100, B200], ids=lambda device: device.target)
def test_whatever_a_template_takes_has_a_schedule(device):
    generator = random.Random(device.target)
    for workload in (parse_workload(drawn_workload(generator), "cuda") for _ in range(60)):
        for template in usable_templates(workload, device):
            assert template.implementation().space(workload, device).default(), f"{template.name} for {workload}"


def test_float8_needs_sm_89():
    workload = parse_workload("matmul:m=64,n=64,k=64,weights=float8", "cuda")
    assert "sm_89" in triton_tiled.declines(workload, A100) and not triton_tiled.declines(workload, RTX_4090)


def test_too_much_shared_memory_fails_the_build(compiler):
    workload = parse_workload("matmul:m=512,n=512,k=4096", "cuda")
    schedule = {"tile_m": 16, "tile_n": 64, "tile_k": 256, "warps": 4, "stages": 4, "band": 8, "split_k": 1}
    assert not triton_tiled.space(workload, RTX_4090).allows(schedule)
    with pytest.raises(BuildError, match="needs 122880 bytes of shared memory, of 101376"):
        compiler(build, *triton_tiled.sources(workload, schedule, RTX_4090))


@pytest.mark.skipif(bool(torch.version.cuda), reason="torch may have loaded the real driver")
def test_a_triton_kernel_gets_what_it_declares_with_no_compiler_at_hand(compiler, tmp_path):
    text = "matmul:m=100,n=72,k=40,bias=true"
    cases = [("triton_matmul", text), ("triton_persistent_matmul", text)]
    tiled, persistent = compiler(triton_process.what_reaches_the_driver, str(tmp_path), cases)
    sizes_and_band, unused = [100, 72, 40, 8], 0
    assert tiled == {
        "grid": [2 * 3, 1, 1],
        "threads": 128,
        "stream": triton_process.STREAM,
        "arguments": ["#0", "#1", "output", "#2", *sizes_and_band, 0, 40, 0, 40, *[unused] * 6],
    }

    def matrix(name, rows, columns):
        """A tensor map, and then its sizes and strides again."""
        return [columns, rows, 2 * columns, name, rows, columns, columns, 1]

    matrices = [*matrix("#0", 100, 40), *matrix("#1", 72, 40), *matrix("output", 100, 72)]
    assert persistent["arguments"] == [*matrices, "#2", *sizes_and_band, *[unused] * 5]
