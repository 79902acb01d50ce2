"""What quantised and expert models become on a GPU: each form is matched, or `coverage` says what would be."""

from operator import attrgetter

import pytest
import torch
from fake_cuda import on_fake_cuda
from graph_support import tensors
from pattern_support import STRICT, first_options, name_of
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F
from torch.nn.functional import ScalingType

import tuner
from tuner.compiler.compiling import compile_through
from tuner.compiler.left_matmuls import reduce_vector_products
from tuner.compiler.sites import find_subgraphs, without_overlap

pytestmark = STRICT
FLOAT8 = "matmul:m=16,n=256,k=256,bias=true,weights=float8,inputs=float8"


@pytest.fixture(autouse=True, scope="module")
def scaled_mm_is_traced():
    torch.compiler.allow_in_graph(torch._scaled_mm_v2)  # torch 2.11 would break the graph there


def names(graph):
    return [name_of(subgraph) for subgraph in without_overlap(find_subgraphs(graph), bool)]


def int8_linear(x, codes, scale):
    """As torchao's Int8WeightOnlyConfig spells it."""
    return torch.mm(x, codes.t().to(x.dtype)) * scale.to(x.dtype).flatten()


def test_one_row_is_matched_under_max_autotune_and_after_a_default_quantize():
    import torchao.quantization as ao

    x, weight, codes, scale = *tensors((1, 32), (48, 32), dtype=torch.bfloat16), *tensors((48, 32), (48, 1))
    config = torch._inductor.list_mode_options("max-autotune")
    assert on_fake_cuda(names, F.linear, x, weight, config=config) == ["matmul:m=1,n=48,k=32"]
    # quantize_ sets these for good. Only the configuration's own patch puts them back: pytest's would delete them.
    others = ("coordinate_descent_check_all_directions", "force_fuse_int_mm_with_mul", "fx_graph_cache")
    before = {name: attrgetter(name)(torch._inductor.config) for name in (*others, "triton.unique_kernel_names")}
    before["coordinate_descent_tuning"] = False
    with torch._inductor.config.patch(before), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
        ao.quantize_(nn.Linear(32, 48), ao.Int8WeightOnlyConfig())
        assert torch._inductor.config.coordinate_descent_tuning
        found = on_fake_cuda(names, int8_linear, x, codes.to(torch.int8), scale)
    assert found == ["matmul:m=1,n=48,k=32,weights=int8,float32_scales=true"]


@pytest.mark.parametrize(
    ("device", "visible", "is_dropped"),
    [
        ("meta", lambda queries: queries >= 0, True),
        ("cpu", lambda queries: queries >= 0, False),
        ("meta", lambda queries: queries >= 1, False),
        ("meta", lambda queries: queries + -1 >= 0, False),
        ("meta", lambda queries: (queries.sub_(1), queries >= 0)[1], False),
    ],
)
def test_the_mask_that_transformers_makes_up_for_an_encoder_is_dropped_off_a_cpu(
    device, visible, is_dropped, monkeypatch
):
    def two_layers(x):
        length = x.shape[2]
        mask = visible((torch.arange(length, device=x.device) + 0)[None, None, :, None]).expand(2, -1, length, length)
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return x

    def backend(module, inputs):
        compile_through(None, module, inputs, {})
        calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        dropped.extend(call.kwargs["attn_mask"] is None for call in calls)
        return module

    dropped = []
    monkeypatch.setattr("tuner.compiler.compiling.compile_fx", lambda *_: None)
    torch.compiler.reset()
    torch.compile(two_layers, backend=backend, fullgraph=True, dynamic=True)(torch.ones(2, 3, 5, 8, device=device))
    assert dropped == [is_dropped] * 2


def test_the_one_row_matmuls_that_stay_with_inductor_become_its_reductions():
    def function(x, weight, batch):
        return x @ weight, batch[:, :1] @ batch, weight @ weight

    def reduced(graph):
        reduce_vector_products(graph)
        return GraphModule({}, graph), [node.target for node in graph.nodes]

    inputs = tensors((1, 8), (8, 8), (3, 8, 8), dtype=torch.bfloat16)
    module, targets = on_fake_cuda(reduced, function, *inputs)
    torch.testing.assert_close(module(*inputs), function(*inputs))
    assert [targets.count(op) for op in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)] == [1, 0]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("recipes", "shapes", "fast", "fields"),
    [
        (("TensorWise", "TensorWise"), ((), ()), True, ",scaling=tensor,fast_accum=true"),
        (("RowWise", "RowWise"), ((16, 1), (1, 256)), False, ""),
        (("BlockWise1x128", "BlockWise128x128"), ((16, 2), (2, 2)), False, ",scaling=block"),
        (("BlockWise1x128", "BlockWise1x128"), ((16, 2), (2, 256)), False, None),
    ],
)
def test_scaled_float8_matmuls_keep_their_scaling_and_accumulation(version, recipes, shapes, fast, fields):
    def function(a, b, a_scale, b_scale, bias):
        if version == 1:
            return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return torch._scaled_mm_v2(a, b.T, [a_scale], of_a, [], [b_scale], of_b, [], bias, torch.bfloat16, [], fast)

    of_a, of_b = ([getattr(ScalingType, recipe).value] for recipe in recipes)
    if version == 2 and "Block" in recipes[0]:  # this version pads B's scales, or takes them by column
        shapes = shapes[0], (4, 2) if fields else (256, 2)
    a, b = (x.to(torch.float8_e4m3fn) for x in tensors((16, 256), (256, 256)))
    scales = [x.t().contiguous().t() if "Block" in recipes[0] else x for x in tensors(*shapes)]
    found = on_fake_cuda(names, function, a, b, *scales, torch.zeros(256, dtype=torch.bfloat16))
    assert found == ([] if fields is None else [FLOAT8 + fields])


@pytest.mark.parametrize(("by_row", "fields"), [(False, ",scaling=tensor,fast_accum=true"), (True, ",fast_accum=true")])
def test_torchaos_float8_keeps_its_scaling_and_accumulation(by_row, fields, monkeypatch):
    import torchao.quantization as ao

    if by_row and torch.__version__ < "2.13":
        pytest.skip("eager torch has no row scales on a CPU yet")
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda granularity: None)
    layer, options = nn.Linear(256, 256).bfloat16(), {"granularity": ao.PerRow()} if by_row else {}
    ao.quantize_(layer, ao.Float8DynamicActivationFloat8WeightConfig(**options, set_inductor_config=False))
    assert first_options(layer, *tensors((16, 256), dtype=torch.bfloat16)) == [FLOAT8 + fields]


def test_the_float8_layer_of_transformers_compressed_tensors():
    integration = pytest.importorskip("transformers.integrations.compressed_tensors")
    layer = integration.CompressedTensorsFP8Linear(256, 256, has_bias=True)
    layer.bias.data = layer.bias.bfloat16()
    assert on_fake_cuda(names, layer, *tensors((2, 8, 256), dtype=torch.bfloat16)) == [FLOAT8]


def test_int4_projections_in_torchs_tiles_are_read_in_place_after_their_norm():
    def linear(x, packed, scales):
        """As torchao's tile_packed_to_4d spells it."""
        rows = F.pad(x.reshape(-1, 1024).to(torch.bfloat16), (0, 0))
        y = torch.ops.aten._weight_int4pack_mm(rows, packed, 128, scales)[:, : scales.shape[1]]
        return y.reshape(*x.shape[:-1], -1).to(x.dtype)

    def function(x, gain, *weights):
        x = F.rms_norm(x, [1024], gain, 1e-5)
        return [linear(x, *weights[at : at + 2]).sin() for at in (0, 2, 4)]

    x, gain, *scales = tensors((1, 1, 1024), (1024,), (8, 64, 2), (8, 16, 2), (8, 16, 2), dtype=torch.bfloat16)
    weights = [t for each in scales for t in (torch.zeros(each.shape[1] // 8, 8, 32, 4, dtype=torch.int32), each)]
    found = on_fake_cuda(names, function, x, gain, *weights)
    assert found == ["matmul:m=1,n=96,k=1024,n2=16,n3=16,norm=rms,weights=int4,group=128"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("mslk::bf16i4bf16_rowwise", "int4_packing_format='tile_packed_to_4d'"),
        ("mslk::f8f8bf16_rowwise", "kernel_preference=KernelPreference.TORCH"),
        ("quantisers::gptq_marlin_gemm", "no setting replaces"),
    ],
)
def test_coverage_says_what_would_replace_another_packages_kernel(name, advice):
    package, operator = name.split("::")
    with torch.library._scoped_library(package, "FRAGMENT") as library:
        library.define(f"{operator}(Tensor x, Tensor weight) -> Tensor")
        library.impl(operator, F.linear, "CompositeExplicitAutograd")
        library.impl(operator, F.linear, "Meta")
        kernel = getattr(getattr(torch.ops, package), operator)
        rows = tuner.coverage(lambda x, weight: kernel(x, weight) @ weight, tuple(tensors((4, 8), (8, 8))))
    (row,) = (row for row in rows if row.reason)
    assert (row.operator, row.share) == (f"{package}.{operator}", 0.5) and advice in row.reason


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_coverage_says_how_gathered_experts_would_be_tuned():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=4, vocab_size=9)
    model = transformers.AutoModel.from_config(config, experts_implementation="batched_mm").eval()
    rows = tuner.coverage(model.layers[0].mlp, *tensors((1, 1, 32)))
    left = [row for row in rows if row.reason]
    assert sum(row.count for row in left) == 2
    assert all("experts_implementation='grouped_mm'" in row.reason for row in left)
