import random

import pytest
import torch
from host.devices import A100
from portable_support import Bench, cuda_workload, everywhere, relaid, template_named

from search_spaces.matmul.operands import Operands

pytestmark = pytest.mark.slow

TEMPLATE = template_named("streaming_matmul")
SMALL = {"tiles": 1, "cluster": 1, "warps": 4, "blocks": 1, "ring_kib": 16, "trigger": "before_wait"}
CASES = {
    "joined": ({"m": 1, "n": 100, "k": 648, "n2": 17, "n3": 40, "norm": "rms", "bias": True}, {"tiles": 2}),
    "gated": ({"m": 16, "n": 45, "k": 520, "gated": True, "activation": "silu", "norm": "rms_1p"}, {"tiles": 3}),
    "ragged": ({"m": 3, "n": 35, "k": 333, "residual": True, "norm": "rms", "dtype": "float16"}, {}),
    "int8": ({"m": 5, "n": 70, "k": 1040, "weights": "int8", "bias": True, "activation": "relu6"}, {"cluster": 2}),
    "ragged-int8": ({"m": 2, "n": 9, "k": 75, "weights": "int8", "gated": True, "dtype": "float16"}, {}),
    "float8": ({"m": 9, "n": 50, "k": 400, "weights": "float8", "n2": 20, "float32_scales": True}, {}),
    "int4": ({"m": 1, "n": 72, "k": 1280, "weights": "int4", "group": 256, "n2": 8, "n3": 24, "norm": "rms"}, {}),
    "int4-in-fours": ({"m": 11, "n": 24, "k": 576, "weights": "int4", "gated": True, "norm": "rms"}, {"tiles": 2}),
    "int4-in-twos": ({"m": 2, "n": 40, "k": 96, "weights": "int4", "residual": True, "dtype": "float16"}, {}),
}


def matmul(**fields):
    return cuda_workload("matmul", **{"dtype": "bfloat16", **fields})


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_weight_and_epilogue(torch_device, case):
    """With two multiprocessors, a block takes several passes, and its ring runs on from one into the next."""
    fields, changes = CASES[case]
    bench, workload = Bench(TEMPLATE, torch_device, cores=2), matmul(**fields)
    schedule = {**SMALL, "ring_kib": 32 if "tiles" not in changes else 80, **changes}
    if schedule["cluster"] > 1 and bench.device.capability < 90:
        pytest.skip("clusters need sm_90")
    bench.check(workload, schedule)
    bench.check(workload, schedule, seed=1, early=True)
    for probe in bench.probes(workload):
        bench.check(workload, schedule, probe, early=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3 * len(CASES)))
def test_random_sizes_and_schedules(seed):
    generator, bench, fields = random.Random(seed), Bench(TEMPLATE, "cuda"), list(CASES.values())[seed % len(CASES)][0]
    sizes = {"m": generator.randint(1, 16), "n": fields["n"] + 8 * generator.randint(1, 900), "k": 5 * fields["k"]}
    workload = matmul(**fields | sizes)
    bench.check(workload, bench.draw(workload, generator), early=seed % 2)


@everywhere
def test_operands_with_padded_rows_and_one_scale_for_all_columns(torch_device):
    fields, changes = CASES["float8"]
    bench, workload = Bench(TEMPLATE, torch_device, cores=2), matmul(**fields)
    x = Operands(*bench.arguments(workload))
    x = x._replace(a=relaid(x.a, (408, 1)), b2=relaid(x.b2, (1, 432)), b_scale=x.b_scale[:1].expand(30))
    bench.check(workload, {**SMALL, "ring_kib": 32, **changes}, x)


@everywhere
@pytest.mark.parametrize("size", [6e4, 2e-6])
def test_float16_keeps_the_range_that_it_has_in_torch(torch_device, size):
    """The product of x and the gain would overflow, or vanish."""
    bench, workload = Bench(TEMPLATE, torch_device, cores=2), matmul(**CASES["ragged"][0])
    x = Operands(*bench.arguments(workload))
    gain = torch.full_like(x.gain, 4 if size > 1 else 0.01)
    bench.check(workload, {**SMALL, "ring_kib": 32}, x._replace(a=x.a.sign() * size, gain=gain, eps=1e-14))


def test_what_it_leaves_to_other_templates():
    bench, workload, declines = Bench(TEMPLATE, "cpu"), matmul(m=2, n=16, k=64), TEMPLATE.implementation().declines
    x = Operands(*bench.arguments(workload))
    assert not bench.takes(workload, x._replace(a=relaid(x.a, (68, 1))))
    assert not bench.takes(workload, x._replace(b=relaid(x.b, (1, 65))))
    assert "16 rows" in declines(workload.replace(m=17), A100)
    assert "sm_89" in declines(workload.replace(weights="float8"), A100)
