import time

import pytest
import torch
from graph_support import tensors
from support import made_up_race, plant

import tuner
from tuner.compiler.vetoes import find_vetoes
from tuner.runtime import kernels

TEXTS = ("matmul:m=8,n=8,k=8", "matmul:m=16,n=8,k=8", "layer_norm:rows=8,cols=8", "layer_norm:rows=16,cols=8")


@pytest.mark.parametrize(
    ("costs", "vetoed", "most_compiles"),
    [
        ((-9, -9, -9, -9), [], 3),
        ((-9, -9, 1.5, 1.5), [2, 3], 3),  # each is lost in the noise, but not both
        ((0.7, 0.7, 0.7, 0.7), [0, 1, 2, 3], 4),
        ((9, 9, -3, -3), [0, 1], 4),
    ],
)
def test_records_that_slow_a_simulated_model_are_found_with_few_compiles(costs, vetoed, most_compiles):
    races, compiled = [made_up_race(text, id=str(position)) for position, text in enumerate(TEXTS)], set()

    def compare(more, fewer):
        compiled.update((more, fewer))
        without, with_them = (100 + sum(c for i, c in enumerate(costs) if str(i) not in v) for v in (more, fewer))
        return with_them / without if with_them - without > 2 else None

    assert sorted(map(int, find_vetoes(races, compare, {"layer_norm"}))) == vetoed
    assert len(compiled) <= most_compiles


def product(a, b):
    return a @ b


@pytest.mark.slow
def test_tune_model_vetoes_a_record_for_the_model_that_it_slows(db, monkeypatch, capsys):
    text, inputs, bind = "matmul:m=16,n=8,k=8,layout=nn,dtype=float32", tensors((16, 8), (8, 8)), kernels.bind

    def bind_slowly(*arguments):
        call = bind(*arguments)
        return call and (lambda *given: time.sleep(0.02) or call(*given))

    def plant_instead_of_tuning(requests, **_):
        plant(db, *(request.workload.text for request in requests))
        return [tuner.lookup(text, db=db, device="cpu")]

    monkeypatch.setattr(kernels, "bind", bind_slowly)
    monkeypatch.setattr("tuner.compiler.model_tuning.tune", plant_instead_of_tuning)
    result = tuner.tune_model(product, inputs, db=db)
    assert list(result.vetoes) == [record.workload for record in result.records] == [text]
    assert result.speedup == 1
    assert str(result) in capsys.readouterr().err
    torch.compiler.reset()
    torch.compile(product, backend="tuner", options={"db": db})(*inputs)
    assert [(site.outcome, site.swapped) for site in tuner.explain_compile()] == [("vetoed", False)]


@pytest.mark.slow
def test_tune_model_gives_records_that_the_backend_finds(db, ray_session):
    inputs = tensors((16, 8), (8, 8))
    result = tuner.tune_model(product, inputs, trials=2, db=db)
    assert min(result.eager_us, result.inductor_us, result.tuned_us) > 0
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(product, backend="tuner", options={"db": db})(*inputs), product(*inputs))
    ((site,), (record,)) = tuner.explain_compile(), result.records
    assert site.workload == record.workload
    assert site.outcome == ("torch won" if record.template == "torch" else "vetoed" if result.vetoes else "hit")
