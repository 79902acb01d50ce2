"""Quantised layers as torchao spells them, and experts. Their weights reach our operators as they are stored."""

import pytest
import torch
from graph_support import tensors
from pattern_support import STRICT, first_options, matched
from torch import nn
from torch.nn import functional as F

pytestmark = STRICT


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(64, 128), nn.Linear(64, 64, False), nn.Linear(64, 64)
        self.gate, self.up = nn.Linear(64, 64, False), nn.Linear(64, 64, False)

    def forward(self, x):
        x = x + self.out(self.q(x)[..., 32:96] * self.k(x))
        return F.silu(self.gate(x)) * self.up(x)


def quantised(scheme):
    import torchao.quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    config, options = {
        "int8": (ao.Int8WeightOnlyConfig, {}),
        "int8 for the whole tensor": (ao.Int8WeightOnlyConfig, {"granularity": ao.PerTensor()}),
        "int8 in groups": (ao.Int8WeightOnlyConfig, {"granularity": ao.PerGroup(32)}),
        "dynamic": (ao.Int8DynamicActivationInt8WeightConfig, {}),
        "int4": (PrototypeInt4WeightOnlyConfig, {"group_size": 32}),
        "float8": (ao.Float8WeightOnlyConfig, {}),
    }[scheme.removesuffix(" with VNNI")]
    torch.manual_seed(0)
    layer = Layer().eval().bfloat16()
    ao.quantize_(layer, config(**options, set_inductor_config=False))
    return layer


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize(
    ("scheme", "types"),
    [
        ("int8", {"weights=int8"}),
        ("int8 for the whole tensor", {"weights=int8"}),
        ("dynamic", {"weights=int8", "inputs=int8"}),
        ("dynamic with VNNI", {"weights=int8", "inputs=int8"}),
        ("int4", {"weights=int4"}),
        ("float8", {"weights=float8"}),
    ],
)
def test_quantised_layers_fuse_as_plain_ones_do(scheme, types, freezing, monkeypatch):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: "VNNI" in scheme)
    found = first_options(quantised(scheme), *tensors((1, 5, 64), dtype=torch.bfloat16), freezing=freezing)
    projections = [{"n=192", "bias=true"}] if freezing else [{"n=128", "bias=true"}, {"n=64"}]
    mlp = [{"n=64", "activation=silu", "gated=true"}]
    if "dynamic" in scheme and not freezing:  # each layer quantises its own copy, and only freezing merges those
        mlp = [{"n=64", "activation=silu"}, {"n=64"}]
    shared = {"matmul:m=5", "k=64", *types, *["frozen=true"] * freezing}
    shared |= {"float32_scales=true"} if scheme == "int8" and not freezing else set()
    expected = [fields | shared for fields in (*projections, {"n=64", "bias=true", "residual=true"}, *mlp)]
    assert [set(name.split(",")) for name in found] == expected


def test_weights_that_are_dequantised_in_an_unknown_way_stay_with_torch():
    assert first_options(quantised("int8 in groups"), *tensors((1, 5, 64), dtype=torch.bfloat16), freezing=True) == []

    def function(x, scale, codes):
        nibbles = torch.cat([codes & 15, codes >> 4]).to(x.dtype)
        return x @ ((codes.to(x.dtype) - 3) * scale), x @ (nibbles * scale)[:8], x @ codes.to(x.dtype) * scale[:, None]

    assert first_options(function, *tensors((8, 8), (8,)), torch.arange(64).view(8, 8).to(torch.int8)) == []


@pytest.mark.parametrize(
    ("run", "weight_shape", "input_shape"),
    [
        (lambda x, w: torch._grouped_mm(x, w, torch.arange(8, 17, 8, dtype=torch.int32)), (2, 16, 16), (16, 16)),
        (torch.bmm, (2, 16, 16), (2, 8, 16)),
        (lambda x, w: w @ x, (16, 16), (16, 8)),
        (F.conv2d, (4, 4, 3, 3), (1, 4, 6, 6)),
    ],
    ids=["experts", "batched", "on the left", "filters"],
)
def test_no_operator_holds_frozen_weights_expanded(run, weight_shape, input_shape):
    class Dequantises(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", (4 * tensors(weight_shape)[0]).to(torch.int8))

        def forward(self, x):
            return run(x, self.codes.to(x.dtype) * 0.125)

    (x,) = tensors(input_shape, dtype=torch.bfloat16)
    assert [len(first_options(Dequantises(), x, freezing=freezing)) for freezing in (False, True)] == [1, 0]


def test_int8_weights_in_other_spellings():
    def function(x, scale, codes):
        return F.linear(x, codes.to(x.dtype)) * scale, torch._weight_int8pack_mm(x[0], codes, scale)

    codes = torch.randint(-3, 4, (16, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    found = first_options(function, *tensors((2, 3, 32), (16,)), codes)
    assert found == ["matmul:m=6,n=16,k=32,weights=int8", "matmul:m=3,n=16,k=32,weights=int8"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_the_experts_of_a_mixtral(dtype):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=4, vocab_size=9)
    experts = transformers.MixtralModel(config).eval().to(dtype).layers[0].mlp
    assert matched(lambda x: experts(x) * 1000, (1, 5, 32), dtype=dtype)[-2:] == [
        "grouped_matmul:groups=4,m=10,n=96,k=32",
        "grouped_matmul:groups=4,m=10,n=32,k=48",
    ]


def test_a_rounding_that_the_graph_asks_for_is_kept():
    def rounded_between_scales(a, b, rows, columns):
        return (torch._int_mm(a, b).float() * rows).to(torch.float8_e4m3fn).float() * columns

    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, shape, dtype=torch.int8, generator=generator) for shape in ((4, 16), (16, 8)))
    assert first_options(rounded_between_scales, a, b, *tensors((4, 1), (8,))) == []
    assert matched(lambda a, b: torch.relu((a @ b + 12582912.0) - 12582912.0), (4, 16), (16, 8)) == [
        "matmul:m=4,n=8,k=16,layout=nn"
    ]
