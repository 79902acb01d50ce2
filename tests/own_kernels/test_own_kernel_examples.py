"""The examples of own kernels and of an added operator, as far as this machine can run them."""

import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from host.devices import A100
from host.harness import load_on_host
from host.mock_driver import mock_driver

import tuner
from tuner.backends.cache import build
from tuner.own_kernels import compiled

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["stencil", pytest.param("reduction", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_an_example_tunes_and_then_matches_torch(db, ray_session, monkeypatch, capsys, name):
    monkeypatch.setenv("TUNER_DB", str(db))
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "×" in capsys.readouterr().out


@pytest.mark.slow
def test_the_cuda_example_compiles_without_spills():
    example = runpy.run_path(str(EXAMPLES / "reduction.py"))
    for threads, unroll in ((64, 16), (1024, 8)):
        assert (
            build(example["kernel"].source({"threads": threads, "unroll": unroll}, "sm_80")).resources["spill_bytes"]
            == 0
        )


@pytest.mark.slow
def test_a_cuda_kernel_is_launched_with_its_grid_and_its_scalars(monkeypatch):
    text = """extern "C" __global__ void fill(float value, float* out, long long n) {
      const int at = blockIdx.x * WIDTH + threadIdx.x;
      if (at < n) out[at] = value;
    }"""
    kernel, out = tuner.Kernel.from_text(text, "fill"), torch.zeros(70)
    with pytest.raises(tuner.BadInputError, match="tensor on cpu"):
        kernel[3, 32](1, out, 70, width=32)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(compiled, "device_at", lambda torch_device: A100)
    monkeypatch.setattr(compiled, "load_source", lambda source, torch_device: load_on_host(source))
    with mock_driver(A100):
        kernel[3, 32](1, out, 69, width=32)
        kernel[(2, 1), 32](2.5, out, 69, width=32)
    assert out.tolist() == [2.5] * 64 + [1] * 5 + [0]


@pytest.mark.slow
def test_an_operator_from_another_package_is_tuned_and_served(db, tmp_path):
    package = EXAMPLES / "added_operator"
    declared = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"]["tuner.operators"]
    (installed := tmp_path / "tuner_transpose-0.1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: tuner-transpose\nVersion: 0.1.0\n")
    (installed / "entry_points.txt").write_text(f"[tuner.operators]\ntranspose = {declared['transpose']}\n")
    script = """
import torch, tuner
(record,) = tuner.tune(["transpose:rows=300,cols=200"], trials=2, device="cpu")
x = torch.randn(300, 200)
assert record.trials == 2 and torch.equal(tuner.ops.transpose(x), x.T)
import tuner.runtime.library
assert torch.equal(torch.ops.tuner.transpose(x)[0], x.T)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (package, tmp_path))), "TUNER_DB": str(db)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
