"""The CPU templates of softmax, the norms and attention, against float64, at every vector width."""

import itertools
import random

import infinities
import pytest
import torch
from cpu_kernels import for_this_processor

from tuner.backends.cache import build, load
from tuner.backends.device import Device
from tuner.checking.check import Check
from tuner.workloads import registry
from tuner.workloads.workload import make_workload, parse_workload

TARGETS = ("avx512", "avx2", "neon")
ROW_OPERATORS = ("softmax", "layer_norm", "rms_norm")
INFINITY, NAN = float("inf"), float("nan")


def pretend(target, cores=3):
    """With so small an L2, even small outputs may be streamed."""
    return Device("cpu", "pretend", target, cores, l2_bytes=1)


def bind(name, workload, arguments, device, generator=None, **wanted):
    """Runs the device's vector width on this processor, with a random schedule among those that are wanted."""
    implementation = registry.templates(workload.operator)[name].implementation()
    space = implementation.space(workload, device)
    legal = [s for s in (space.without_heuristics() if generator else space).legal() if wanted.items() <= s.items()]
    schedule = generator.choice(legal) if generator else legal[0]
    (source,) = implementation.sources(workload, schedule, device)
    module = load(build(for_this_processor(source, device)))
    return implementation.bind([module], workload, schedule, device, arguments)


def fault(name, workload, arguments, device, generator=None, **wanted):
    call = bind(name, workload, arguments, device, generator, **wanted)
    return Check(workload.operator.problem(), arguments).fault(call)


def make_arguments(workload):
    return list(workload.operator.problem().make_arguments(workload, torch.Generator().manual_seed(0)))


def restrided(tensor, generator, keeps_last=True):
    """The same values with the dimensions in another order, and NaN in the gaps."""
    order = generator.sample(range(tensor.ndim - keeps_last), tensor.ndim - keeps_last) + [tensor.ndim - 1] * keeps_last
    permuted = tensor.permute(order)
    padded = tensor.new_full((*permuted.shape[:-1], permuted.shape[-1] + generator.choice((0, 1, 5))), NAN)
    return padded[..., : permuted.shape[-1]].copy_(permuted).permute([order.index(axis) for axis in range(tensor.ndim)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "stream", "dtype"),
    [
        ("avx512", True, "float32"),
        ("avx512", False, "bfloat16"),
        ("avx512", True, "float16"),
        ("avx2", True, "float32"),
        ("avx2", False, "float32"),
        ("avx2", True, "bfloat16"),
        ("avx2", False, "float16"),
        ("neon", False, "float32"),
        ("neon", False, "bfloat16"),
        ("neon", False, "float16"),
    ],
)
@pytest.mark.parametrize("operator", ROW_OPERATORS)
def test_rows_of_any_width_stride_and_type(operator, target, stream, dtype):
    generator = random.Random(f"{operator} {target} {stream} {dtype}")
    compiled = {"stream": stream, "chains": generator.choice((2, 4)), "prefetch": generator.choice((0, 1, 2))}
    for cols in (1, 3, 15, 16, 17, 100, 511, 1024, 2049, 5003, 140_001, generator.randrange(2, 3000)):
        fields = {"rows": generator.choice((2, 7, 20) if cols < 9999 else (2,)), "cols": cols, "dtype": dtype}
        if operator != "softmax":
            fields["residual"] = (target == "avx2") == stream
        if gemma := operator == "rms_norm" and dtype == "bfloat16":
            fields |= {"plus_one": True, "addend": not fields["residual"]}
        workload = make_workload(registry.operator(operator), fields)
        arguments = [restrided(x, generator) if getattr(x, "ndim", 0) == 2 else x for x in make_arguments(workload)]
        arguments[2:4] = [generator.choice((x, x, x if gemma else None)) for x in arguments[2:4]]
        assert fault("cpu_rows", workload, arguments, pretend(target), generator, **compiled) is None, workload


@pytest.mark.parametrize(("stream", "dtype"), [(False, "float32"), (True, "float32"), (False, "bfloat16")])
@pytest.mark.parametrize("operator", ROW_OPERATORS)
def test_rows_with_nan_and_infinities(operator, stream, dtype):
    workload = parse_workload(f"{operator}:rows=8,cols=4501,dtype={dtype}")
    arguments = make_arguments(workload)
    x = arguments[0]
    x[0, -1], x[1, 7], x[2], x[3, :4200], x[4, 100:], x[5] = NAN, INFINITY, -INFINITY, -INFINITY, -INFINITY, 0
    x[6] *= 200
    assert fault("cpu_rows", workload, arguments, pretend("avx2"), stream=stream) is None


@pytest.mark.parametrize("cols", [33, 768, 50_000])
def test_layer_norm_far_from_zero_keeps_its_digits(cols):
    workload = parse_workload(f"layer_norm:rows=4,cols={cols}")
    x = make_arguments(workload)[0] + 10_000
    x[1] = 10_000.1
    arguments = x, None, None, None, 1e-5
    (out,) = bind("cpu_rows", workload, arguments, pretend("avx2"))(*arguments)
    torch.testing.assert_close(out, torch.layer_norm(x.double(), [cols]).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("operator", ROW_OPERATORS)
def test_rows_beyond_32_bit_offsets_work_and_strided_columns_are_declined(operator):
    workload = parse_workload(f"{operator}:rows=3,cols=64")
    x, *rest = make_arguments(workload)
    far = torch.empty_strided(x.shape, (2**30, 1)).copy_(x)
    outputs = bind("cpu_rows", workload, (far, *rest), pretend("avx2"))(far, *rest)
    torch.testing.assert_close(outputs, workload.operator.problem().compute(x, *rest))
    assert bind("cpu_rows", workload, (x.T.contiguous().T, *rest), pretend("avx2")) is None


def draw_mask(generator, shape, dtype):
    """Each row is hidden outside a range, which may be empty. Inside it, the mask may hide or change scores too."""
    seeded, keys = torch.Generator().manual_seed(generator.randrange(99)), shape[-1]
    values = torch.randn(shape, generator=seeded) * generator.choice((0, 1))
    most_hidden = [generator.choice((0, keys // 3, keys)) for _ in range(2)]
    before, after = (torch.randint(most // 2, most + 1, (*shape[:-1], 1), generator=seeded) for most in most_hidden)
    visible = (values > -0.5) & (torch.arange(keys) >= before) & (torch.arange(keys) < keys - after)
    return visible if dtype == torch.bool else values.abs().masked_fill(~visible, -INFINITY).to(dtype)


def draw_attention(generator, queries, any_last_stride, dtype="float32"):
    kv_heads = generator.choice((1, 2))
    masking = generator.choice(("none", "causal", "boolean", "boolean", "added", "added"))
    fields = {
        "batch": generator.choice((1, 2)),
        "heads": kv_heads * generator.choice((1, 2, 3)),
        "kv_heads": kv_heads,
        "queries": generator.choice(queries),
        "keys": generator.choice((1, 7, 49, 130, 700)),
        "dim": generator.choice((1, 5, 16, 40, 64, 131)),
        "causal": masking == "causal",
        "dtype": dtype,
    }
    workload = make_workload(registry.operator("attention"), fields)
    q, k, v, mask, causal, _ = make_arguments(workload)
    if masking in ("boolean", "added"):
        shape = [generator.choice((1, size)) for size in q.shape[:3]] + [fields["keys"]]
        mask = draw_mask(generator, shape, torch.bool if masking == "boolean" else q.dtype)
        mask = restrided(mask, generator, generator.random() < 0.7)
    q = restrided(q, generator, generator.random() < 0.7)
    k, v = (restrided(x, generator, not any_last_stride or generator.random() < 0.7) for x in (k, v))
    return workload, (q, k, v, mask, causal, generator.choice((None, 0.1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "strip", "tile_vectors", "dtype"),
    [
        ("avx512", 6, 4, "float32"),
        ("avx512", 8, 3, "bfloat16"),
        ("avx512", 12, 2, "float16"),
        ("avx2", 6, 2, "float32"),
        ("avx2", 4, 3, "bfloat16"),
        ("avx2", 6, 2, "float16"),
        ("neon", 12, 2, "float32"),
        ("neon", 6, 4, "bfloat16"),
        ("neon", 8, 3, "float16"),
    ],
)
def test_tiled_attention_of_any_shape_stride_mask_and_type(target, strip, tile_vectors, dtype):
    generator = random.Random(f"{target} {strip} {dtype}")
    for _ in range(20):
        workload, arguments = draw_attention(generator, (49, 64, 75, 150), True, dtype)
        compiled = {"strip": strip, "tile_vectors": tile_vectors}
        assert fault("cpu_tiled", workload, arguments, pretend(target), generator, **compiled) is None, workload


def test_tiled_attention_with_fewer_queries_than_lanes():
    generator = random.Random(0)
    for _ in range(15):
        workload, arguments = draw_attention(generator, (1, 2), any_last_stride=True)
        assert fault("cpu_tiled", workload, arguments, pretend("avx2"), generator, strip=8) is None, workload


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "rows", "queries", "dtype"),
    [
        ("avx512", 8, (5,), "float32"),
        ("avx512", 1, (1,), "bfloat16"),
        ("avx512", 4, (3, 5), "float16"),
        ("avx2", 4, (3, 5), "float32"),
        ("avx2", 4, (3, 5), "bfloat16"),
        ("avx2", 2, (2,), "float16"),
        ("neon", 4, (3, 4), "float32"),
        ("neon", 2, (2,), "bfloat16"),
        ("neon", 1, (1,), "float16"),
    ],
)
def test_decoding_of_any_shape_stride_mask_and_type(target, rows, queries, dtype):
    generator = random.Random(f"{target} {rows} {dtype}")
    for _ in range(30):
        workload, arguments = draw_attention(generator, queries, False, dtype)
        device = pretend(target, cores=5)
        assert fault("cpu_decode", workload, arguments, device, generator, rows=rows, prefetch=2) is None, workload


@pytest.mark.parametrize(("name", "queries"), [("cpu_tiled", 40), ("cpu_decode", 6), ("cpu_decode", 1)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_infinities_in_attention_give_eagers_result_where_that_is_finite(name, queries, dtype):
    for case, keys in itertools.product(infinities.CASES, (7, 64, 900)):
        workload = parse_workload(infinities.workload_text(case, queries, keys, dtype))
        infinities.plant(case, arguments := make_arguments(workload))
        (out,) = bind(name, workload, arguments, pretend("avx2"))(*arguments)
        infinities.assert_as_expected_where_finite(out, *workload.operator.problem().compute(*arguments))


@pytest.mark.parametrize(("name", "queries"), [("cpu_tiled", 40), ("cpu_decode", 6)])
def test_masked_rows_nan_and_repeats_in_attention(name, queries):
    workload = parse_workload(f"attention:batch=1,heads=2,kv_heads=1,queries={queries},keys=900,dim=64,mask=full")
    q, _, _, mask, *_ = arguments = make_arguments(workload)
    mask[..., 0, :] = -INFINITY
    mask[..., 1, :] = torch.finfo().min  # as transformers pads: every key then weighs the same
    mask[..., 2, :-1] = -INFINITY
    mask[..., 3, 500] = INFINITY
    q[0, 1, 4, 9] = NAN
    call = bind(name, workload, arguments, pretend("avx2"))
    (out,) = call(*arguments)
    torch.testing.assert_close(out, workload.operator.problem().reference(*arguments)[0].float(), equal_nan=True)
    assert not out[0, :, 0].any() and out[0, 1, 4].isnan().all()
    assert torch.equal(out.view(torch.int32), call(*arguments)[0].view(torch.int32))


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(("name", "queries"), [("cpu_tiled", 40), ("cpu_decode", 6)])
def test_the_unused_ends_of_a_static_cache_are_not_read(name, queries, boolean):
    workload = parse_workload(f"attention:batch=1,heads=2,kv_heads=1,queries={queries},keys=900,dim=64,mask=full")
    q, k, v, _, *rest = make_arguments(workload)
    visible = torch.ones(1, 1, queries, 900, dtype=torch.bool).tril(200)
    visible[..., :30] = False
    mask = visible if boolean else torch.where(visible, 0.0, -INFINITY)
    expected = workload.operator.problem().compute(q, k, v, mask, *rest)
    for cache in (k, v):
        cache[:, :, :30] = cache[:, :, 200 + queries :] = NAN
    arguments = q, k, v, mask, *rest
    torch.testing.assert_close(bind(name, workload, arguments, pretend("avx2"))(*arguments), expected)


@pytest.mark.parametrize("text", ["layer_norm:rows=24,cols=384", "rms_norm:rows=1,cols=4096", "softmax:rows=8,cols=99"])
def test_tiny_work_wakes_no_threads(text):
    workload = parse_workload(text)
    (step,) = bind("cpu_rows", workload, make_arguments(workload), pretend("avx2", cores=64)).steps
    assert step.slots[0].threads == 1


@pytest.mark.parametrize(("name", "queries"), [("cpu_tiled", 20), ("cpu_decode", 3)])
def test_attention_beyond_32_bit_offsets(name, queries):
    workload = parse_workload(f"attention:batch=1,heads=1,queries={queries},keys=3,dim=8")
    q, k, _, *rest = make_arguments(workload)
    far = torch.empty_strided(k.shape, (0, 0, 2**30, 1)).copy_(k)
    outputs = bind(name, workload, (q, far, far, *rest), pretend("avx2"))(q, far, far, *rest)
    torch.testing.assert_close(outputs, workload.operator.problem().compute(q, k, k, *rest))


@pytest.mark.parametrize("target", [*TARGETS, "generic"])
def test_every_size_has_a_schedule(target):
    sizes = (1, 2, 3, 5, 9, 17, 33, 49, 65, 5000)
    texts = [f"attention:batch=1,heads=1,queries={size},keys={size},dim=64" for size in sizes]
    texts += [f"{operator}:rows={size},cols={size}" for operator in ROW_OPERATORS for size in sizes]
    for workload in map(parse_workload, texts):
        for template in workload.operator.templates:
            if template.device_kind == "cpu" and not template.implementation().declines(workload, pretend(target)):
                assert template.implementation().space(workload, pretend(target)).default(), (template.name, workload)
