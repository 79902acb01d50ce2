"""`tuner.ops` and `torch.ops.tuner` against torch, with planted records."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import plant
from torch.nn import functional
from torch.testing import assert_close

import tuner
from search_spaces.matmul.operands import Operands
from tuner import ops
from tuner.backends.cuda.hardware import cuda_device
from tuner.runtime import catalog, dispatch, kernels
from tuner.runtime.library import OPS
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

close = partial(assert_close, rtol=1e-4, atol=1e-4)
LINEAR = "matmul:m=24,n=32,k=16"
CONV = "conv2d:batch=2,channels=8,height=6,width=7,filters=16,window=3,padding=1"
ATTENTION = "attention:batch=2,heads=4,queries=16,keys=16,dim=64"
IN_TORCH = {name: getattr(functional, name, None) for name in ops.__all__} | {
    "matmul": torch.matmul,
    "attention": functional.scaled_dot_product_attention,
}
r = torch.randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(db, monkeypatch):
    """Serves from `db`, and lists the resolution behind each launch."""
    seen, bind = [], kernels.bind

    def watched_bind(resolution, arguments):
        call = bind(resolution, arguments)
        return call and (lambda *given: seen.append(resolution) or call(*given))

    monkeypatch.setattr(kernels, "bind", watched_bind)
    tuner.use(db)
    yield seen
    tuner.use(None)


def image(*shape):
    return r(shape).contiguous(memory_format=torch.channels_last)


def qkv(kv_heads=4):
    return r(2, 16, 4, 64).transpose(1, 2), r(2, kv_heads, 16, 64), r(2, kv_heads, 16, 64)


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def agrees_with_torch(name, *args, **kwargs):
    ours, theirs = getattr(ops, name)(*args, **kwargs), IN_TORCH[name](*args, **kwargs)
    close(ours, theirs, equal_nan=True)
    assert type(ours) is type(theirs)
    assert significant_strides(ours) == significant_strides(theirs)


SERVED = [
    (LINEAR, "linear", lambda: (r(24, 16), r(32, 16)), {}),
    (LINEAR, "linear", lambda: (r(2, 12, 16), torch.nn.Parameter(r(32, 16))), {}),
    (LINEAR, "linear", lambda: (r(24, 20)[:, :16], r(32, 16)), {}),
    (LINEAR, "linear", lambda: (r(24 * 16 + 1)[1:].view(24, 16), r(32, 16)), {}),
    (f"{LINEAR},bias=true", "linear", lambda: (r(2, 3, 4, 16), r(32, 16), r(32)), {}),
    ("matmul:m=1,n=32,k=16", "linear", lambda: (r(16), r(32, 16)), {}),
    (LINEAR, "matmul", lambda: (r(2, 12, 16), r(32, 16).T), {}),
    ("matmul:m=1,n=32,k=16", "matmul", lambda: (r(16), r(32, 16).T), {}),
    ("matmul:m=24,n=1,k=16,layout=nn", "matmul", lambda: (r(24, 16), r(16)), {}),
    (f"{LINEAR},batch=6,layout=nn", "matmul", lambda: (r(2, 3, 24, 16), r(2, 3, 16, 32)), {}),
    (f"{LINEAR},batch=6,layout=tn", "matmul", lambda: (r(6, 16, 24).mT, r(6, 16, 32)), {}),
    (LINEAR, "matmul", lambda: (r(1, 24, 16), r(1, 32, 16).mT), {}),
    (CONV, "conv2d", lambda: (image(2, 8, 6, 7), image(16, 8, 3, 3)), {"padding": [1, 1]}),
    (CONV, "conv2d", lambda: (image(2, 8, 6, 7), image(16, 8, 3, 3)), {"padding": "same"}),
    (ATTENTION, "attention", qkv, {"scale": 1}),
    (f"{ATTENTION},kv_heads=2,causal=true", "attention", partial(qkv, 2), {"is_causal": True, "enable_gqa": True}),
    (f"{ATTENTION},mask=full", "attention", lambda: (*qkv(), r(16, 16) > 0), {}),
    ("softmax:rows=6,cols=33", "softmax", lambda: (r(2, 3, 33), 2), {}),
    ("layer_norm:rows=6,cols=33", "layer_norm", lambda: (r(6, 3, 11), (3, 11), r(3, 11), r(3, 11)), {}),
    ("layer_norm:rows=6,cols=33", "layer_norm", lambda: (r(6, 33), [33]), {"eps": 0.5}),
    ("rms_norm:rows=6,cols=33", "rms_norm", lambda: (r(2, 3, 33) * 1e-4, [33], r(33)), {}),
]


@pytest.mark.parametrize(("text", "name", "make", "kwargs"), SERVED)
@pytest.mark.slow
def test_a_record_is_served_with_torchs_result(db, launches, text, name, make, kwargs):
    plant(db, text)
    for _ in range(2):
        agrees_with_torch(name, *make(), **kwargs)
    assert [launch.workload for launch in launches] == [parse_workload(text)] * 2


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def planted(db):
    rows = (f"{name}:rows=6,cols=33" for name in ("softmax", "layer_norm", "rms_norm"))
    plant(db, LINEAR, f"{LINEAR},bias=true", f"{LINEAR},batch=2", CONV, ATTENTION, f"{ATTENTION},kv_heads=2", *rows)


def test_every_other_call_is_torchs(planted, launches):
    weight = r(32, 16)
    for x in (r(0, 16), r(24, 16).as_subclass(Subclass), r(12, 2, 16).transpose(0, 1), r(24, 32)[:, ::2]):
        agrees_with_torch("linear", x, weight)
    agrees_with_torch("linear", r(24, 16), weight, r(24, 32))
    agrees_with_torch("linear", r(24, 16)._neg_view(), weight)
    agrees_with_torch("linear", r(24, 16).double(), weight.double())
    agrees_with_torch("matmul", r(24, 16), r(2, 32, 16).mT)
    agrees_with_torch("matmul", r(16), r(16))
    agrees_with_torch("matmul", r(24, 16).to_sparse(), weight.T)
    agrees_with_torch("conv2d", r(2, 8, 6, 7), r(16, 8, 3, 3), padding=1)
    agrees_with_torch("conv2d", r(8, 6, 7), image(16, 8, 3, 3), padding=1)
    agrees_with_torch("attention", *(x[0] for x in qkv()))
    agrees_with_torch("attention", *[r(16, 2, 4, 64).permute(1, 2, 0, 3)] * 3)
    agrees_with_torch("softmax", r(6, 33), 0)
    agrees_with_torch("softmax", r(6, 33), -1, dtype=torch.float64)
    agrees_with_torch("rms_norm", r(33, 6).T, [33])
    assert ops.linear(r(24, 16, device="meta"), weight.to("meta")).is_meta
    assert ops.matmul(r(24, 16), weight.T, out=(out := torch.empty(24, 32))) is out
    close(torch.vmap(ops.linear, (0, None))(x := r(3, 24, 16), weight), x @ weight.T)
    assert not launches


def test_either_memory_format_of_a_convolution_gives_eagers_result(planted, launches):
    for make_image, make_weight in ((image, r), (r, image), (image, image)):
        agrees_with_torch("conv2d", make_image(2, 8, 6, 7), make_weight(16, 8, 3, 3), padding=1)
    assert launches


MISTAKES = [
    ("linear", lambda: (r(24, 16), r(32, 17))),
    ("linear", lambda: (r(24, 16), r(32, 16), 1.0)),
    ("linear", lambda: (r(24, 16), r(32, 16).double())),
    ("matmul", lambda: (r(24, 16), [[1.0]])),
    ("matmul", lambda: (r(()), r(16))),
    ("conv2d", lambda: (image(2, 8, 6, 7), image(16, 8, 3, 3), None, 1.0, 1, 1, 1)),
    ("conv2d", lambda: (image(2, 8, 6, 7), image(16, 8, 3, 3), None, 0, 1)),
    ("attention", partial(qkv, 2)),
    ("softmax", lambda: (r(6, 33), 1.0)),
    ("layer_norm", lambda: (r(6, 33), [3, 11])),
    ("layer_norm", lambda: (r(6, 33), 33)),
    ("rms_norm", lambda: (r(6, 33), [33], r(1, 33))),
]


def test_mistakes_raise_torchs_errors(planted, launches):
    for name, make in MISTAKES:
        with pytest.raises((RuntimeError, TypeError)) as theirs:
            IN_TORCH[name](*make())
        with pytest.raises(theirs.type) as ours:
            getattr(ops, name)(*make())
        assert str(ours.value) == str(theirs.value)


def test_activations_and_residuals_are_fused_where_that_has_a_record(db, launches):
    plant(db, LINEAR, f"{LINEAR},activation=gelu", "rms_norm:rows=6,cols=33,residual=true")
    x, weight, a, b = r(24, 16), r(32, 16), r(2, 3, 33), r(2, 3, 33)
    close(ops.linear(x, weight, activation="gelu"), functional.gelu(x @ weight.T))
    close(ops.linear(x, weight, activation="relu"), (x @ weight.T).relu())
    close(ops.rms_norm(a, [33], residual=b), (functional.rms_norm(a + b, [33]), a + b))
    assert [launch.workload.values.get("activation") for launch in launches] == ["gelu", "none", None]
    with pytest.raises(tuner.BadInputError, match="unknown activation"):
        ops.linear(x, weight, activation="tanh")


def test_gradients_match_and_have_records_of_their_own(db, launches):
    plant(db, f"{LINEAR},bias=true", "matmul:m=24,n=16,k=32,layout=nn", "softmax:rows=24,cols=32")
    inputs, gradient = [r(shape, requires_grad=True) for shape in ((2, 12, 16), (32, 16), (32,))], r(2, 12, 32)

    def two_orders(functions):
        result = functions.softmax(functions.linear(*inputs).mul_(0.1), -1)
        first = torch.autograd.grad(result, inputs, gradient, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), inputs)

    close(two_orders(ops), two_orders(functional))
    assert [launch.workload["layout"] for launch in launches[:2]] == ["nt", "nn"]


def test_autocast_and_forward_gradients_are_honoured_on_a_warm_path(planted, launches):
    x, weight = r(24, 16), r(32, 16)
    ops.linear(x, weight)
    with torch.autocast("cpu"):
        assert_close(ops.linear(x, weight), functional.linear(x, weight))
    with torch.autograd.forward_ad.dual_level():
        dual = ops.linear(torch.autograd.forward_ad.make_dual(x, x), weight)
        close(torch.autograd.forward_ad.unpack_dual(dual).tangent, x @ weight.T)
    assert len(launches) == 1


@pytest.mark.slow
def test_a_compiler_sees_torchs_operators(planted, launches):
    graphs = []

    def model(x, weight):
        return tuner.ops.softmax(tuner.ops.linear(x, weight, activation="relu"), -1)

    x, weight = r(24, 16), r(32, 16)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    close(compiled(x, weight), (x @ weight.T).relu().softmax(-1))
    assert "linear" in graphs[0] and not launches


def test_warm_calls_and_new_sizes_run_no_sql(db, launches, monkeypatch):
    plant(db, "matmul:m=16,n=64,k=16", "matmul:m=32,n=64,k=16")
    ops.linear(r(20, 16), r(64, 16))
    monkeypatch.setattr(sqlite3, "connect", None)
    monkeypatch.setattr(catalog, "MOST_CHOICES", 8)
    for m in range(12, 40):
        agrees_with_torch("linear", r(m, 16), r(64, 16))
    assert [launch.workload["m"] for launch in launches] == [20, *range(16, 33)]
    assert len(catalog.choices) <= 8


def test_a_win_that_the_host_cost_eats_is_served_only_to_compiled_graphs(db, launches):
    plant(db, LINEAR, wins_eagerly=False)
    ops.linear(r(24, 16), r(32, 16))
    assert not launches
    torch.ops.tuner.matmul(r(24, 16), r(32, 16).T, None, "none")
    assert len(launches) == 1


def test_alignment_is_checked_on_each_call(db, launches, monkeypatch):
    (race,) = plant(db, "matmul:m=64,n=64,k=64")
    template = registry.templates(registry.operator("matmul"))[race.template]
    monkeypatch.setitem(vars(template), "alignment_bytes", 16)
    buffer, weight = r(4200), r(64, 64)
    for start in (0, 1, 4):
        agrees_with_torch("linear", buffer[start : start + 4096].view(64, 64), weight)
    assert len(launches) == 2


def test_offsets_beyond_32_bits(db, launches, tmp_path):
    plant(db, "matmul:m=3,n=32,k=64")
    with (tmp_path / "sparse").open("wb") as file:  # holds 8 GB, and takes no room
        file.truncate(4 * (2**31 + 64))
    x = torch.from_file(file.name, shared=True, size=2**31 + 64).as_strided((3, 64), (2**30, 1)).copy_(r(3, 64))
    close(ops.linear(x, weight := r(32, 64)), x.contiguous() @ weight.T)
    assert launches


def test_a_warm_path_follows_the_thread_count_and_the_switches(planted, launches, monkeypatch):
    x, weight, threads = r(24, 16), r(32, 16), torch.get_num_threads()
    ops.linear(x, weight)
    torch.set_num_threads(threads + 1)
    try:
        with pytest.warns(tuner.TunerWarning, match="but not for"):
            ops.linear(x, weight)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setenv("TUNER_DISABLE", "matmul")
    ops.linear(x, weight)
    assert len(launches) == 1


def test_threads_share_a_cold_path(planted, launches):
    inputs, weight = [r(24, 16) for _ in range(64)], r(32, 16)
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(partial(ops.linear, weight=weight), inputs)), [x @ weight.T for x in inputs])
    assert len(launches) == 64


def test_a_kernel_that_does_not_build_goes_to_torch(planted, launches, monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "_modules", {})
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))
    with pytest.warns(tuner.TunerWarning, match="no C compiler"):
        agrees_with_torch("linear", r(24, 16), r(32, 16))
    assert not launches


def test_verify_catches_a_wrong_kernel_on_live_inputs(planted, launches, monkeypatch):
    monkeypatch.setenv("TUNER_VERIFY", "1")
    agrees_with_torch("linear", r(24, 16), r(32, 16))
    assert launches
    monkeypatch.setattr(kernels, "bind", lambda *_: lambda x: [x.softmax(-1) * 1.01])
    with pytest.warns(tuner.TunerWarning, match="differs from torch"):
        agrees_with_torch("softmax", r(6, 33), -1)
    monkeypatch.setenv("TUNER_STRICT", "1")
    with pytest.raises(tuner.TunerError, match="differs from torch"):
        ops.softmax(r(6, 33), -1)


def test_nothing_is_loaded_during_a_capture_and_that_is_not_remembered(planted, launches, monkeypatch):
    monkeypatch.setattr(kernels, "_modules", {})
    with monkeypatch.context() as capture:
        capture.setattr(kernels, "capturing", lambda torch_device: True)
        agrees_with_torch("softmax", r(6, 33), -1)
        assert not launches and not kernels._modules
    ops.softmax(r(6, 33), -1)
    monkeypatch.setattr(kernels, "capturing", lambda torch_device: True)
    ops.softmax(r(2, 3, 33), -1)  # a new geometry, for a kernel that is loaded
    assert len(launches) == 2


def test_a_call_runs_with_its_tensors_card_current(monkeypatch):
    current = [0]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: current.append(index) or current[-2])
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", current.append)
    assert dispatch._on_card(torch.cuda.current_device, 1)() == 1
    assert current[-1] == 0


def test_a_template_gets_all_of_an_ops_arguments(db, launches, monkeypatch):
    counts = []
    monkeypatch.setattr(kernels, "bind", lambda *_: lambda *given: counts.append(len(given)) or [given[0]])
    plant(db, LINEAR, f"{LINEAR},residual=true")
    given = r(24, 16), r(32, 16).T, None, "none"
    for more in ((), (None, None), (r(24, 32),)):
        torch.ops.tuner.matmul(*given, *more)
    assert counts == [len(Operands._fields)] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("matmul", lambda: (r(24, 16), r(32, 16).T, None, "none")),
        ("matmul", lambda: (r(24, 16, requires_grad=True), r(32, 16).T, r(32), "gelu")),
        ("conv2d", lambda: (r(2, 8, 6, 7), r(16, 8, 3, 3), None, [1, 1], [1, 1], [1, 1], 1, "none")),
        ("attention", lambda: (*qkv(), None, False, None)),
        ("softmax", lambda: (r(6, 33),)),
        ("layer_norm", lambda: (r(33, 6).T, r(33, 6).T, None, None, 1e-5)),
        ("rms_norm", lambda: (r(6, 33), None, r(33), None, 1e-5)),
    ],
)
def test_ops_pass_opcheck(planted, launches, name, make):
    assert set(torch.library.opcheck(OPS[name], make(), rtol=1e-4, atol=1e-4).values()) == {"SUCCESS"}


def on_gpu(*shape, device="cuda"):
    return r(shape, dtype=torch.bfloat16, device=device)


@pytest.mark.gpu
def test_a_captured_graph_replays_hits_and_misses_on_new_input(db, launches):
    plant(db, "softmax:rows=8,cols=512", device=cuda_device(0))
    tuned, unseen, graph = on_gpu(8, 512), on_gpu(7, 333), torch.cuda.CUDAGraph()
    ops.softmax(tuned, -1)
    with torch.cuda.graph(graph):
        results = ops.softmax(tuned, -1), ops.softmax(unseen, -1)
    expected = tuned.normal_().softmax(-1), unseen.normal_().softmax(-1)
    graph.replay()
    assert_close(results, expected)
    assert len(launches) == 2


@pytest.mark.gpu
def test_a_call_runs_on_its_tensors_device_and_the_current_stream(db, launches):
    last = torch.cuda.device_count() - 1
    plant(db, "softmax:rows=8,cols=512", device=cuda_device(last))
    stream = torch.cuda.Stream(last)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        with torch.cuda.device(last):
            torch.cuda._sleep(50_000_000)  # on any other stream, the kernel would run before its input is written
        x = on_gpu(8, 512, device=f"cuda:{last}")
        result = ops.softmax(x, -1)
    stream.synchronize()
    assert_close(result, x.softmax(-1))
    assert launches[0].device == cuda_device(last)


@pytest.mark.gpu
def test_a_misaligned_view_after_an_aligned_call_on_a_gpu(db, launches):
    plant(db, "matmul:m=64,n=64,k=64", device=cuda_device(0))
    buffer, weight = on_gpu(4200), on_gpu(64, 64)
    for start in (0, 1):
        x = buffer[start : start + 4096].view(64, 64)
        assert_close(ops.linear(x, weight), (x.float() @ weight.float().T).bfloat16(), rtol=2e-2, atol=2e-2)
    assert launches
