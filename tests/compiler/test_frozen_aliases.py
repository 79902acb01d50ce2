"""A write to a frozen weight is seen under whatever name it is made, and whenever that name was given."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch.utils.dlpack import to_dlpack

import tuner

pytestmark = pytest.mark.slow
X = torch.ones(2, 32)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr("tuner.runtime.settings._warned", set())
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        yield nn.Sequential(nn.Linear(32, 24), nn.BatchNorm1d(24)).eval()


def compiles():
    return counters["stats"]["unique_graphs"]


def given_its_memory(weight):
    other = torch.empty(0)
    other.data = weight
    return other


EXPORTS = {
    "NumPy": lambda weight: weight.detach().numpy(),
    "part of an array": lambda weight: np.asarray(weight.data)[1:],
    "DLPack": lambda weight: np.from_dlpack(weight.detach()),
    "DLPack, of a view": lambda weight: np.from_dlpack(weight.detach()[1:]),
    "DLPack, of the weight itself": lambda weight: np.from_dlpack(weight.requires_grad_(False)),
    "a capsule": lambda weight: torch.from_dlpack(to_dlpack(weight.detach())),
}
ALIASES = {
    ".data": lambda weight: weight.data,
    "the .data of an alias": lambda weight: weight.detach()[1:].data,
    "another parameter": lambda weight: nn.Parameter(weight.data),
    "another tensor's .data": given_its_memory,
    "a shallow copy": lambda weight: copy.copy(weight.detach()),
}


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before the compile", "after it"])
@pytest.mark.parametrize("export", EXPORTS)
def test_a_weight_is_read_on_each_call_while_an_export_can_write_it(folded, model, export, is_earlier):
    fast = folded(model)
    if not is_earlier:
        fast(X)
    array = EXPORTS[export](model[0].weight)
    with pytest.warns(tuner.TunerWarning, match="shares the memory"):
        for array[2, 3] in (5.0, -7.0, 9.0):
            torch.testing.assert_close(fast(X), model(X))
    assert compiles() == 2 - is_earlier


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_that_is_gone_by_the_next_call_counts_only_if_it_wrote(folded, model, export):
    (fast := folded(model))(X)
    EXPORTS[export](model[0].weight).sum()
    fast(X)
    assert compiles() == 1
    EXPORTS[export](model[0].weight)[2, 3] = 5
    torch.testing.assert_close(fast(X), model(X))


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before the compile", "after it"])
@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_through_an_alias_with_its_own_version_is_seen(folded, model, alias, is_earlier):
    fast = folded(model)
    if not is_earlier:
        fast(X)
    other = ALIASES[alias](model[0].weight)
    fast(X)
    other[2, 3] = 5
    torch.testing.assert_close(fast(X), model(X))


def test_a_weight_is_frozen_again_once_its_export_is_freed(folded, model):
    array = np.from_dlpack(model[0].weight.requires_grad_(False))
    with pytest.warns(tuner.TunerWarning, match="shares the memory"):
        folded(model)(X)
    del array
    torch.compiler.reset()
    (fast := folded(model))(X)
    before = compiles()
    model[0].weight.add_(1)
    torch.testing.assert_close(fast(X), model(X))
    assert compiles() == before + 1


def test_a_buffer_that_an_array_shares_draws_the_warning_too(folded, model):
    array = model[1].running_var.numpy()
    with pytest.warns(tuner.TunerWarning, match="shares the memory"):
        (fast := folded(model))(X)
    array[3] = 5
    torch.testing.assert_close(fast(X), model(X))


def test_a_weight_may_be_swapped_with_another(folded, model):
    (fast := folded(model))(X)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(24, 32)))
    torch.testing.assert_close(fast(X), model(X))


def test_a_quantised_model_may_be_converted(folded, model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    (fast := folded(model))(X)
    model.to(torch.bfloat16)
    torch.testing.assert_close(fast(X.bfloat16()), model(X.bfloat16()))


def test_a_write_to_a_storage_is_seen(folded, model):
    (fast := folded(model))(X)
    model[0].weight.untyped_storage()[23] = 65
    torch.testing.assert_close(fast(X), model(X))


def test_a_write_by_a_collective_is_seen(folded, model):
    """The group is torch's fake one, which opens no socket and copies its input."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    (fast := folded(model))(X)
    distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        distributed.all_gather([model[0].weight[2, 3:5]], torch.full((2,), 5.0))
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(fast(X), model(X))
    assert compiles() == 2


def test_what_cannot_write_unseen_leaves_the_weights_frozen(folded, model):
    flat = torch.frombuffer(bytearray(4 * 48), dtype=torch.float32)  # as from a file of checkpoints
    model[0].bias.data, state = flat[:24], flat[24:].data
    with torch.enable_grad():
        held = [model(X), model.state_dict(), model[0].weight.t(), model[1].running_mean[1:], flat, state]
    (fast := folded(model))(X)
    state.add_(1)
    fast(X)
    assert compiles() == 1
    for at, tensor in enumerate([model[0].weight, model[1].running_var]):
        tensor.add_(1)
        fast(X)
        assert compiles() == 2 + at and held


@pytest.mark.gpu
def test_a_write_through_the_cuda_array_interface_is_seen(folded, model):
    (fast := folded(model.cuda()))(x := X.cuda())
    owner = model[0].weight.detach()
    torch.as_tensor(SimpleNamespace(__cuda_array_interface__=owner.__cuda_array_interface__), device="cuda")[2, 3] = 5
    del owner
    torch.testing.assert_close(fast(x), model(x))


def test_dynamo_compiles_nothing_that_following_an_export_calls(folded, model, monkeypatch):
    def broken(x):
        array = x.numpy()
        torch._dynamo.graph_break()
        return torch.from_numpy(array + 1)

    def note_and_compile(code, *rest, **options):
        files.add(code.co_filename)
        return compile_frame(code, *rest, **options)

    folded(model)(X)
    files, compile_frame = set(), torch._dynamo.convert_frame._compile
    monkeypatch.setattr("torch._dynamo.convert_frame._compile", note_and_compile)
    torch.compile(broken, backend="eager")(model[1].running_var)
    assert files == {__file__}


def test_numpy_and_set_are_traced_as_ever(folded, model):
    def broken(x):
        array = x.numpy()
        torch._dynamo.graph_break()
        return torch.from_numpy(array + 1)

    folded(model)(X)
    for x in (X, model[1].running_var):
        assert torch.equal(torch.compile(lambda x: torch.from_numpy(x.numpy()), backend="eager", fullgraph=True)(x), x)
        assert torch.equal(torch.compile(broken, backend="eager")(x), x + 1)
    given = torch.compile(lambda x: (2 * x).set_(x + 1), backend="eager", fullgraph=True)(X)
    assert torch.equal(given, X + 1)
    assert torch.Tensor.numpy is torch._C.TensorBase.numpy
