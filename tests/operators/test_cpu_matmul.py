import mmap
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from cpu_kernels import (
    arguments_of,
    assert_right,
    bound,
    default_schedule,
    draw_epilogue,
    draw_schedule,
    drawn_arguments,
    imagined_device,
    implementation_of,
    padded,
)

from search_spaces.common import ALL_ACTIVATIONS
from search_spaces.cpu.arithmetic import INSTRUCTIONS
from search_spaces.matmul import int4
from search_spaces.matmul.operands import WEIGHTS, Operands
from tuner.backends import cache
from tuner.backends.cpu.hardware import cpu_device
from tuner.backends.cpu.module import CpuModule
from tuner.backends.cpu.timer import as_in_a_graph
from tuner.checking.check import Check
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

LAYOUTS = ("nt", "nn", "tn", "tt")
FEW_ROWS = {"cpu_dots": "m=3,layout=nt", "cpu_sweep": "m=3,layout=nn", "cpu_tiled": "m=19,layout=nt"}


def matmul(fields):
    return parse_workload(f"matmul:{fields}", "cpu")


pytestmark = pytest.mark.slow
EVERY_FEATURE = tuple(feature for one in INSTRUCTIONS.values() for feature in (one.needs or {}).values() if feature)
TYPES = {
    "float32": {},
    "frozen": {"frozen": True},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8 weights": {"weights": "int8", "dtype": "bfloat16"},
    "int8": {"weights": "int8", "inputs": "int8"},
    "int4": {"weights": "int4", "dtype": "bfloat16"},
    "int4 to float32": {"weights": "int4"},
}


def repacked(packed, target):
    """Torch's packing for this processor, as torch would have made it on the target."""
    codes = int4.cpu_codes(packed, cpu_device().target)
    width, pairs_halves = int4.cpu_block(target)
    blocks = []
    for block in codes.split(width, 1):
        low, high = block.chunk(2, 1) if pairs_halves and block.shape[1] == width else (block[:, ::2], block[:, 1::2])
        blocks.append((low | high << 4).flatten())
    return torch.cat(blocks).view(packed.shape)


def draw_fusions(generator, fields):
    fusions = {"norm": generator.choice(("none", "rms", "rms_1p"))} if fields["layout"][0] == "n" else {}
    if fields.get("weights") == "int8":
        fusions["float32_scales"] = generator.random() < 0.5
    if not fields.get("gated") and generator.random() < 0.4:
        unit = 16 if fields.get("weights") == "int4" else 7
        fusions |= {"n2": unit * generator.randint(1, 9), "n3": unit * generator.randint(0, 5)}
        fusions |= {"activation": "none", "residual": False}
    return fusions


def draw_matmul(generator, template, types, rows, layouts):
    n, k = (generator.choice((1, generator.randint(2, 40), generator.randint(41, most))) for most in (300, 1200))
    fields = TYPES[types] | {"layout": generator.choice(layouts)}
    if fields.get("weights") == "int4":
        fields["group"] = generator.choice((32, 64, 128))
        n, k = 16 * generator.randint(1, 20), fields["group"] * generator.randint(1, 9)
    fields |= draw_epilogue(generator, n)
    if template != "cpu_sweep" and n >= 8 and generator.random() < 0.3:
        fields |= {"gated": True, "bias": False, "residual": False}
    elif not fields.keys() & {"weights", "frozen"}:
        fields["batch"] = generator.choice((1, 1, 2, 3))
    if template != "cpu_sweep" and "inputs" not in fields and fields.get("batch", 1) == 1:
        fields |= draw_fusions(generator, fields)
        n += fields.get("n2", 0) + fields.get("n3", 0)
    return matmul(f"m={generator.choice(rows)},n={n},k={k}").replace(**fields)


def check_drawn_cases(template, target, types, compiled, rows, layouts, cases=12):
    generator = random.Random(f"{types}{compiled}")
    features = EVERY_FEATURE if INSTRUCTIONS[compiled.get("instruction", "fma")].values > 1 else ()
    for seed in range(cases):
        workload = draw_matmul(generator, template, types, rows, layouts)
        x = Operands(*drawn_arguments(workload, workload["n"], seed))
        if generator.random() < 0.5:
            x = x._replace(a=padded(x.a, generator))
            x = x if x.is_int4 or workload["gated"] else x._replace(b=padded(x.b, generator))
        needs_features = compiled.get("instruction") != "pmaddwd"
        device = imagined_device(target, generator.choice((1, 2, 3, 4)), features=features if needs_features else ())
        schedule = draw_schedule(generator, workload, template, device, **compiled)
        call = bound(workload, template, schedule, device, x)

        def on_target(*given, call=call, is_int4=x.is_int4):
            return call(
                *(repacked(v, target) if is_int4 and i in WEIGHTS and v is not None else v for i, v in enumerate(given))
            )

        fault = Check(workload.operator.problem(), x).fault(on_target)
        assert fault is None, f"{workload} with {schedule} on {device.key}: {fault}"


@pytest.mark.parametrize(
    ("target", "types", "instruction", "packed", "rows", "vectors"),
    [
        ("avx2", "float32", "fma", "b", 6, 2),
        ("avx2", "bfloat16", "fma", "a", 4, 3),
        ("avx2", "frozen", "fma", "b", 6, 2),
        ("avx2", "float16", "fma", "b", 6, 2),
        ("avx2", "int4", "fma", "b", 4, 3),
        ("avx2", "int8", "pmaddwd", "a", 6, 2),
        ("avx512", "float32", "fma", "a", 6, 4),
        ("avx512", "frozen", "fma", "b", 6, 4),
        ("avx512", "float16", "fma", "a", 4, 2),
        ("avx512", "bfloat16", "vdpbf16ps", "b", 4, 2),
        ("avx512", "int8 weights", "fma", "b", 4, 2),
        ("avx512", "int8 weights", "vdpbf16ps", "a", 4, 2),
        ("avx512", "int8", "vpdpbusd", "a", 4, 2),
        ("avx512", "int8", "vpdpbusd", "b", 4, 2),
        ("avx512", "int4 to float32", "fma", "b", 4, 2),
        ("avx512", "int4", "vdpbf16ps", "b", 12, 2),
        ("neon", "float16", "fma", "b", 12, 1),
        ("neon", "bfloat16", "bfdot", "a", 4, 2),
        ("neon", "int8 weights", "bfdot", "b", 4, 2),
        ("neon", "int8", "sdot", "b", 4, 2),
        ("neon", "int8", "integer", "b", 4, 2),
        ("neon", "int4", "fma", "b", 4, 2),
        ("neon", "int4", "bfdot", "b", 4, 2),
    ],
)
def test_tiled_agrees_with_float64(target, types, instruction, packed, rows, vectors):
    compiled = {"instruction": instruction, "packed": packed, "tile_rows": rows, "tile_vectors": vectors}
    layouts = ["nt"] if INSTRUCTIONS[instruction].values > 1 or "int4" in types else LAYOUTS
    compiled["prefetch_steps"] = 16 * (vectors == 3)
    check_drawn_cases("cpu_tiled", target, types, compiled, (2, 5, 16, 17, 37, 64, 170), layouts)


@pytest.mark.parametrize(
    ("target", "types", "instruction", "rows", "streams"),
    [
        ("avx2", "float32", "fma", 1, 4),
        ("avx2", "bfloat16", "fma", 3, 3),
        ("avx2", "int8 weights", "fma", 1, 4),
        ("avx2", "int8", "pmaddwd", 2, 4),
        ("avx512", "float16", "fma", 4, 3),
        ("avx512", "bfloat16", "vdpbf16ps", 1, 2),
        ("avx512", "int8 weights", "vdpbf16ps", 4, 2),
        ("avx512", "int8", "pmaddwd", 2, 2),
        ("neon", "int8 weights", "fma", 2, 2),
        ("neon", "int8", "sdot", 2, 2),
    ],
)
def test_dots_agree_with_float64(target, types, instruction, rows, streams):
    compiled = {"instruction": instruction, "tile_rows": rows, "streams": streams}
    check_drawn_cases("cpu_dots", target, types, compiled, range(1, 8), ["nt"])


@pytest.mark.parametrize(
    ("target", "types", "rows", "streams"),
    [("avx2", "int4", 1, 2), ("avx2", "int4 to float32", 2, 1), ("avx512", "int4", 3, 2), ("neon", "int4", 1, 1)],
)
def test_streamed_int4_agrees_with_float64(target, types, rows, streams):
    check_drawn_cases("cpu_int4", target, types, {"tile_rows": rows, "streams": streams}, range(1, 6), ["nt"])


@pytest.mark.parametrize(
    ("target", "types", "m", "streams"),
    [
        ("avx2", "float32", 1, 4),
        ("avx2", "int8 weights", 2, 4),
        ("avx512", "bfloat16", 2, 3),
        ("neon", "float16", 5, 2),
    ],
)
def test_sweep_agrees_with_float64(target, types, m, streams):
    check_drawn_cases("cpu_sweep", target, types, {"streams": streams}, [m], ["nn", "tn"])


@pytest.mark.parametrize("n", [16, 64, 112])
def test_the_int4_packing_is_torchs(n):
    codes = torch.randint(16, (n, 64), dtype=torch.int32, generator=torch.Generator().manual_seed(n))
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    assert torch.equal(int4.cpu_codes(packed, cpu_device().target), codes.t().to(torch.uint8))


@pytest.mark.parametrize(("template", "m"), [("cpu_dots", 2), ("cpu_tiled", 17)])
def test_integer_sums_are_exact_at_the_extremes(template, m):
    workload, device = matmul(f"m={m},n=32,k=1001,weights=int8,inputs=int8"), cpu_device(1)
    x = Operands(*arguments_of(workload))._replace(a_scale=torch.ones(1).expand(m), b_scale=torch.ones(1).expand(32))
    x.a[0], x.a[1], x.b[:, 0], x.b[:, 1] = -128, 127, -128, 127
    [ours] = bound(workload, template, default_schedule(workload, template, device), device, x)(*x)
    assert torch.equal(ours.long(), x.a.long() @ x.b.long())


def test_all_schedules_and_sizes_of_frozen_weights_share_one_layout():
    device, layouts = imagined_device("avx512", 2, l2_kib=1024), set()
    for m in (2, 24, 500):
        workload = matmul(f"m={m},n=200,k=2100,frozen=true")
        tiled, arguments = implementation_of(workload, "cpu_tiled"), arguments_of(workload)
        module = mock.Mock(device_kind="cpu")
        module.step = partial(CpuModule.step, module)
        for schedule in tiled.space(workload, device).legal():
            layouts |= {one.layout for one in tiled.bind([module], workload, schedule, device, arguments).preparations}
    assert len(layouts) == 1


def test_every_schedule_agrees_at_a_ragged_size():
    workload, device = matmul("m=129,n=257,k=65"), cpu_device(2)
    arguments = arguments_of(workload)
    for schedule in implementation_of(workload, "cpu_tiled").space(workload, device).legal():
        assert_right(workload, "cpu_tiled", schedule | {"prefetch_steps": 0}, device, arguments)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon", "generic"])
def test_every_size_has_a_schedule(target):
    device = imagined_device(target, threads=6, l2_kib=1024)
    for m in (1, 2, 8, 9, 17, 33, 50, 4096):
        plain = [f"m={m},n={n},k={n},layout={layout}" for n in (1, 20, 4096) for layout in LAYOUTS]
        variants = ("", ",frozen=true", ",gated=true,dtype=float16", ",weights=int8,inputs=int8")
        for fields in [*(one + variant for one in plain for variant in variants), f"m={m},n=16,k=32,weights=int4"]:
            workload = matmul(fields)
            templates = usable_templates(workload, device)
            assert templates, fields
            assert all(default_schedule(workload, template.name, device) for template in templates), fields


@pytest.mark.parametrize("template", FEW_ROWS)
@pytest.mark.parametrize("activation", ALL_ACTIVATIONS)
def test_nan_and_infinities_spread_as_in_float64(template, activation):
    workload, device = matmul(f"{FEW_ROWS[template]},n=37,k=45,bias=true,activation={activation}"), cpu_device(1)
    a, b, bias, *_ = arguments = arguments_of(workload)
    a[0, 44], a[1, 3], b[7, 36], bias[2], bias[5] = torch.inf, torch.nan, -torch.inf, 1e30, -1e30
    [ours] = bound(workload, template, default_schedule(workload, template, device), device, arguments)(*arguments)
    [expected] = workload.operator.problem().reference(*arguments)
    torch.testing.assert_close(ours, expected.float(), equal_nan=True)


@pytest.mark.parametrize("template", FEW_ROWS)
def test_a_batch_may_share_its_weights(template):
    workload, device = matmul(f"{FEW_ROWS[template]},n=70,k=300,batch=3"), cpu_device(2)
    a, b, *epilogue = arguments_of(workload)
    arguments = (a, b[:1].expand(3, -1, -1), *epilogue)
    assert_right(workload, template, default_schedule(workload, template, device), device, arguments)


@pytest.mark.parametrize("template", FEW_ROWS)
def test_strides_that_a_kernel_cannot_take_are_refused(template):
    workload, device = matmul(f"{FEW_ROWS[template]},n=8,k=8,bias=true"), cpu_device(1)
    schedule = default_schedule(workload, template, device)
    x = arguments_of(workload)
    assert bound(workload, template, schedule, device, x._replace(b=torch.ones(16, 16)[::2, ::2])) is None
    assert bound(workload, template, schedule, device, x._replace(bias=torch.ones(16)[::2])) is None


@pytest.mark.parametrize("template", FEW_ROWS)
def test_offsets_beyond_32_bits(template):
    workload, device = matmul(f"{FEW_ROWS[template]},n=20,k=64").replace(m=3), cpu_device(1)
    a, b, *epilogue = arguments_of(workload)
    unreserved = mmap.mmap(-1, 4 * (2**31 + 64))  # only the pages that are touched take memory
    far = torch.frombuffer(unreserved, dtype=torch.float32).as_strided((3, 64), (2**30, 1)).copy_(a)
    arguments = (far, b, *epilogue)
    [ours] = bound(workload, template, default_schedule(workload, template, device), device, arguments)(*arguments)
    torch.testing.assert_close(ours, a @ b)


@pytest.mark.parametrize("template", FEW_ROWS)
def test_calls_from_several_threads_give_identical_bits(template):
    workload, device = matmul(f"{FEW_ROWS[template]},n=256,k=4096"), cpu_device(2)
    arguments = arguments_of(workload)
    call = bound(workload, template, default_schedule(workload, template, device), device, arguments)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: call(*arguments)[0], range(9))
    torch.testing.assert_close(first, arguments[0] @ arguments[1])
    assert all(torch.equal(first, other) for other in others)


def test_a_call_as_in_a_graph_gives_each_set_of_arguments_its_own_result():
    workload, device = matmul("m=19,n=40,k=33,bias=true"), cpu_device()
    implementation, schedule = implementation_of(workload, "cpu_tiled"), default_schedule(workload, "cpu_tiled", device)
    modules = [cache.load(cache.build(source)) for source in implementation.sources(workload, schedule, device)]
    call = implementation.bind(modules, workload, schedule, device, arguments_of(workload))
    timed = [as_in_a_graph(call, arguments_of(workload, seed)) for seed in range(2)]
    results = [run()[0] for run in timed * 2]
    assert all(torch.equal(got, call(*arguments_of(workload, turn % 2))[0]) for turn, got in enumerate(results))
