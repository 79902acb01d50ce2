"""Own kernels inside whole graphs, and built ahead of deployment. Records are planted."""

import ctypes
from dataclasses import replace

import pytest
import torch
from own_support import plant_call

import tuner
from tuner.backends.cache import cached
from tuner.backends.discovery import device_at
from tuner.database.rows import DeviceModel
from tuner.database.store import Database
from tuner.own_kernels.building import build_into
from tuner.program import executor

SCALE = "void scale(const float *x, float *y, long n, float by) { while (n--) y[n] = by * x[n] + TILE; }"
kernel = tuner.Kernel.from_text(SCALE, "scale")
X = torch.arange(6.0).view(2, 3).clone()


@pytest.fixture(autouse=True)
def served(db):
    Database.write(db).close()
    tuner.use(db)
    yield
    tuner.use(None)


@tuner.tunable({"tile": [16, 32]}, sources=[kernel])
def scale(x, by=2.0, *, tile):
    kernel(x.contiguous(), y := x.new_empty(x.shape), x.numel(), by, tile=tile)
    return y


@tuner.tunable({"tile": [16, 32]}, mutates="total")
def accumulate(x, total, pick, *, tile):
    total += pick(x) + tile
    return {"same": total, "view": x[1:], "none": None}


def whole(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_one_whole_graph_serves_each_size_its_own_record(db, backend):
    plant_call(db, scale._call((X, 3.0), {}), {"tile": 32})
    compiled = whole(lambda x: scale(scale(x, 3.0), by=x.shape[0]), backend, dynamic=True)
    assert torch.equal(compiled(X), 2 * (3 * X + 32) + 16)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(torch.ones(5, 4)), torch.full((5, 4), 5 * (3.0 + 16) + 16))


@pytest.mark.slow
def test_a_whole_graph_sees_writes_objects_changing_floats_and_bare_kernels():
    def model(x, total, by):
        results = accumulate(x, total, torch.neg, tile=32)
        kernel(results["same"], y := torch.empty_like(x), 6, by, tile=1)
        return y, results["view"], results["none"]

    compiled = whole(model, "inductor")
    for by in (2.0, 3.0, 4.0):
        y, view, none = compiled(X, total := torch.ones(2, 3), by)
        assert (total.tolist(), view.tolist(), none) == ((33 - X).tolist(), X[1:].tolist(), None)
        assert torch.equal(y, by * (33 - X) + 1)


@pytest.mark.slow
def test_a_function_that_takes_addresses_gets_its_shapes_from_its_reference():
    def copy(x, *, tile):
        ctypes.memmove((y := torch.empty_like(x)).data_ptr(), x.data_ptr(), x.nbytes)
        return y

    known, unknown = (tuner.tunable({"tile": [1]}, reference=each)(copy) for each in (lambda x: x.double(), None))
    assert torch.equal(whole(lambda x: known(x + 1) * 2)(X), 2 * X + 2)
    with pytest.warns(tuner.TunerWarning, match="give it a `reference`"), pytest.raises(RuntimeError):
        whole(lambda x: unknown(x))(X)


@pytest.mark.slow
def test_gradients_flow_through_a_function_of_torch_operators():
    function, x = tuner.tunable({"tile": [16, 32]})(lambda x, tile: x * tile), X.clone().requires_grad_()
    whole(lambda x: (function(x) + scale(x)).sum())(x).backward()
    assert x.grad.tolist() == [[16] * 3] * 2


def test_a_build_covers_every_record_or_the_example_that_it_is_given(db, tmp_path, monkeypatch):
    device = device_at(X.device)
    with pytest.raises(tuner.BadInputError, match="no current record of scale"):
        scale.build()
    with Database.write(db) as database:
        database.add([DeviceModel.of(device), DeviceModel.of(replace(device, name="Untuned"))])
    plant_call(db, scale._call((X,), {}), {"tile": 32})
    built = scale.build(output=tmp_path / "binaries")
    assert len(built) == 2
    assert [path.name for path in scale.build(X, output=tmp_path / "others")] == [path.name for path in built]
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "others"))
    assert all(cached(kernel.source({"tile": tile}, device.target)) for tile in (16, 32))
    with pytest.raises(tuner.BadInputError, match="needs example arguments"):
        accumulate.build()


@pytest.mark.slow
def test_a_build_of_a_cuda_kernel_holds_the_executor_that_launches_it(tmp_path):
    on_gpu = tuner.Kernel.from_text('extern "C" __global__ void clear(float* x) { *x = 0; }', "clear")
    build_into(tmp_path, [on_gpu.source({}, "sm_80")])
    assert (tmp_path / executor.source().digest).is_dir()
