"""Each spelling must match, so that a torch upgrade cannot silently stop it, and each look-alike must not."""

import math

import pytest
import torch
from graph_support import tensors
from pattern_support import BOTH_TYPES, STRICT, find_sites, matched, options_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from tuner.errors import TunerWarning

aten = torch.ops.aten
pytestmark = STRICT

ACTIVATIONS = [
    ("relu", F.relu),
    ("relu", lambda x: x.clamp(min=0)),
    ("relu6", F.relu6),
    ("relu6", lambda x: x.clamp(max=6).relu()),
    (None, lambda x: x.clamp(-1, 6)),
    ("gelu", F.gelu),
    ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
    ("silu", F.silu),
    ("silu", lambda x: torch.sigmoid(x) * x),
    (None, lambda x: x * torch.sigmoid(1.702 * x)),
    (None, lambda x: 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * x**3)))),
    (None, lambda x: x.clamp(min=0.5)),
    (None, F.leaky_relu),
    (None, lambda x: F.relu(x) + x),
    (None, lambda x: F.relu(x.half()).to(x.dtype) if x.dtype == torch.float32 else x),
]


@BOTH_TYPES
def test_activations_fuse_in_every_spelling_and_look_alikes_do_not(dtype):
    def function(weight, bias, *inputs):
        return [activate(F.linear(x, weight, bias)) for (_, activate), x in zip(ACTIVATIONS, inputs, strict=True)]

    expected = ["matmul:m=6,n=4,k=8,bias=true" + (f",activation={name}" if name else "") for name, _ in ACTIVATIONS]
    assert matched(function, (4, 8), (4,), *[(2, 3, 8)] * len(ACTIVATIONS), dtype=dtype) == expected


def test_matmul_layouts_batches_and_biases():
    def function(a, b, bias, square, batch):
        return (
            a @ b,
            a.T.contiguous().T @ b.T.contiguous().T,
            F.relu(a @ b + bias),
            torch.addmm(bias[None], a, b),
            torch.baddbmm(bias, batch, b.expand(2, 8, 4)),
            (square @ square.T) + square[:, :1],
            (a @ b).view(3, 8) + a[0],
        )

    assert matched(function, (6, 8), (8, 4), (4,), (5, 5), (2, 6, 8)) == [
        "matmul:m=6,n=8,k=8,layout=nn,n2=4",  # the first and the last
        "matmul:m=6,n=4,k=8,layout=tt",
        "matmul:m=6,n=4,k=8,layout=nn,bias=true,activation=relu",
        "matmul:m=6,n=4,k=8,layout=nn,bias=true",
        "matmul:m=6,n=4,k=8,batch=2,layout=nn,bias=true",
        "matmul:m=5,n=5,k=5",
    ]


def test_a_matmul_that_is_scaled_or_has_no_workload_is_left():
    def function(a, b, bias):
        scaled = torch.addmm(bias, a, b, alpha=2), torch.addmm(bias, a, b, beta=0.5)
        return *scaled, a[:, ::2] @ b[::2], a.long() @ b.long(), a[:0] @ b

    assert matched(function, (6, 8), (8, 4), (4,)) == []


def test_a_scaled_bias_and_a_product_with_other_users_stay_unfused():
    def function(a, b, bias):
        product = a @ b
        return torch.add(a @ b, bias, alpha=2), F.gelu(product), product

    assert matched(function, (6, 8), (8, 4), (4,)) == ["matmul:m=6,n=4,k=8,layout=nn"] * 2


@pytest.mark.parametrize("choice", [1, 2])
def test_less_fused_options_give_the_same_result(choice):
    def function(x, weight, bias, image, filters):
        return F.gelu(F.linear(x, weight, bias)), F.relu(F.conv2d(image, filters, bias))

    conv = "conv2d:batch=1,channels=3,height=6,width=6,filters=4,window=3"
    assert options_of(function, tensors((6, 8), (4, 8), (4,), (1, 3, 6, 6), (4, 3, 3, 3)), choice) == [
        ["matmul:m=6,n=4,k=8,bias=true,activation=gelu", "matmul:m=6,n=4,k=8,bias=true", "matmul:m=6,n=4,k=8"],
        [f"{conv},bias=true,activation=relu", f"{conv},bias=true", conv],
    ]


@BOTH_TYPES
def test_convolution_with_bias_batch_norm_and_activation(dtype):
    def function(x, weight, vector):
        def norm(y):
            return F.batch_norm(y, vector, vector.abs() + 1, vector * 0.5, -vector)

        weight = weight * 0.2
        return (
            F.silu(F.conv2d(x, weight, vector, stride=(2, 1), padding=1, dilation=2)),
            F.conv2d(x, weight) + vector[:, None, None],
            F.relu(norm(F.conv2d(x, weight, vector))),
            norm(F.conv2d(x, weight)),
            F.conv2d(x, weight[..., :2, :]) + x[0, 0, 0, :7],
            F.conv_transpose2d(x, weight.transpose(0, 1)),
            F.conv1d(x[..., 0], weight[..., 0]),
        )

    conv = "conv2d:batch=2,channels=3,height=9,width=9,filters=4,window=3"
    assert matched(function, (2, 3, 9, 9), (4, 3, 3, 3), (4,), dtype=dtype) == [
        f"{conv},stride=2x1,padding=1,dilation=2,bias=true,activation=silu",
        f"{conv},bias=true",
        f"{conv},bias=true,activation=relu",
        conv,
        conv.replace("window=3", "window=2x3"),
        "conv2d:batch=2,channels=3,height=1,width=9,filters=4,window=1x3",
    ]


def test_a_convolution_is_matched_also_where_strides_are_read():
    def function(x, weight):
        return F.conv2d(x, weight).sin()[:, 1:].as_strided((4, 4), (4, 1))

    conv = "conv2d:batch=1,channels=3,height=6,width=6,filters=4,window=3"
    assert matched(function, (1, 3, 6, 6), (4, 3, 3, 3)) == [conv]


def test_attention_on_a_cpu():
    def repeated(x):
        return x[:, :, None].expand(2, 2, 2, 7, 8).reshape(2, 4, 7, 8)

    def tiled(x):
        return x[:, None].expand(2, 2, 2, 7, 8).reshape(2, 4, 7, 8)

    def function(q, k, v, mask):
        attend, q = F.scaled_dot_product_attention, q.transpose(1, 2)
        return (
            attend(q, k, v, is_causal=True, scale=0.5, enable_gqa=True),
            attend(q, repeated(k), repeated(v), mask),
            attend(q, tiled(k), tiled(v), mask[None, None, :1] > -1),
        )

    shape = "attention:batch=2,heads=4,queries=5,keys=7,dim=8"
    assert matched(function, (2, 5, 4, 8), (2, 2, 7, 8), (2, 2, 7, 8), (5, 7)) == [
        f"{shape},kv_heads=2,causal=true",
        f"{shape},kv_heads=2,mask=full",
        f"{shape},mask=keys",
    ]


@pytest.mark.parametrize(
    ("call", "queries", "fields"),
    [
        (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)[0], 7, "causal=true,"),
        (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)[0], 5, None),  # bottom-right
        (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, scale=0.1)[0], 5, ""),
        (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.1)[0], 7, None),
        (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv)[:2], 7, None),
        (lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, False, 0.0, True)[0], 5, "causal=true,"),
        (lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, q[..., :7], False)[0], 5, "mask=full,"),
        (lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, q[..., :7], False, 0, True)[0], 5, None),
        (lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, False, 0.0, True)[0], 5, "causal=true,"),
    ],
)
def test_attention_as_it_arrives_on_a_gpu(call, queries, fields):
    inputs = tensors((1, 2, queries, 64), (1, 2, 7, 64), (1, 2, 7, 64), dtype=torch.bfloat16)
    graph = make_fx(lambda q, k, v: call(q, k, v), tracing_mode="fake")(*inputs).graph
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    expected = f"attention:batch=1,heads=2,queries={queries},keys=7,dim=64,{fields}dtype=bfloat16"
    assert [site[0].workload.text for site in find_sites(graph)] == ([] if fields is None else [expected])


@BOTH_TYPES
def test_softmax_in_every_spelling(dtype):
    def function(x):
        powers = (x - x.amax(-1, keepdim=True)).exp()
        return (
            x.softmax(-1),
            F.softmax(x, -1, dtype=torch.float32),
            F.softmax(x, -1, dtype=torch.float32).to(x.dtype),
            (x * 0.3).softmax(-1),
            (x / -2).softmax(-1),
            x.transpose(0, 1).softmax(2),
            powers / powers.sum(-1, keepdim=True),
        )

    assert matched(function, (2, 3, 8), dtype=dtype) == ["softmax:rows=6,cols=8"] * 7


@BOTH_TYPES
def test_a_temperature_after_the_shift_is_not_moved_before_it(dtype):
    def function(x):
        shifted = [(row - row.amax(-1, keepdim=True)) for row in x.float()]
        scaled = shifted[0] / 0.5, shifted[1] * 2, shifted[2] / 3, shifted[3] * 0.3
        return [(powers / powers.sum(-1, keepdim=True)).to(dtype) for powers in map(torch.exp, scaled)]

    x = (100 + 4 * tensors((4, 2, 8))[0]).to(dtype)
    x[:2, 0] = torch.finfo(dtype).min
    assert options_of(function, [x]) == []


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def plain_layer_norm(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(-1, keepdim=True) + 0.1)) + bias


@BOTH_TYPES
def test_norms_in_every_spelling(dtype):
    def function(x, weight, bias, plane):
        return (
            F.layer_norm(x, [8], weight, bias, 0.5),
            F.layer_norm(x, [8]),
            F.layer_norm(x, [8], None, bias),
            plain_layer_norm(x, weight, bias),
            (x - x.mean(-1, True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt(),
            F.layer_norm(x, [3, 8], plane, plane),
            F.rms_norm(x, [8], weight),
            llama_norm(x, weight),
            x / torch.sqrt((x * x).mean(-1, keepdim=True) + 0.5) * (1 + weight),
            x * (x.square().mean(-1, keepdim=True) + 1e-6) ** -0.5 + bias,
        )

    layer_norms = ["layer_norm:rows=6,cols=8"] * 5 + ["layer_norm:rows=2,cols=24"]
    rms_norms = [f"rms_norm:rows=6,cols=8{more}" for more in ("", "", ",plus_one=true", "")]
    assert matched(function, (2, 3, 8), (8,), (8,), (3, 8), dtype=dtype) == layer_norms + rms_norms


def test_look_alikes_of_the_row_reductions_are_left():
    def function(x, y):
        return (
            x.softmax(0),
            x.log_softmax(-1),
            x.exp() / x.exp().sum(-1, keepdim=True),
            x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6),
            x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6),
            x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
            x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
            x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.5),
            (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(),
            (x - x.mean(0, True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt(),
            F.group_norm(x[None], 2),
        )

    assert matched(function, (8, 8), (8, 8)) == []


@BOTH_TYPES
def test_a_residual_sum_fuses_and_still_reaches_its_other_users(dtype):
    def function(x, y, weight):
        total = x + y
        early = total.sin()
        other = x + x.cos()
        return (
            early,
            llama_norm(total, weight) * F.layer_norm(total, [8]),
            F.layer_norm(x + weight, [8]),
            F.layer_norm(torch.add(x, y, alpha=2), [8]),
            F.rms_norm(other, [8], other[0, 0] * weight),
        )

    assert matched(function, (2, 3, 8), (2, 3, 8), (8,), dtype=dtype) == [
        "rms_norm:rows=6,cols=8",
        "layer_norm:rows=6,cols=8,residual=true",
        *["layer_norm:rows=6,cols=8"] * 2,
        "rms_norm:rows=6,cols=8",
    ]


def test_mutated_views_reshapes_and_autocast_behave_as_in_eager():
    def function(x, weight, scale):
        before = F.linear(x, weight)
        x[0].mul_(2)
        with torch.autocast("cpu"):
            low = F.gelu(F.linear(x.reshape((3, 2, 8)), weight))
        return before, x, F.layer_norm(low.float(), [4], scale), 2.0 / (x @ weight.T).exp()

    found = options_of(function, tensors((6, 8), (4, 8), (4,)), tolerance=0.05)
    assert [site[0].partition(":")[0] for site in found] == ["matmul", "matmul", "layer_norm", "matmul"]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_empty_tensors_and_sizes_that_depend_on_data_are_left():
    def function(x, weight):
        chosen = x[x[:, 0] > 0]
        return F.linear(chosen, weight).softmax(-1), llama_norm(x[None, :, :0], weight[0, :0])

    assert matched(function, (6, 8), (4, 8)) == []


def test_a_pattern_that_fails_costs_one_warning_and_no_other_site(monkeypatch):
    monkeypatch.setattr("search_spaces.matmul.pattern.matches", lambda node: 1 / 0)
    with pytest.warns(TunerWarning, match="matmul pattern failed"):
        assert matched(lambda x: (x @ x).softmax(-1), (4, 4)) == ["softmax:rows=4,cols=4"]


def test_patterns_match_with_dynamic_sizes():
    def function(x, weight, image, filters):
        hidden = F.rms_norm(x + F.gelu(F.linear(x, weight)), [x.shape[-1]], weight[0], 1e-5)
        heads = hidden[:, None]
        attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return attended, (hidden @ hidden.mT).softmax(-1), F.relu(F.conv2d(image, filters))

    found = options_of(function, tensors((2, 5, 8), (8, 8), (2, 3, 9, 7), (4, 3, 3, 3)), dynamic=True)
    assert [site[0] for site in found] == [
        "matmul:m=10,n=8,k=8,activation=gelu",
        "rms_norm:rows=10,cols=8,residual=true",
        "attention:batch=2,heads=1,queries=5,keys=5,dim=8,causal=true",
        "matmul:m=5,n=5,k=8,batch=2",
        "softmax:rows=10,cols=5",
        "conv2d:batch=2,channels=3,height=9,width=7,filters=4,window=3,activation=relu",
    ]
