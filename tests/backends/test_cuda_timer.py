"""The GPU's timer, on a simulated clock."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from host.devices import H100
from host.simulated_stream import NEUTRAL_US, SimulatedStream

from tuner.backends.cuda import timer as cuda_timer
from tuner.errors import TunerError
from tuner.program import Program

SETS = [(0,), (1,), (2,)]


@pytest.fixture
def stream(monkeypatch):
    return SimulatedStream(monkeypatch)


@pytest.fixture
def timer(stream):
    return cuda_timer.CudaTimer(replace(H100, l2_bytes=64))


@pytest.mark.parametrize("kernel_us", [1, 3, 50, 5000])
def test_a_sample_is_long_enough_however_slow_the_host_is(stream, timer, kernel_us):
    sample = timer.sampler(lambda _: stream.kernel(kernel_us), SETS)
    assert sample() == pytest.approx(kernel_us)
    assert 200 <= sum(stream.replayed) <= 200 + len(SETS) * kernel_us
    assert len(stream.replayed) % len(SETS) == 0


def test_contenders_make_the_same_number_of_calls(stream, timer):
    calls = {kernel_us: lambda _, kernel_us=kernel_us: stream.kernel(kernel_us) for kernel_us in (4, 40)}
    launches = max(timer.calibrate(call, SETS) for call in calls.values())
    for kernel_us, call in calls.items():
        assert timer.sampler(call, SETS, racing=True, launches=launches)() == pytest.approx(kernel_us)
        assert stream.replayed == [kernel_us, NEUTRAL_US] * 51


def test_all_contenders_subtract_one_estimate_of_the_neutral_kernel(stream, timer):
    stream.neutral_drift_us = 0.1
    for kernel_us in (4, 5):
        sample_us = timer.sampler(lambda _, kernel_us=kernel_us: stream.kernel(kernel_us), SETS, racing=True)()
        assert sum(stream.replayed[:2]) - sample_us == pytest.approx(NEUTRAL_US)


@pytest.mark.parametrize("racing", [False, True])
def test_in_a_race_no_call_overlaps_the_neutral_kernel(stream, timer, racing):
    timer.sampler(lambda _: stream.kernel(4), SETS, racing=racing, launches=6)
    assert stream.overlap_allowed == [not racing] * 6


@pytest.mark.parametrize("kernel_us", [2, 3000])
def test_a_function_that_synchronizes_is_timed_without_a_graph(stream, timer, kernel_us):
    def waiting(_):
        stream.kernel(kernel_us)
        torch.cuda.synchronize()

    assert timer.sampler(waiting, SETS, racing=True)() >= kernel_us
    assert not stream.overlap_allowed
    assert timer.sampler(lambda _: stream.kernel(7), SETS)() == pytest.approx(7)


def test_a_program_is_captured_without_asking_whether_it_waits(stream, timer, monkeypatch):
    monkeypatch.setattr(cuda_timer, "_waits_for_device", None)
    assert timer.sampler(Mock(Program, side_effect=lambda _: stream.kernel(3)), SETS)() == pytest.approx(3)


def test_one_pause_of_the_host_is_not_taken_for_waiting(stream, timer):
    pauses_us = iter([0, 0, 50_000])

    def call(_):
        stream.host_us += next(pauses_us, 0)
        stream.kernel(2)

    assert timer.sampler(call, SETS)() == pytest.approx(2)


def test_a_failed_capture_does_not_spoil_later_schedules(stream, timer):
    with pytest.raises(RuntimeError, match="capture"):
        timer.sampler(lambda _: stream.forbidden_in_a_capture(), SETS)
    assert timer.sampler(lambda _: stream.kernel(7), SETS)() == pytest.approx(7)


def test_the_peak_follows_the_type_and_tf32(stream, timer, monkeypatch):
    settings = SimpleNamespace(fp32_precision="ieee")
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    monkeypatch.setattr(cuda_timer, "_PEAK_SIZE", 32)
    monkeypatch.setattr(torch, "mm", lambda a, b: stream.kernel(1e5 if settings.fp32_precision == "tf32" else 8e5))
    monkeypatch.setattr("tuner.backends.cuda.timer.int_mm", lambda a, b: stream.kernel(0.5e5))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: stream.kernel(100))
    plain = timer.peaks(torch.float32)[0]
    with monkeypatch.context() as patch:
        patch.setattr(settings, "fp32_precision", "tf32")
        assert timer.peaks(torch.float32)[0] == pytest.approx(8 * plain, rel=0.01)
    assert timer.peaks(torch.float32)[0] == plain
    assert timer.peaks(torch.int8)[0] == pytest.approx(16 * plain, rel=0.01)
    monkeypatch.setattr(torch, "mm", Mock(side_effect=NotImplementedError))
    assert timer.peaks(torch.int32) == (0, pytest.approx(timer.peaks(torch.float32)[1]))


@pytest.mark.parametrize(
    ("mode", "error", "message"), [(3, TunerError, "exclusive-process"), (0, RuntimeError, "busy")]
)
def test_exclusive_process_mode_is_named(stream, monkeypatch, mode, error, message):
    def busy(*sizes, device):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch, "zeros", busy)
    monkeypatch.setattr(
        "tuner.backends.cuda.context.device_attribute", lambda index, name: {"COMPUTE_MODE": mode}[name]
    )
    with pytest.raises(error, match=message):
        cuda_timer.CudaTimer(H100)
