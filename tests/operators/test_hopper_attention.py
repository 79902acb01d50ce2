"""Hopper's flash attention: on the host model, under NVRTC, and on hardware."""

import random

import infinities
import pytest
import torch
from hopper_cases import DRAWS, PLACES, Case, drawn_case, padded, template_of
from host.devices import A100, H100
from host.harness import make_arguments

from tuner.workloads.workload import parse_workload

pytestmark = pytest.mark.slow


def case(fields, *values):
    names = "warpgroups", "tile_keys", "stages", "ping_pong", "persistent", "band"
    return Case(f"attention:{fields}", dict(zip(names, values, strict=True)))


CASES = {
    "plain": case("batch=1,heads=2,queries=140,keys=400,dim=128,kv_heads=1", 2, 176, 2, True, True, 16),
    "causal": case("batch=2,heads=3,queries=233,keys=200,dim=64,causal=true,dtype=float16", 3, 80, 3, True, True, 4),
    "causal, few queries": case("batch=1,heads=3,queries=70,keys=300,dim=128,causal=true", 1, 64, 2, False, False, 0),
    "keys": case("batch=2,heads=2,queries=66,keys=210,dim=64,mask=keys", 2, 96, 2, False, True, 16),
    "full": case("batch=2,heads=2,queries=75,keys=197,dim=64,kv_heads=1,mask=full", 1, 64, 4, False, True, 16),
}


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_torch(name, torch_device):
    """The first probe has scores far below zero, where a key of padding would stand out."""
    workload = CASES[name].workload
    probe = next(workload.operator.problem().probes(workload, torch.Generator(torch_device).manual_seed(0)))
    assert not CASES[name].fault(torch_device, probe)


def check_drawn(seed, torch_device):
    generator = random.Random(seed)
    kv_heads = generator.randint(1, 2)
    text = (
        f"attention:batch={generator.randint(1, 2)},heads={kv_heads * generator.randint(1, 2)},kv_heads={kv_heads},"
        f"queries={generator.randint(1, 260)},keys={generator.randint(1, 350)},dim={generator.choice([64, 128])},"
        + generator.choice(["causal=true", "mask=none", "mask=keys", "mask=full"])
    )
    drawn = drawn_case(text, generator)
    q, k, v, mask, *rest = make_arguments(drawn.workload, torch_device, seed)
    if mask is not None and generator.random() < 0.5:
        mask = mask > -1
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) if generator.random() < 0.5 else x for x in (q, k, v))
    assert not drawn.fault(torch_device, (*(padded(x, generator) for x in (q, k, v)), mask, *rest))


@pytest.mark.parametrize(("torch_device", "seed"), DRAWS)
def test_drawn_shapes_strides_and_schedules(torch_device, seed):
    check_drawn(seed, torch_device)


@pytest.mark.parametrize("name", ["causal", "full"])
def test_compiles_cleanly(name):
    assert not CASES[name].fault_in_build()


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", ["keys", "full"])
@pytest.mark.parametrize("boolean", [False, True])
def test_rows_may_be_fully_masked(name, boolean, torch_device):
    q, k, v, mask, *rest = make_arguments(CASES[name].workload, torch_device)
    mask[0, :, -1] = -torch.inf
    mask[1, :, 0, 5:] = -torch.inf  # the steps that come first see nothing
    assert not CASES[name].fault(torch_device, (q, k, v, mask > -1 if boolean else mask, *rest))


@pytest.mark.parametrize("torch_device", PLACES)
def test_a_mask_may_hold_the_lowest_finite_value(torch_device):
    q, k, v, mask, *rest = make_arguments(CASES["keys"].workload, torch_device)
    mask[0] = mask[1, ..., 100:] = torch.finfo(mask.dtype).min
    assert not CASES["keys"].fault(torch_device, (q, k, v, mask, *rest))


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize(("name", "scale"), [("plain", -0.1), ("plain", 0.0), ("plain", 0.3), ("keys", -0.2)])
def test_any_scale(name, scale, torch_device):
    assert not CASES[name].fault(torch_device, (*make_arguments(CASES[name].workload, torch_device)[:-1], scale))


@pytest.mark.parametrize("torch_device", PLACES)
def test_nan_reaches_only_its_own_row_or_column(torch_device):
    q, k, v, *rest = make_arguments(CASES["plain"].workload, torch_device)
    q[0, 1, 3, 7] = v[0, 0, 390, 9] = torch.nan
    assert not CASES["plain"].fault(torch_device, (q, k, v, *rest))


def test_strides_that_tma_cannot_take_are_left_to_torch():
    q, k, v, mask, *rest = make_arguments(CASES["full"].workload)
    assert CASES["full"].takes((q, k, v, mask, *rest))
    assert not CASES["full"].takes((q, k.mT.contiguous().mT, v, mask, *rest))
    assert not CASES["full"].takes((q, k, v, mask.mT.contiguous().mT, *rest))


@pytest.mark.parametrize(("dim", "device", "reason"), [(80, H100, "64 or 128"), (64, A100, "sm_90")])
def test_declines(dim, device, reason):
    workload = parse_workload(f"attention:batch=1,heads=1,queries=9,keys=9,dim={dim}", "cuda")
    assert reason in template_of(workload).implementation().declines(workload, device)


@pytest.mark.parametrize("torch_device", PLACES)
@pytest.mark.parametrize("name", infinities.CASES)
def test_infinities_give_eagers_result_where_that_is_finite(name, torch_device):
    chosen = Case(infinities.workload_text(name, 20, 150, "bfloat16"), CASES["full"].schedule)
    infinities.plant(name, arguments := make_arguments(chosen.workload, torch_device))
    with chosen.bound(torch_device, arguments) as call:
        infinities.assert_as_on_a_gpu_where_finite(*call(*arguments), arguments)
