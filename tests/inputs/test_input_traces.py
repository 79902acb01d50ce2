import gzip
import json

import pytest
import torch
from torch.nn import functional

from tuner.errors import BadInputError
from tuner.inputs import read_inputs

pytestmark = pytest.mark.slow  # the profiler's first start takes seconds


def profiled(path, work, record_shapes=True):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes) as run:
        work()
    run.export_chrome_trace(str(path))
    return path


def counts(path):
    return {request.workload.text: request.count for request in read_inputs([path], "cuda").requests}


def test_every_operator_is_found_and_nested_events_count_once(tmp_path):
    x, q, k = torch.ones(2, 5, 12), torch.ones(2, 4, 6, 8), torch.ones(2, 2, 7, 8)

    def work():
        for _ in range(3):
            functional.linear(x, torch.ones(9, 12), torch.ones(9))
        x.mT @ x
        functional.conv2d(torch.ones(1, 3, 9, 8), torch.ones(4, 3, 3, 1), torch.ones(4), stride=2, padding=(1, 0))
        functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        functional.scaled_dot_product_attention(q, q, q, torch.ones(2, 1, 1, 6, dtype=torch.bool))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            functional.scaled_dot_product_attention(q, q, q, torch.ones(6, 6))
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(k, k, k, 0.0, True)
        x.softmax(-1)
        functional.layer_norm(x, (5, 12))
        functional.rms_norm(x, (12,), eps=1e-6)
        with torch.autocast("cpu"):
            torch.mm(x[0], x[0].T)

    path = profiled(tmp_path / "trace.json", work)
    assert counts(path) == {
        "matmul:m=10,n=9,k=12,bias=true,dtype=float32": 3,
        "matmul:m=12,n=12,k=5,batch=2,layout=tn,dtype=float32": 1,
        "conv2d:batch=1,channels=3,height=9,width=8,filters=4,window=3x1,stride=2,padding=1x0,bias=true,dtype=float32": 1,  # noqa: E501
        "attention:batch=2,heads=4,queries=6,keys=7,dim=8,kv_heads=2,causal=true,dtype=float32": 1,
        "attention:batch=2,heads=4,queries=6,keys=6,dim=8,mask=keys,dtype=float32": 1,
        "attention:batch=2,heads=4,queries=6,keys=6,dim=8,mask=full,dtype=float32": 1,
        "attention:batch=2,heads=2,queries=7,keys=7,dim=8,causal=true,dtype=float32": 1,
        "softmax:rows=10,cols=12,dtype=float32": 1,
        "layer_norm:rows=2,cols=60,dtype=float32": 1,
        "rms_norm:rows=10,cols=12,dtype=float32": 1,
        "matmul:m=5,n=5,k=12,dtype=bfloat16": 1,
    }
    zipped = tmp_path / "trace.json.gz"
    zipped.write_bytes(gzip.compress(path.read_bytes()))
    assert counts(zipped) == counts(path)


def test_what_no_workload_means_is_reported(tmp_path):
    x, q = torch.ones(4, 4), torch.ones(1, 2, 3, 8)

    def work():
        x @ x
        x.long() @ x.long()
        torch.addmm(x[:, :1], x, x)
        torch.addmm(x[0], x, x, alpha=0.5)
        x.softmax(0), x.softmax(0)
        functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
        functional.conv_transpose2d(q, torch.ones(2, 2, 1, 1))

    job = read_inputs([profiled(tmp_path / "trace.json", work)], "cpu")
    assert [request.workload.text for request in job.requests] == ["matmul:m=4,n=4,k=4,layout=nn,dtype=float32"]
    causes = "dtype long", "one value a column", "alpha", "2 calls: it runs over", "dropout", "transposed"
    assert all(cause in line for cause, line in zip(causes, job.skipped, strict=True))


def test_the_fast_path_of_a_transformer_layer_loses_no_matmul(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    with torch.no_grad():
        found = counts(profiled(tmp_path / "trace.json", lambda: layer(torch.ones(2, 10, 64))))
    assert found["matmul:m=20,n=128,k=64,bias=true,activation=relu,dtype=float32"] == 1
    assert sum(count for text, count in found.items() if text.startswith("matmul")) == 6


def test_addends_quantised_weights_experts_and_conv1d_are_read(tmp_path):
    x, w, batch = torch.ones(4, 64), torch.ones(32, 64), torch.ones(2, 3, 3)
    packed = torch._convert_weight_to_int4pack_for_cpu(w.int(), 1)
    float8, one = torch.float8_e4m3fn, torch.ones(())

    def work():
        torch.baddbmm(torch.empty(2, 3, 3), batch, batch, beta=0, alpha=0.5)
        torch.addmm(torch.ones(32).expand(4, 32), x, w.T)
        torch.ones(4, 32).addmm_(x, w.T)
        torch._weight_int8pack_mm(x, w.to(torch.int8), torch.ones(32))
        torch._weight_int4pack_mm_for_cpu(x, packed, 64, torch.ones(1, 32, 2))
        torch._scaled_mm(x.to(float8), w.to(float8).T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        torch._grouped_mm(x.bfloat16(), torch.ones(2, 32, 64).bfloat16().mT, torch.tensor([1, 4], dtype=torch.int32))
        functional.conv1d(torch.ones(1, 3, 9), torch.ones(4, 3, 3), stride=2, padding=1)

    assert list(counts(profiled(tmp_path / "trace.json", work))) == [
        "matmul:m=3,n=3,k=3,batch=2,layout=nn,dtype=float32",
        "matmul:m=4,n=32,k=64,bias=true,dtype=float32",
        "matmul:m=4,n=32,k=64,residual=true,dtype=float32",
        "matmul:m=4,n=32,k=64,weights=int8,dtype=float32",
        "matmul:m=4,n=32,k=64,weights=int4,group=64,dtype=float32",
        "matmul:m=4,n=32,k=64,weights=float8,inputs=float8,scaling=tensor,fast_accum=true,dtype=bfloat16",
        "grouped_matmul:groups=2,m=4,n=32,k=64,dtype=bfloat16",
        "conv2d:batch=1,channels=3,height=1,width=9,filters=4,window=1x3,stride=1x2,padding=0x1,dtype=float32",
    ]


def test_matmuls_that_are_not_read_are_counted_once_as_left_out(tmp_path):
    x = torch.ones(32, 32)

    def work():
        functional.linear(x, x), x @ x[0], x @ x[0], x[0] @ x[0]
        torch._int_mm(x.to(torch.int8), x.to(torch.int8))
        x.cummax(0), x.lgamma(), functional.interpolate(x[None], 4, mode="linear")

    job = read_inputs([profiled(tmp_path / "trace.json", work)], "cpu")
    left_out = [line.split(": ")[1] for line in job.skipped]
    assert (len(job.requests), left_out) == (1, ["aten::addmv_, 2 calls", "aten::dot, 1 call", "aten::_int_mm, 1 call"])


@pytest.mark.parametrize(
    "name",
    [
        *("mkl::_mkl_linear", "mkldnn::_linear_pointwise", "onednn::qlinear_pointwise", "quantized::linear_dynamic"),
        *("aten::_scaled_grouped_mm", "aten::addbmm", "aten::_cudnn_rnn", "triton_tem_fused_addmm_relu_0"),
        *("mkldnn::_convolution_pointwise", "aten::convolution_backward", "aten::_flash_attention_forward"),
    ],
)
def test_the_kernels_of_other_libraries_are_counted_as_left_out(tmp_path, name):
    (path := tmp_path / "trace.json").write_text(json.dumps([{"ph": "X", "name": name, "ts": 1, "dur": 9}]))
    with pytest.raises(BadInputError, match=f"{name}, 1 call"):
        counts(path)


@pytest.mark.parametrize("name", ['step "one"', 'a", {"b": [', "C:\\users\n\x01", "aten::mm"])
def test_an_odd_name_costs_no_shapes_but_a_cut_file_is_refused(tmp_path, name):
    def work():
        with torch.profiler.record_function(name):
            torch.ones(2, 3) @ torch.ones(3, 4)

    path = profiled(tmp_path / "trace.json", work)
    assert counts(path) == {"matmul:m=2,n=4,k=3,layout=nn,dtype=float32": 1}
    path.write_text(path.read_text().rpartition("},")[0] + "}")
    with pytest.raises(BadInputError, match="not valid JSON"):
        counts(path)


def test_a_trace_without_shapes_says_how_to_record_them(tmp_path):
    path = profiled(tmp_path / "trace.json", lambda: torch.ones(2, 2).softmax(1), record_shapes=False)
    with pytest.raises(BadInputError, match="record_shapes=True"):
        counts(path)


def test_threads_do_not_nest_and_a_layout_is_never_guessed(tmp_path):
    inputs = {"Input type": ["float"] * 2, "Input Dims": [[2, 3], [3, 4]]}
    event = {"ph": "X", "name": "aten::mm", "ts": 1, "dur": 9, "args": inputs | {"Input Strides": [[3, 1], [1, 3]]}}
    path = tmp_path / "trace.json"
    path.write_text(json.dumps([event | {"tid": 1}, event | {"tid": 2}, event | {"tid": 3, "args": inputs}]))
    assert counts(path) == {"matmul:m=2,n=4,k=3,dtype=float32": 2}
    assert "lacks strides" in read_inputs([path], "cpu").skipped[0]
