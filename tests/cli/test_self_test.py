"""`tuner doctor --self-test`."""

import json
import os
import signal

import pytest
import torch
from host.devices import H100

from tuner.backends import hardware
from tuner.backends.cpu.hardware import cpu_device
from tuner.cli import self_test
from tuner.cli.main import run

pytestmark = pytest.mark.slow


def test_every_template_has_a_workload():
    for device in (H100, cpu_device()):
        assert [template.name for template, workload in self_test.cases(device).items() if not workload] == []


def test_every_template_of_this_device_is_built_checked_and_timed(capsys):
    assert run(["doctor", "--self-test", "--json"]) == 0
    findings = {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)}
    matmul = findings["portable_matmul" if torch.cuda.is_available() else "cpu_tiled (matmul)"]
    assert matmul["status"] == "ok" and "µs for matmul:" in matmul["detail"]
    assert {"system", "torch"} <= findings.keys()


def crash_on_softmax(template_name, workload_text, device):
    if workload_text.startswith("softmax"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "ok", "ran"


def test_a_crash_costs_one_template(monkeypatch):
    """Forked children start at once, and these run no kernel."""
    monkeypatch.setattr(self_test, "_start_child", lambda: self_test.ProcessPoolExecutor(1))
    monkeypatch.setattr(self_test, "_run_in_child", crash_on_softmax)
    outcomes = list(self_test.self_test(H100))
    assert [outcome.template for outcome in outcomes if outcome.status != "ok"] == ["cuda_rows (softmax)"]


def test_a_wrong_result_is_reported_with_its_schedule(monkeypatch):
    devices = hardware("cpu")
    device = devices.describe(devices.torch_devices()[0], torch.get_num_threads())
    template, workload = next(case for case in self_test.cases(device).items() if case[0].operator == "softmax")
    monkeypatch.setattr(template.implementation(), "bind", lambda *_: lambda x: [torch.zeros_like(x)])
    status, detail = self_test._measure(template, workload, devices.timer(device))
    assert status == "problem" and detail.startswith(f"{workload} with ") and "is wrong in" in detail
