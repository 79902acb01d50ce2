"""Living beside the torch that is installed: its CUDA release, its driver, and its use of the card's memory."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from tuner.backends.cuda import compiler, hardware, toolkit
from tuner.errors import MissingToolchainError

ROOT = Path(__file__).parents[2]
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.mark.parametrize("bindings", ["12.9.4", "13.0.3"])
def test_our_requirements_leave_torchs_cuda_packages_alone(bindings):
    """These are the oldest bindings that torch's CUDA 12 and CUDA 13 builds accept."""
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (only,) = (each for each in required if each.name.startswith(("cuda", "nvidia", "triton")))
    assert only.name == "cuda-bindings" and bindings in only.specifier


@pytest.mark.parametrize(("major", "wheel"), [(12, "nvidia-cuda-nvrtc-cu12"), (13, "nvidia-cuda-nvrtc")])
def test_a_missing_compiler_names_the_wheel_for_this_torch(monkeypatch, major, wheel):
    monkeypatch.setattr(toolkit, "torch_cuda_major", lambda: major)
    monkeypatch.setattr(toolkit, "nvrtc_libraries", lambda: ["libnvrtc.so.0"])
    with pytest.raises(MissingToolchainError, match=f"`pip install {wheel}`"):
        compiler.nvrtc_version.__wrapped__()


def test_the_cuda_release_is_read_as_torch_gives_it():
    assert toolkit.torch_cuda_major() == (int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None)


@pytest.mark.slow
def test_every_template_builds_under_the_nvrtc_of_a_cuda_12_torch(monkeypatch):
    monkeypatch.setattr(toolkit, "torch_cuda_major", lambda: 12)
    if not toolkit.nvrtc_wheel():
        pytest.skip("needs nvidia-cuda-nvrtc-cu12")
    options = ["suite:self-test", "--cuda=12", "--defaults", "--sample=1", "--targets=sm_90", "--json"]
    options += ["--only", "hopper", "portable", "cuda", "streaming"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/compile_all.py", *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    rows = json.loads(done.stdout)
    assert len(rows) == 12 and all(row["compiler"].startswith("NVRTC 12.") and row["binaries"] for row in rows)


@pytest.fixture
def stranded_gpu(monkeypatch, tmp_path):
    """A card that the driver lists, and on which CUDA cannot start."""

    def start(*_):
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, value in {"is_available": lambda: False, "device_count": lambda: 1}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("init", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, start)


def test_a_gpu_with_too_old_a_driver_is_reported(stranded_gpu):
    assert "CUDA 13.0 cannot start (The NVIDIA driver on your system is too old" in hardware.why_unusable()
    assert hardware.why_unavailable() == hardware.why_unusable() and not hardware.torch_devices()


def test_doctor_reports_such_a_gpu(stranded_gpu, capsys):
    from tuner.cli.main import run

    run(["doctor", "--json"])
    findings = {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)}
    assert findings["cuda"]["status"] == "problem" and "too old" in findings["cuda"]["detail"]


def test_a_gpu_beside_a_cpu_build_is_reported_unless_it_is_hidden(stranded_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert hardware.why_unusable() is None
    (tmp_path / "nvidia0").touch()
    assert "no CUDA support" in hardware.why_unusable()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.why_unusable() is None


@pytest.mark.parametrize(("has_context", "expected"), [(True, 20 + 50 - 45), (False, 80)])
def test_memory_is_what_the_model_leaves_free(monkeypatch, has_context, expected):
    def free_and_total(index):
        assert has_context, "asking would take a context, and lock workers out of an exclusive-process card"
        return 20, 80

    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: has_context, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=80))
    monkeypatch.setattr(torch.cuda, "mem_get_info", free_and_total)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 50)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index: 45)
    assert hardware.memory_bytes(torch.device("cuda", 0)) == expected
