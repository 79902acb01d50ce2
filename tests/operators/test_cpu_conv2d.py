import random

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
from tuner.backends.cpu.hardware import cpu_device
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import make_workload, parse_workload

pytestmark = pytest.mark.slow
TEMPLATES = {"cpu_direct": {}, "cpu_winograd": {"frozen": True, "dtype": "float16"}}  # both read weights in place
SMALL = parse_workload("conv2d:batch=1,channels=16,height=9,width=8,filters=21,window=3,padding=1", "cpu")


def draw_workload(generator, template):
    def pair(least, most):
        return generator.randint(least, most), generator.randint(least, most)

    if template == "cpu_winograd":
        geometry, least = {"channels": 16 * generator.randint(1, 9), "frozen": True}, 3
    elif generator.random() < 0.3:
        geometry, least = {"channels": generator.randint(1, 600), "window": (1, 1), "stride": pair(1, 2)}, 1
    else:
        channels = generator.choice((1, 3, generator.randint(4, 70), 16 * generator.randint(8, 24)))
        geometry, least = {"channels": channels, "window": pair(1, 5), "stride": pair(1, 3), "dilation": pair(1, 2)}, 9
    height, width = pair(least, 16)
    filters = generator.choice((generator.randint(1, 9), generator.randint(10, 110)))
    return SMALL.replace(
        **geometry,
        batch=generator.randint(1, 3),
        height=height,
        width=width,
        filters=filters,
        padding=pair(0, 2),
        end_padding=generator.choice(((0, 0), pair(0, 1))),
        **draw_epilogue(generator, filters),
    )


def default_call(workload, template, arguments):
    device = cpu_device(2)
    schedule = default_schedule(workload, template, device)
    return bound(workload, template, schedule, device, arguments)


def check_drawn_cases(template, target, compiled, draw, features=()):
    generator = random.Random(f"{template}{compiled}")
    for seed in range(10):
        workload = draw(generator)
        x, *others = drawn_arguments(workload, workload["filters"], seed)
        x = x * 0.3 if compiled.get("square") == 4 else x  # as in the probes
        if generator.random() < 0.4:
            x = padded(x, generator)
        device = imagined_device(target, generator.randint(1, 4), generator.choice((64, 1024)), features)
        assert_right(
            workload, template, draw_schedule(generator, workload, template, device, **compiled), device, (x, *others)
        )


@pytest.mark.parametrize(
    ("template", "target", "fields", "compiled"),
    [
        ("cpu_direct", "avx2", {}, {}),
        ("cpu_direct", "avx2", {"frozen": True}, {}),
        ("cpu_direct", "avx512", {"dtype": "float16"}, {"tile_rows": 4}),
        ("cpu_direct", "avx512", {"dtype": "bfloat16", "channels": 34}, {"instruction": "vdpbf16ps"}),
        ("cpu_direct", "neon", {"dtype": "bfloat16"}, {"tile_rows": 8, "tile_vectors": 3}),
        ("cpu_winograd", "avx2", {"frozen": True}, {"square": 4}),
        ("cpu_winograd", "avx512", {"frozen": True}, {"square": 2, "tile_rows": 4}),
        ("cpu_winograd", "avx512", {"dtype": "bfloat16"}, {"tile_rows": 4}),
        ("cpu_winograd", "neon", {"dtype": "float16"}, {"tile_rows": 8, "tile_vectors": 3}),
    ],
)
def test_drawn_convolutions_agree_with_float64(template, target, fields, compiled):
    features = ("avx512_bf16",) if "instruction" in compiled else ()
    compiled = {"tile_rows": 6, "tile_vectors": 2, "prefetch_steps": 0} | compiled
    check_drawn_cases(template, target, compiled, lambda g: draw_workload(g, template).replace(**fields), features)


DEPTHWISE = pytest.mark.parametrize(
    ("target", "dtype", "window", "stride", "dilation", "tile"),
    [
        ("avx2", "float32", (3, 3), (1, 1), (1, 1), (1, 7)),
        ("avx2", "bfloat16", (5, 3), (2, 2), (2, 1), (1, 4)),
        ("avx512", "float32", (3, 3), (2, 1), (1, 1), (2, 7)),
        ("avx512", "float16", (2, 4), (3, 3), (2, 2), (2, 2)),
        ("neon", "float32", (1, 7), (2, 1), (1, 1), (1, 4)),
    ],
)


@DEPTHWISE
def test_drawn_depthwise_convolutions_agree_with_float64(target, dtype, window, stride, dilation, tile):
    def draw(generator):
        channels = generator.randint(2, 70)
        return SMALL.replace(
            **dict.fromkeys(("channels", "filters", "groups"), channels),
            batch=generator.randint(1, 2),
            height=generator.randint(9, 14),
            width=generator.randint(7, 30),
            window=window,
            stride=stride,
            dilation=dilation,
            padding=(generator.randint(0, 2), generator.randint(0, 3)),
            end_padding=generator.randint(0, 1),
            dtype=dtype,
            **draw_epilogue(generator, channels),
        )

    check_drawn_cases("cpu_depthwise", target, {"tile_height": tile[0], "tile_pixels": tile[1]}, draw)


@DEPTHWISE
def test_drawn_expansions_with_their_depthwise_agree_with_float64(target, dtype, window, stride, dilation, tile):
    def draw(generator):
        first = generator.choice(
            (
                {"channels": generator.randint(1, 40), "window": 1},
                {"channels": 3, "window": 3, "stride": generator.randint(1, 2), "end_padding": 1},
            )
        )
        fields = {
            **first,
            "batch": generator.randint(1, 3),
            "height": generator.randint(19, 40),
            "width": generator.randint(15, 30),
            "filters": generator.choice((generator.randint(9, 150), 16 * generator.randint(1, 9))),
            "depthwise_window": window,
            "depthwise_stride": stride,
            "depthwise_dilation": dilation,
            "depthwise_padding": (generator.randint(0, 5), generator.randint(0, 3)),
            "depthwise_end_padding": generator.randint(0, 1),
            "frozen": target == "avx512",
            "dtype": dtype,
        }
        for layer in ("", "depthwise_"):
            fields |= {
                f"{layer}bias": generator.random() < 0.7,
                f"{layer}activation": generator.choice(ALL_ACTIVATIONS),
            }
        return make_workload(registry.operator("expanded_depthwise"), fields)

    compiled = {"tile_rows": 6, "tile_vectors": 2, "instruction": "fma", "tile_height": tile[0], "tile_pixels": tile[1]}
    check_drawn_cases("cpu_bands", target, compiled, draw)


def test_an_expansion_that_multiplies_pairs_of_bfloat16_leaves_the_taps_apart():
    fields = "batch=2,channels=8,height=10,width=12,filters=53,window=1,depthwise_window=3,dtype=bfloat16"
    workload = parse_workload(f"expanded_depthwise:{fields}")
    device = imagined_device("avx512", 2, features=("avx512_bf16",))
    schedule = default_schedule(workload, "cpu_bands", device) | {"instruction": "vdpbf16ps", "tile_vectors": 2}
    assert_right(workload, "cpu_bands", schedule | {"block_panels": 1}, device, arguments_of(workload))


@pytest.mark.parametrize("frozen", ["true", "false"])
def test_an_expansion_whose_window_has_long_rows_is_one_block(frozen):
    """On its own, such a convolution has a block for each row of the window."""
    sizes, device = "batch=1,channels=12,height=9,width=50,filters=64", cpu_device(1)
    workload = parse_workload(f"expanded_depthwise:{sizes},window=2x32,depthwise_window=3,frozen={frozen}")
    assert_right(workload, "cpu_bands", default_schedule(workload, "cpu_bands", device), device, arguments_of(workload))


@pytest.mark.parametrize("fields", ["window=3,stride=2,end_padding=1", "window=7,stride=2,padding=3,frozen=true"])
def test_a_first_layer_agrees_with_float64(fields):
    workload, device = (
        parse_workload(f"conv2d:batch=2,channels=3,height=30,width=61,filters=32,{fields}"),
        cpu_device(2),
    )
    schedule = default_schedule(workload, "cpu_direct", device)
    assert_right(workload, "cpu_direct", schedule, device, arguments_of(workload))


def test_frozen_winograd_spreads_infinities_as_the_direct_sum_does():
    workload, device = SMALL.replace(frozen=True, filters=32), cpu_device(1)
    x, *_ = arguments = arguments_of(workload)
    x[0, 3, 2, 2], x[0, 15, 8, 7], x[0, 0, 6, 0] = torch.inf, -torch.inf, torch.nan
    schedule = default_schedule(workload, "cpu_winograd", device) | {"square": 4}
    [ours] = bound(workload, "cpu_winograd", schedule, device, arguments)(*arguments)
    torch.testing.assert_close(ours, workload.operator.problem().reference(*arguments)[0].float(), equal_nan=True)


def test_winograd_does_not_suit_masked_or_infinite_filters():
    def suits(index, value):
        arguments = arguments_of(SMALL)
        arguments[1][index] = value
        return implementation_of(SMALL, "cpu_winograd").suits_constants(SMALL, arguments)

    assert suits((3,), 0) and suits((3, 2), 0)  # a dead filter, and a channel that one filter ignores
    masks = (..., 2, slice(None)), (slice(None), slice(4), 2), (3, 2, 1, 1)
    assert not any(suits(mask, 0) for mask in masks) and not suits((3, 2, 1, 1), torch.inf)


@pytest.mark.parametrize("square", [2, 4])
@pytest.mark.parametrize("pixel", [(0, 0), (3, 3), (4, 5), (8, 7)])
def test_a_huge_pixel_moves_no_output_that_cannot_see_it(square, pixel):
    workload, device = SMALL.replace(frozen=True), cpu_device(1)
    x, *_ = arguments = arguments_of(workload)
    schedule = default_schedule(workload, "cpu_winograd", device) | {"square": square}
    call = bound(workload, "cpu_winograd", schedule, device, arguments)
    [before] = call(*arguments)
    x[0, 3, *pixel] = 1e6
    [after] = call(*arguments)
    window = (..., *(slice(max(at - 1, 0), at + 2) for at in pixel))
    after[window] = before[window]
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_nan_and_infinities_spread_as_in_float64(template, activation):
    workload = SMALL.replace(activation=activation, **TEMPLATES[template])
    x, weight, *_ = arguments = arguments_of(workload)
    x[0, 3, 2, 2], x[0, 15, 8, 7], x[0, 0, 6, 0] = torch.inf, -torch.inf, torch.nan
    weight[20, 1, 1, 1] = torch.inf
    [ours] = default_call(workload, template, arguments)(*arguments)
    [expected] = workload.operator.problem().reference(*arguments)
    assert expected.isinf().any()
    torch.testing.assert_close(ours, expected.to(ours.dtype), equal_nan=True)


@pytest.mark.parametrize("template", TEMPLATES)
def test_sums_of_small_integers_are_exact(template):
    problem, workload = SMALL.operator.problem(), SMALL.replace(**TEMPLATES[template])
    [arguments] = problem.probes(workload, torch.Generator().manual_seed(0))
    [ours] = default_call(workload, template, arguments)(*arguments)
    assert torch.equal(ours, problem.reference(*arguments)[0].to(ours.dtype))
    assert ours.stride() == problem.allocate(*arguments)[0].stride()


@pytest.mark.parametrize("template", TEMPLATES)
def test_tensors_that_are_not_channels_last_are_refused(template):
    x, weight, *others = arguments_of(workload := SMALL.replace(**TEMPLATES[template]))
    assert default_call(workload, template, (x.contiguous(), weight, *others)) is None
    assert default_call(workload, template, (x, weight.contiguous(), *others)) is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"cpu_direct"}),
        ({"frozen": True}, {"cpu_direct", "cpu_winograd"}),
        ({"frozen": True, "stride": (2, 2)}, {"cpu_direct"}),
        ({"channels": 3}, {"cpu_direct"}),
        ({"groups": 2, "filters": 4}, set()),
        ({"groups": 16, "filters": 16}, {"cpu_depthwise"}),
    ],
)
def test_which_templates_take_a_convolution(changes, expected):
    assert {template.name for template in usable_templates(SMALL.replace(**changes), cpu_device())} == expected
