"""What depends on the compiler and the OpenMP runtime: registers, shared threads, and teams smaller than asked for."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cpu_kernels import imagined_device, implementation_of

from search_spaces.common import KERNELS
from search_spaces.cpu.arithmetic import INSTRUCTIONS, type_defines
from tuner.backends.cpu import compiler as cpu
from tuner.source import Source
from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow
RUN_EACH_TEMPLATE = """
import os, torch
from cpu_kernels import arguments_of, assert_right, implementation_of
from tuner.backends.cpu.hardware import cpu_device
from tuner.workloads.workload import parse_workload

torch.set_num_threads(3)
torch.ones(1 << 20).exp()
device, threads_before = cpu_device(3), len(os.listdir("/proc/self/task"))
for template, fields in {"cpu_tiled": "m=50", "cpu_dots": "m=1", "cpu_sweep": "m=1,layout=nn"}.items():
    workload = parse_workload(f"matmul:{fields},n=300,k=700,bias=true,activation=gelu", "cpu")
    schedule = implementation_of(workload, template).space(workload, device).default()
    assert_right(workload, template, schedule, device, arguments_of(workload))
assert len(os.listdir("/proc/self/task")) == threads_before
assert "libomp" not in open("/proc/self/maps").read()
"""


def run_each_template(**environment):
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"} | environment
    subprocess.run(
        [sys.executable, "-c", RUN_EACH_TEMPLATE], cwd=Path(__file__).parents[1], env=environment, check=True
    )


def test_kernels_are_right_with_fewer_threads_than_they_ask_for():
    run_each_template(OMP_THREAD_LIMIT="1")


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
def test_clang_builds_are_right_and_share_torchs_threads():
    run_each_template(CC="clang")


def test_only_directives_bring_in_the_compilers_openmp():
    def libraries(text):
        return cpu.libraries(Source("cpu", "generic", (("kernel.c", text),), ()))

    assert "-fopenmp" in libraries("void f(void) {\n  #pragma omp parallel\n  {}\n}")
    assert "-fopenmp" in libraries("#include <omp.h>")
    assert "-fopenmp" not in libraries((KERNELS / "cpu/threads.h").read_text())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(("target", "rows", "vectors"), [("avx512", 6, 4), ("avx512", 12, 2), ("avx2", 4, 3)])
def test_the_largest_tiles_stay_in_registers(target, rows, vectors):
    workload = parse_workload("matmul:m=256,n=256,k=256", "cpu")
    schedule = {"tile_rows": rows, "tile_vectors": vectors, "prefetch_steps": 0, "instruction": "fma", "packed": "b"}
    [source] = implementation_of(workload, "cpu_tiled").sources(workload, schedule, imagined_device(target, 1))
    defines = [f"-D{name}={value}" for name, value in source.defines]
    command = ["cc", *cpu.flags(target), *defines, "-S", "-o", "-", KERNELS / "cpu/matmul_tiled.c"]
    blocks = re.split(r"^\.L\w+:|^\tj\w+\t.*", subprocess.check_output(command, text=True), flags=re.MULTILINE)
    inner_loops = [block for block in blocks if block.count("vfmadd231ps") == 4 * rows * vectors]
    assert inner_loops
    assert not any(re.search(r"\(%rsp\).*mm|mm.*\(%rsp\)", loop) for loop in inner_loops)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang, which assembles for every target")
@pytest.mark.parametrize(
    ("instruction", "target"), [(name, target) for name, one in INSTRUCTIONS.items() for target in one.needs or ()]
)
def test_each_dot_product_instruction_assembles(instruction, target, tmp_path):
    types = (
        "dtype=bfloat16" if INSTRUCTIONS[instruction].inputs == "bfloat16" else "inputs=int8,weights=int8,dtype=half"
    )
    defines = type_defines(parse_workload(f"matmul:m=1,n=1,k=1,{types}"), instruction)
    body = "store_elements(c, add_dot(load_elements(c), load_words(INPUTS, a), load_words(WEIGHTS, b)));"
    text = f'#include "words.h"\nvoid f(void* a, void* b, Element* c) {{ {body} }}'
    machine = "aarch64" if target == "neon" else "x86_64"
    command = ["clang", f"--target={machine}-linux-gnu", *cpu.flags(target), f"-I{KERNELS / 'cpu'}", "-xc", "-"]
    command += [f"-D{name}={value}" for name, value in defines.items()]
    done = subprocess.run([*command, "-c", "-o", tmp_path / "f.o"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
