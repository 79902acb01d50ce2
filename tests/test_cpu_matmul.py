import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_products import (
    arguments_of,
    assert_right,
    bound,
    draw_epilogue,
    draw_schedule,
    drawn_arguments,
    imagined_device,
    implementation_of,
    padded,
)

from search_spaces.common import ACTIVATIONS
from tuner.backends.cpu.hardware import cpu_device
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

LAYOUTS = ("nt", "nn", "tn", "tt")
FEW_ROWS = {"cpu_dots": "m=3,layout=nt", "cpu_sweep": "m=3,layout=nn", "cpu_tiled": "m=19,layout=nt"}


def matmul(fields):
    return parse_workload(f"matmul:{fields}", "cpu")


def default_schedule(workload, template, device):
    return implementation_of(workload, template).space(workload, device).default()


def check_drawn_cases(template, target, compiled, rows, layouts, cases):
    generator = random.Random(str(compiled))
    for seed in range(cases):
        n, k = (generator.choice((1, generator.randint(2, 40), generator.randint(41, most))) for most in (300, 900))
        workload = matmul(f"m={generator.choice(rows)},n={n},k={k}").replace(
            batch=generator.choice((1, 1, 2, 3)),
            layout=generator.choice(layouts),
            **draw_epilogue(generator, n),
        )
        a, b, *epilogue = drawn_arguments(workload, n, seed)
        if generator.random() < 0.5:
            a, b = padded(a, generator), padded(b, generator)
        device = imagined_device(target, threads=generator.choice((1, 2, 3, 4)))
        schedule = draw_schedule(generator, workload, template, device, **compiled)
        assert_right(workload, template, schedule, device, (a, b, *epilogue))


@pytest.mark.parametrize(
    ("target", "rows", "vectors", "prefetch"),
    [("avx2", 6, 2, 0), ("avx2", 4, 3, 16), ("avx512", 6, 4, 0), ("neon", 12, 1, 16)],
)
def test_tiled_agrees_with_float64(target, rows, vectors, prefetch):
    compiled = {"tile_rows": rows, "tile_vectors": vectors, "prefetch_steps": prefetch}
    check_drawn_cases("cpu_tiled", target, compiled, (2, 5, 16, 17, 37, 64, 170), LAYOUTS, cases=30)


@pytest.mark.parametrize(
    ("target", "rows", "streams", "prefetch"), [("avx2", 1, 4, 0), ("avx512", 4, 3, 128), ("neon", 2, 2, 512)]
)
def test_dots_agree_with_float64(target, rows, streams, prefetch):
    compiled = {"tile_rows": rows, "streams": streams, "prefetch_floats": prefetch}
    check_drawn_cases("cpu_dots", target, compiled, range(1, 8), ["nt"], cases=20)


@pytest.mark.parametrize(
    ("target", "m", "streams", "prefetch"), [("avx2", 1, 4, 0), ("avx512", 2, 3, 128), ("neon", 5, 2, 512)]
)
def test_sweep_agrees_with_float64(target, m, streams, prefetch):
    check_drawn_cases(
        "cpu_sweep", target, {"streams": streams, "prefetch_floats": prefetch}, [m], ["nn", "tn"], cases=20
    )


def test_every_schedule_agrees_at_a_ragged_size():
    workload, device = matmul("m=129,n=257,k=65"), cpu_device(2)
    arguments = arguments_of(workload)
    for schedule in implementation_of(workload, "cpu_tiled").space(workload, device).legal():
        assert_right(workload, "cpu_tiled", schedule | {"prefetch_steps": 0}, device, arguments)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon", "generic"])
def test_every_size_has_a_schedule(target):
    device = imagined_device(target, threads=6, l2_kib=1024)
    for m in (1, 2, 8, 9, 17, 33, 50, 4096):
        for fields in (f"m={m},n={n},k={n},layout={layout}" for n in (1, 20, 4096) for layout in LAYOUTS):
            workload = matmul(fields)
            templates = usable_templates(workload, device)
            assert templates, fields
            assert all(default_schedule(workload, template.name, device) for template in templates), fields


@pytest.mark.parametrize("template", FEW_ROWS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinities_spread_as_in_float64(template, activation):
    workload, device = matmul(f"{FEW_ROWS[template]},n=37,k=45,bias=true,activation={activation}"), cpu_device(1)
    a, b, bias, _ = arguments = arguments_of(workload)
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
    a, b, bias, activation = arguments_of(workload)
    assert bound(workload, template, schedule, device, (a, torch.ones(16, 16)[::2, ::2], bias, activation)) is None
    assert bound(workload, template, schedule, device, (a, b, torch.ones(16)[::2], activation)) is None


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
