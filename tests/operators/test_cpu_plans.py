"""Python and C agree on every plan, and on the 16-bit types."""

import ctypes
import subprocess
from functools import partial
from unittest import mock

import pytest
import torch
from cpu_kernels import arguments_of, default_schedule, for_this_processor, imagined_device

from search_spaces.common import KERNELS
from tuner.backends import cache
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cpu.module import CpuModule
from tuner.source import Source, with_headers
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

WORKLOADS = [
    "matmul:m=2,n=32,k=32",
    "matmul:m=2,n=32,k=32,layout=nn",
    "matmul:m=2,n=32,k=32,weights=int4",
    "grouped_matmul:groups=2,m=20,n=32,k=32",
    "conv2d:batch=1,channels=16,height=8,width=8,filters=16,window=3,frozen=true",
    "conv2d:batch=1,channels=16,height=8,width=8,filters=16,window=3,groups=16",
    "expanded_depthwise:batch=1,channels=8,height=8,width=8,filters=16,window=1,depthwise_window=3",
    "attention:batch=1,heads=2,queries=1,keys=64,dim=64",
    "attention:batch=1,heads=2,queries=64,keys=64,dim=64",
    "decode_attention:batch=1,heads=2,keys=64,dim=64",
    *(f"{name}:rows=4,cols=64" for name in ("softmax", "layer_norm", "rms_norm")),
]
CASES = {
    (template.operator, template.name): (template, workload)
    for workload in map(parse_workload, WORKLOADS)
    for template in usable_templates(workload, cpu_device())
}


def assertions(structure):
    name = structure.__name__
    yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for member, kind in structure._fields_:
        yield f"__builtin_offsetof({name}, {member}) == {getattr(structure, member).offset}"
        yield f"sizeof((({name}*)0)->{member}) == {ctypes.sizeof(kind)}"
        kind = kind._type_ if issubclass(kind, ctypes.Array) else kind
        if issubclass(kind, ctypes.Structure):
            yield from assertions(kind)


def test_every_cpu_template_has_a_case():
    templates = [template for operator in registry.operators().values() for template in operator.templates]
    assert CASES.keys() == {(t.operator, t.name) for t in templates if t.device_kind == "cpu"}


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_plan_and_its_addresses_lie_as_the_kernel_reads_them(case):
    (template, workload), device = CASES[case], cpu_device()
    implementation, schedule = template.implementation(), default_schedule(workload, template.name, device)
    [source] = implementation.sources(workload, schedule, device)
    module = mock.Mock(device_kind="cpu", function=lambda *_, **__: lambda plan: 0)
    module.step = partial(CpuModule.step, module)
    plan = implementation.bind([module], workload, schedule, device, arguments_of(workload)).steps[0].slots[0]
    checks = "".join(f'_Static_assert({text}, "{text}");\n' for text in assertions(type(plan)))
    # This compiles only if `run` takes a plan of the same name.
    checks += f"void call(const {type(plan).__name__}* plan) {{ run(plan, 0); }}"
    command = ["cc", "-fsyntax-only", "-Werror=incompatible-pointer-types", f"-I{KERNELS / 'cpu'}", "-xc", "-"]
    command += [f"-D{name}={value}" for name, value in source.defines]
    done = subprocess.run(command, input=f'#include "{source.files[0][0]}"\n{checks}', text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


CONVERT = """
#include "elements.h"
void widen_all(const Element* from, float* to, long count) {
  for (long i = 0; i < count; i += LANES) store(to + i, load_elements(from + i));
}
void narrow_all(const float* from, Element* to, long count) {
  for (long i = 0; i < count; i += LANES) store_elements(to + i, load(from + i));
}
"""


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_and_every_tie_rounds_as_in_torch(dtype, target):
    files = (("convert.c", CONVERT), *with_headers(KERNELS / "cpu/elements.h"))
    source = Source("cpu", target, files, (("ELEMENT", str(dtype).removeprefix("torch.").upper()),))
    module = cache.load(cache.build(for_this_processor(source, imagined_device(target, 1))))

    def converted(function, values, to):
        result = torch.empty_like(values, dtype=to)
        module.function(function, *[ctypes.c_void_p] * 2, ctypes.c_long)(
            values.data_ptr(), result.data_ptr(), len(values)
        )
        torch.testing.assert_close(result, values.to(to), rtol=0, atol=0, equal_nan=True)
        return result

    wide = converted("widen_all", torch.arange(1 << 16).to(torch.int16).view(dtype), torch.float32)
    ties = ((wide.double() + wide.roll(1).double()) / 2).float()
    for values in (wide, ties, ties.nextafter(wide), ties.nextafter(wide.roll(1)), wide * 1.001):
        converted("narrow_all", values, dtype)
