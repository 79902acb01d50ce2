"""What a worker does with a request, run in this process."""

import pytest
import torch
from doubling import Doubling, doubling

from tuner.backends import cache
from tuner.definitions import Preparation
from tuner.measuring.device_runner import DeviceRunner
from tuner.measuring.journal import Journal
from tuner.measuring.requests import Entry, RaceRequest, TrialRequest
from tuner.space import Candidate


@pytest.fixture(scope="module")
def runner():
    with torch.no_grad():
        yield DeviceRunner(Journal("test"), "cpu", torch.get_num_threads(), None, None)


def entry(runner, workload, mode):
    sources = workload.operator.templates[0].implementation().sources(workload, {"mode": mode}, runner.device)
    return Entry(Candidate("planted", {"mode": mode}), list(map(cache.build, sources)))


def test_constants_are_prepared_outside_the_timed_calls_of_candidates_and_baselines(runner, monkeypatch):
    packs, calls = [], []

    def packed_baseline(doubled):
        calls.append(1)
        return [doubled.clone()]

    packed_baseline.preparations = [Preparation(0, "doubled", lambda x: packs.append(1) or 2 * x)]
    monkeypatch.setattr(Doubling, "baselines", lambda *_: {"packed": packed_baseline}, raising=False)
    monkeypatch.setattr(Doubling, "gains_from_inductor", lambda *_: True, raising=False)
    workload = doubling("fast", "spoils_input", frozen=True)

    def trial(mode):
        return runner.perform(TrialRequest(workload.text, entry(runner, workload, mode), None), workload).outcome

    assert trial("fast") > 0
    assert (trial("spoils_input").status, "prepared operand" in trial("spoils_input").log) == ("wrong", True)
    race = runner.perform(RaceRequest(workload.text, [entry(runner, workload, "fast")], 0.01, True), workload)
    assert (race.rejected, race.figures.baseline) == ({}, "packed")
    assert len(packs) == 1 + 8 < len(calls)  # one for the check, and one for each rotating set
