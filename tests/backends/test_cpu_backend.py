"""The binary cache, and what the CPU back end knows of its host."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from doubling import KERNEL

from tuner.backends import cache, hardware
from tuner.backends.cpu import cgroups, compiler, peaks, team
from tuner.backends.cpu.hardware import caution, cpu_device, memory_bytes
from tuner.backends.discovery import kind_to_tune
from tuner.errors import BadInputError, TunerWarning
from tuner.source import Source


def planted_source():
    return Source.from_file(KERNEL, cpu_device().target, {"MODE": "fast"})


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".bin", lambda data: data[: len(data) // 2]),
        (".bin", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        (".json", lambda data: b""),
        (".json", lambda data: b"[1]"),
        (".json", lambda data: b"{}"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_built_again(suffix, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))
    monkeypatch.setattr("tuner.backends.cpu.compile_source", lambda source: (b"machine code", {"registers": 7}))
    source = planted_source()
    binary = cache.build(source)
    path = cache.store(binary)
    assert (cache.cached(source), cache.damaged()) == (binary, [])
    path.with_suffix(suffix).write_bytes(damage(path.with_suffix(suffix).read_bytes()))
    assert (cache.cached(source), cache.damaged()) == (None, [path])
    assert (cache.build(source), cache.cached(source), cache.damaged()) == (binary, binary, [])


def test_a_binary_is_not_taken_for_one_with_other_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path))
    binary = cache.build(source := planted_source())
    for changed in (
        partial(monkeypatch.setenv, "CC", "cc -ffast-math"),
        partial(monkeypatch.setattr, cache, "bytes_digest", str),
    ):
        changed()
        assert cache.cached(source) is None
        assert cache.build(source).name != binary.name


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(BadInputError, match=r"cannot write to the binary cache .* TUNER_CACHE"):
        cache.require_writable()


@pytest.mark.parametrize(
    "death", ["kill -9 $$", "echo cc: fatal error: Killed signal terminated program cc1 >&2; exit 1"]
)
def test_a_killed_compiler_is_no_build_error(death, monkeypatch):
    monkeypatch.setenv("CC", f"sh -c '{death}'")
    with pytest.raises(ChildProcessError, match="the compiler was killed"):
        compiler.compile_source(planted_source())


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/slurm/job/step",
            "slurm/job/memory.max": "4096",
            "slurm/job/step/memory.max": "max",
            "slurm/cpu.max": "150000 100000",
            "slurm/job/cpu.max": "max 100000",
        },
        {
            "membership": "4:memory:/slurm/job\n2:cpu,cpuacct:/hidden/by/the/container\n0::/",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/slurm/job/memory.limit_in_bytes": "4096",
            "cpu,cpuacct/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_nested_cgroups_hold(files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    assert (cgroups.cpu_quota(), cgroups.memory_limit_bytes()) == (None, None)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (memory_bytes(torch.device("cpu")), caution(cpu_device(2))) == (4096, None)
    assert "quota of 1.5 cores" in caution(cpu_device(8))


def test_a_compiler_that_a_pinned_worker_starts_may_use_every_core():
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(every)})
    try:
        with team.unpinned():
            assert os.sched_getaffinity(0) >= every
        assert os.sched_getaffinity(0) == {min(every)}
    finally:
        os.sched_setaffinity(0, every)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel keeps no such statistics")
def test_a_process_that_shares_our_core_is_seen_to_stall_us():
    every, threads = os.sched_getaffinity(0), team.Team(1)
    os.sched_setaffinity(0, {min(every)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            before_s = threads.stalled_s()
            assert any(threads.stalled_s() > before_s + 0.01 for _ in range(1_000_000))
        finally:
            rival.kill()
            os.sched_setaffinity(0, every)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs a compiler for every architecture")
@pytest.mark.parametrize("dot", peaks.DOTS, ids=lambda dot: dot.needs)
def test_the_peak_of_each_dot_product_compiles(dot, tmp_path):
    target = "neon" if "arch" in dot.assembly else "avx512" if "512" in dot.needs else "avx2"
    source = peaks.source(replace(cpu_device(), target=target), dot)
    (tmp_path / "peaks.c").write_text(source.files[0][1])
    machine = f"--target={'aarch64' if target == 'neon' else 'x86_64'}-linux-gnu"
    defines = [f"-D{name}={value}" for name, value in source.defines]
    flags = [flag for flag in compiler.flags(target) if flag != "-shared"]
    done = subprocess.run(["clang", machine, *flags, *defines, "-c", "peaks.c"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_peak_depends_on_the_type_and_a_stalled_one_is_unknown(monkeypatch):
    device = replace(cpu_device(1), l3_bytes=1 << 20)
    stalled = peaks.Peaks(device, iter(range(1000)).__next__)
    assert stalled.of(torch.float32) == (0, 0)
    monkeypatch.setattr(peaks.Peaks, "_calls_per_s", lambda self, call: call() or 1.0)
    measured = peaks.Peaks(replace(device, features=()), lambda: 0)
    wide, half, narrow = (measured.of(dtype)[0] for dtype in (torch.float32, torch.float16, torch.int8))
    assert (half / wide, narrow / wide) == (1, 2 if device.target.startswith("avx") else 1)


def test_a_gpu_that_is_present_but_unusable_is_named(monkeypatch):
    monkeypatch.setattr("tuner.backends.cuda.may_be_present", lambda: True)
    monkeypatch.setattr(hardware("cuda"), "why_unavailable", lambda: "torch sees no GPU")
    monkeypatch.setattr(hardware("cuda"), "why_unusable", lambda: "the driver is too old")
    with pytest.warns(TunerWarning, match="the driver is too old; tuning the cpu instead"):
        assert kind_to_tune() == "cpu"
