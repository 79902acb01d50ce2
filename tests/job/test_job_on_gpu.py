"""The engine on a real GPU: graph timing, and faults that poison or block a CUDA context."""

import pytest
import torch

import tuner
from tuner.database.rows import Trial
from tuner.database.store import Database

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("ray_session")]

FAULTY = """
extern "C" __global__ void twice(const float* x, float* y) {
  if (MODE == 1) *(volatile float*)8 = 1;
  while (MODE == 2 && *(volatile const float*)x == x[0]) {}
  y[threadIdx.x] = 2 * x[threadIdx.x];
}
"""


def statuses(db):
    with Database.read(db) as database:
        return [trial.status for trial in database.rows(Trial)]


def test_a_matmul_is_tuned_on_every_gpu_model(db):
    records = tuner.tune("matmul:m=512,n=1024,k=768", trials=12, device="cuda", db=db)
    assert len(records) == len({torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())})
    assert set(statuses(db)) == {"ok"}
    assert all(record.speedup_low <= record.baseline_us / record.own_us <= record.speedup_high for record in records)


def test_an_illegal_access_and_a_hang_each_cost_one_trial(db):
    kernel = tuner.Kernel.from_text(FAULTY, "twice")

    @tuner.tunable({"mode": [0, 1, 2, 3]}, reference=lambda x: 2 * x, sources=[kernel])
    def twice(x, *, mode):
        y = torch.empty_like(x)
        kernel[1, len(x)](x, y, mode=mode)
        return y

    record = twice.tune(torch.randn(256, device="cuda"), sampler="exhaustive", timeout="3s", db=db)
    assert sorted(statuses(db)) == ["crashed", "ok", "ok", "timeout"]
    assert record.schedule["mode"] in (0, 3)
