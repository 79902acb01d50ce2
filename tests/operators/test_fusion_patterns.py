"""Residual sums, gated and joined matmuls, folded pads and batch norms, and whole layers of real model classes."""

import pytest
import torch
from graph_support import small_model, tensors
from pattern_support import BOTH_TYPES, STRICT, first_options, matched, swapped
from torch import nn
from torch.nn import functional as F

from tuner.compiler.matching import value_of

pytestmark = STRICT


@BOTH_TYPES
def test_a_residual_sum_and_the_activation_after_it_join_a_matmul(dtype):
    def function(x, weight, bias, skip, batch):
        return (
            F.relu(skip + F.linear(x, weight, bias)),
            F.linear(x[:1, :1], weight) + skip[:1, :1],
            torch.addmm(skip[0], x[0], weight.T),
            batch @ x.mT + skip[..., :3],
            F.linear(x + 1, weight) + skip[0],  # broadcast, and so no residual
            F.linear(x + 2, weight) + skip[:1].expand(2, 3, 4),
            F.relu(F.linear(x + 3, weight)) + skip,
            skip - F.linear(x + 4, weight),
        )

    assert matched(function, (2, 3, 8), (4, 8), (4,), (2, 3, 4), (2, 3, 8), dtype=dtype) == [
        "matmul:m=6,n=4,k=8,bias=true,activation=relu,residual=true",
        "matmul:m=1,n=4,k=8,residual=true",
        "matmul:m=3,n=4,k=8,residual=true",
        "matmul:m=3,n=3,k=8,batch=2,residual=true",
        *["matmul:m=6,n=4,k=8"] * 2,
        "matmul:m=6,n=4,k=8,activation=relu",
        "matmul:m=6,n=4,k=8",
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_two_projections_of_one_input_are_gated_in_either_order_and_under_autocast(dynamic):
    def function(x, y, first, second, bias):
        with torch.autocast("cpu"):
            low = F.silu(F.linear(y, first)) * F.linear(y, second)
        z, w, v = x + 1, x + 2, x + 3
        return (
            low.float() / 100,
            F.silu(F.linear(x, first)) * F.linear(x, second),
            F.linear(z, first) * F.gelu(F.linear(z, second), approximate="tanh"),
            F.silu(F.linear(w, first)) * F.linear(w + 1, second),
            F.silu(F.linear(v, first)) * F.linear(v, second, bias),
        )

    inputs = tensors((2, 3, 8), (2, 3, 8), (4, 8), (4, 8), (4,))
    matmul = "matmul:m=6,n=4,k=8"
    assert first_options(function, *inputs, dynamic=dynamic, tolerance=0.01) == [
        *[f"{matmul},activation=silu,gated=true"] * 2,
        f"{matmul},activation=gelu_tanh,gated=true",
        *(f"{matmul},activation=silu", matmul),
        *(f"{matmul},activation=silu", f"{matmul},bias=true"),
    ]


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.other = nn.Linear(8, 6), nn.Linear(8, 2, False), nn.Linear(8, 3), nn.Linear(8, 5)

    def forward(self, x):
        return self.q(x), self.k(x).sin(), F.gelu(self.other(x)), self.v(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_projections_of_one_input_are_concatenated_if_frozen_and_else_read_in_place(dynamic):
    model, (x,) = Projections().eval(), tensors((2, 7, 8))
    assert first_options(model, x, freezing=True, dynamic=dynamic) == [
        "matmul:m=14,n=11,k=8,bias=true,frozen=true",
        "matmul:m=14,n=5,k=8,bias=true,activation=gelu,frozen=true",
    ]
    assert first_options(model, x, dynamic=dynamic) == [
        "matmul:m=14,n=9,k=8,bias=true,n2=3",
        "matmul:m=14,n=2,k=8",
        "matmul:m=14,n=5,k=8,bias=true,activation=gelu",
    ]


def test_zero_pads_fold_into_a_convolution_unless_they_come_first_or_crop():
    def function(x, weight):
        pads = [(1, 1, 2, 2), (0, 1, 0, 1), (1, 3), (1, 0, 0, 0), (-1, 1, 0, 0)]
        others = F.pad(x, (1, 1, 1, 1), value=2.0), F.pad(x[:, :2], (0, 0, 0, 0, 0, 1))
        line = F.conv1d(F.pad(x[:, :, 0], (1, 2)), weight[:, :, 0], stride=2, dilation=2)
        return line, [F.conv2d(one, weight, None, 2, (0, 1)) for one in (*(F.pad(x, pad) for pad in pads), *others)]

    sites, _ = swapped(function, tensors((1, 3, 8, 8), (4, 3, 3, 3)))
    fields = [[site[0].workload[name] for name in ("height", "width", "padding", "end_padding")] for site in sites]
    assert fields == [
        [1, 8, (0, 1), (0, 1)],
        [8, 8, (2, 2), (0, 0)],
        [8, 8, (0, 1), (1, 1)],
        [8, 8, (0, 2), (0, 2)],
        [8, 9, (0, 1), (0, 0)],
        [8, 8, (0, 1), (0, 0)],
        [10, 10, (0, 1), (0, 0)],
        [8, 8, (0, 1), (0, 0)],
    ]


class Block(nn.Module):
    def __init__(self, convolution, norm):
        super().__init__()
        self.depthwise = nn.Sequential(convolution(8, 8, 3, padding=1, groups=8, bias=False), norm(8), nn.ReLU6())
        self.linear = nn.Sequential(convolution(8, 8, 3, padding=1), norm(8))
        self.last = nn.Sequential(convolution(8, 8, 1), norm(8))
        for name, tensor in self.state_dict().items():
            if "running" in name:
                tensor.uniform_(0.5, 2)

    def forward(self, x):
        return F.relu(self.last(self.linear(self.depthwise(x * 9))) + x)


@pytest.mark.parametrize(
    ("layers", "image"), [((nn.Conv2d, nn.BatchNorm2d), (3, 3)), ((nn.Conv1d, nn.BatchNorm1d), (5,))]
)
def test_constant_batch_norms_always_fold_into_the_filters(layers, image):
    torch.manual_seed(0)
    sites, _ = swapped(Block(*layers).eval(), tensors((1, 8, *image)), freezing=True)
    fields = [[site[0].workload[name] for name in ("groups", "bias", "residual", "activation")] for site in sites]
    assert fields == [[8, True, False, "relu6"], [1, True, False, "none"], [1, True, True, "relu"]]


@BOTH_TYPES
def test_an_expansion_joins_the_depthwise_convolution_that_alone_reads_it(dtype):
    def function(x, weight, filters, bias):
        def expanded(shift):
            return F.relu6(F.conv2d(x + shift, weight, bias))

        shared = expanded(2)
        return (
            F.silu(F.conv2d(F.pad(expanded(1), (0, 1, 0, 1)), filters, bias, stride=2, groups=8)),
            F.conv2d(shared, filters, padding=1, groups=8) + shared,
            F.conv2d(expanded(3), filters.repeat(1, 2, 1, 1), groups=4),
        )

    found = matched(function, (2, 4, 6, 6), (8, 4, 1, 1), (8, 1, 3, 3), (8,), dtype=dtype)
    assert [text.partition(":")[0] for text in found].count("conv2d") == 4
    assert found[1] == (
        "expanded_depthwise:batch=2,channels=4,height=6,width=6,filters=8,window=1,bias=true,activation=relu6,"
        "depthwise_window=3,depthwise_stride=2,depthwise_end_padding=1,depthwise_bias=true,depthwise_activation=silu"
    )


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("mask", ["none", "padding", "square"])
def test_the_fast_path_of_an_encoder_layer_is_opened(norm_first, mask):
    torch.manual_seed(0)
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation=activation, batch_first=True, norm_first=norm_first).eval()
    masks = {
        "none": {},
        "padding": {"src_key_padding_mask": torch.arange(5) > torch.tensor([[2], [4]])},
        "square": {"src_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)},
    }
    found = first_options(lambda x: layer(x, **masks[mask]), *tensors((2, 5, 16)))
    assert [name for name in found if name.startswith("matmul")] == [
        "matmul:m=10,n=48,k=16,bias=true",
        "matmul:m=10,n=16,k=16,bias=true,residual=true",
        f"matmul:m=10,n=24,k=16,bias=true,activation={activation}",
        "matmul:m=10,n=16,k=24,bias=true,residual=true",
    ]
    assert sorted(name.partition(":")[0] for name in found)[:3] == ["attention", "layer_norm", "layer_norm"]


def test_the_fast_path_of_multi_head_attention_is_opened():
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    found = first_options(lambda x: layer(x, x, x, need_weights=False)[0], *tensors((2, 5, 16)))
    assert [name.partition(":")[0] for name in found] == ["matmul", "attention", "matmul"]


def test_a_cache_that_grows_from_nothing_has_the_strides_that_eager_gives_it():
    _, graph = swapped(lambda keys: torch.cat([torch.tensor([]), keys.transpose(1, 2)], -2), tensors((1, 5, 2, 8)))
    assert value_of(graph.output_node().args[0][0]).is_contiguous()


def test_grouped_heads_are_not_repeated_when_layers_share_dynamic_sizes():
    from transformers.integrations.sdpa_attention import repeat_kv

    def function(q, k, v):
        for _ in range(2):
            q, k = F.scaled_dot_product_attention(q, repeat_kv(k, 3), repeat_kv(v, 3)), k.sin()
            v = v.cos()
        return q

    found = first_options(function, *tensors((1, 6, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)), dynamic=True, freezing=True)
    assert found == ["attention:batch=1,heads=6,queries=5,keys=7,dim=8,kv_heads=2"] * 2


def test_attention_takes_a_boolean_mask_as_it_is():
    def function(q, scores):
        return F.scaled_dot_product_attention(q, q, q, scores > -1)

    ((first, *_),), _ = swapped(function, tensors((1, 2, 5, 8), (1, 1, 5, 5)))
    assert value_of(first.match.arguments[3]).dtype == torch.bool


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "bert",
            [
                "layer_norm:rows=7,cols=32,residual=true",
                "matmul:m=7,n=96,k=32,bias=true,frozen=true",
                "attention:batch=1,heads=2,queries=7,keys=7,dim=16,mask=full",
                "matmul:m=7,n=32,k=32,bias=true,residual=true,frozen=true",
                "layer_norm:rows=7,cols=32",
                "matmul:m=7,n=64,k=32,bias=true,activation=gelu,frozen=true",
                "matmul:m=7,n=32,k=64,bias=true,residual=true,frozen=true",
                "layer_norm:rows=7,cols=32",
            ],
        ),
        (
            "llama",
            [
                "matmul:m=7,n=64,k=32,norm=rms,frozen=true",
                "attention:batch=1,heads=2,queries=7,keys=7,dim=16,kv_heads=1,mask=full",
                "matmul:m=7,n=32,k=32,residual=true,frozen=true",
                "matmul:m=7,n=64,k=32,activation=silu,gated=true,norm=rms,frozen=true",
                "matmul:m=7,n=32,k=64,residual=true,frozen=true",
                "rms_norm:rows=7,cols=32",
            ],
        ),
    ],
)
def test_a_frozen_transformer_layer_is_taken_in_its_most_fused_form(name, expected):
    model, tokens = small_model(name), torch.arange(7)[None]
    found = first_options(lambda *inputs: model(*inputs)[0], tokens, tokens > 0, freezing=True, tolerance=1e-4)
    assert found == expected
