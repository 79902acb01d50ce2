"""What a search came to, in the words that `explain` and the report share."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tuner.backends import backend
from tuner.backends.device import Device
from tuner.database.records import state_of
from tuner.database.rows import Race, Verdict
from tuner.report.searches import Search
from tuner.runtime.finalists import in_graph
from tuner.support.units import format_us
from tuner.terminal.tables import schedule_words
from tuner.workloads import registry


@dataclass(frozen=True)
class Limits:
    """How much of the device's measured limits the winner reaches."""

    compute_share: float
    bandwidth_share: float
    bound: str  # compute or bandwidth, whichever is nearer
    floor_us: float  # the time at that limit


@dataclass(frozen=True)
class Finding:
    outcome: str  # won, baseline, pinned, withdrawn, stale, forgotten, failed, unfinished, missed or untuned
    headline: str
    remarks: list[str]
    command: str  # makes or renews the record; empty where none is needed, or no command can


def winner_us(race: Race) -> float:
    return race.own_us if race.served else race.baseline_us


def beat_baseline(race: Race) -> bool:
    """A schedule can be the winner without beating the baseline: it may be pinned, or an own kernel's default."""
    return race.served and race.speedup_low > 1


def limits_of(race: Race) -> Limits | None:
    """Returns None where the work or the device's limits are unknown, as for an own kernel."""
    if not (race.flops and race.peak_flops_per_s and race.peak_bytes_per_s):
        return None
    compute_us, bandwidth_us = 1e6 * race.flops / race.peak_flops_per_s, 1e6 * race.bytes_moved / race.peak_bytes_per_s
    bound = "compute" if compute_us >= bandwidth_us else "bandwidth"
    return Limits(compute_us / winner_us(race), bandwidth_us / winner_us(race), bound, max(compute_us, bandwidth_us))


def limits_sentence(race: Race, limits: Limits) -> str:
    gain = winner_us(race) / limits.floor_us
    if gain > 1:
        return f"At the {limits.bound} limit it would take {format_us(limits.floor_us)}: at most {gain:.2f}× is left."
    cause = ", as data that stays in a cache can" if limits.bound == "bandwidth" else ""
    return f"It passes the measured {limits.bound} limit{cause}."


def resource_words(resources: Mapping[str, int]) -> str:
    """Zeros are left out, except the spills that a reader looks for."""
    return ", ".join(
        f"{count:,} {name.replace('_', ' ')}" for name, count in resources.items() if count or name == "spill_bytes"
    )


def is_installed(workload: str) -> bool:
    """An own kernel is not installed: only its own program can rebuild it."""
    return workload.partition(":")[0] in registry.operators()


def device_words(device: Device | None) -> list[str]:
    """The options that make a job measure on this device."""
    if device is None:
        return []
    return ["--device", device.kind, *(["--threads", str(device.cores)] * backend(device.kind).USES_HOST_CORES)]


def tune_command(workload: str, device: Device | None) -> str:
    return shlex.join(["tuner", "tune", workload, *device_words(device)]) if is_installed(workload) else ""


def race_outcome(race: Race) -> str:
    if race.withdrawn:
        return "withdrawn"
    if race.pinned:
        return "pinned"
    return "won" if beat_baseline(race) else "baseline"


def schedule_title(race: Race) -> str:
    titles = {"withdrawn": "Withdrawn schedule", "pinned": "Pinned schedule", "won": "Winning schedule"}
    return titles.get(race_outcome(race), "Best schedule")


def _why_kept(race: Race) -> str:
    if race.speedup_high < 1:
        return "is slower"
    return "is not trusted, since its race was disturbed" if race.disturbed else "does not win beyond the noise"


def race_headline(race: Race) -> str:
    own, baseline = format_us(race.own_us), format_us(race.baseline_us)
    ratio = race.baseline_us / race.own_us
    evidence = f"{ratio:.2f}× as fast (99% interval {race.speedup_low:.2f}× to {race.speedup_high:.2f}×)"
    if race.withdrawn:
        fault = "a later check found its results wrong" if race.withdrawn == "wrong" else "it crashed in a later check"
        return f"The {race.template} schedule was withdrawn, because {fault}. {race.winner} is served in its place."
    if race.baseline == "none":
        return f"The best {race.template} schedule takes {own}, and had no baseline to race."
    if race.pinned:
        return f"A {race.template} schedule is pinned: {own} against {baseline} for {race.baseline}, {evidence}."
    if beat_baseline(race):
        return f"{race.template} won: {own} against {baseline} for {race.baseline}, {evidence}."
    return (
        f"The baseline is kept: {race.baseline} takes {baseline}. "
        f"The best {race.template} schedule {_why_kept(race)}: {own}, {evidence}."
    )


def _verdict_remark(verdict: Verdict) -> str:
    if verdict.vetoed:
        return f"Not used in compiled graph {verdict.graph[:12]}: {verdict.reason}"
    kernel = f"{verdict.template} ({schedule_words(verdict.schedule)})"
    return f"Compiled graph {verdict.graph[:12]} runs {kernel}: {verdict.reason}"


def is_clock_note(note: str) -> bool:
    """Every race on a GPU has one. A clock that moved also marks the race as disturbed."""
    return note.startswith("clock ")


def _race_remarks(search: Search, race: Race) -> list[str]:
    remarks = [f"Note: {note}." for note in race.remarks if race.disturbed or not is_clock_note(note)]
    if race.provisional and not race.withdrawn:
        remarks.insert(0, "The record is provisional: the next job on this workload will race it again.")
    if race_outcome(race) == "pinned":
        remarks.append(f"`tuner forget {shlex.quote(race.workload)}` undoes the pin.")
    if race.served and not race.wins_eagerly:
        costs = f"{format_us(race.host_us)} a call, against {format_us(race.baseline_host_us)}"
        remarks.append(f"Eager calls keep the baseline, because the host's cost ({costs}) cancels the gain.")
    return remarks + list(map(_verdict_remark, search.verdicts))


def _graph_remarks(race: Race, device: Device | None) -> list[str]:
    """On a GPU, a graph goes by the finalists' times in a chain, and so may not run the race's winner."""
    if device is None or not is_installed(race.workload):
        return []
    chained = in_graph(race, None, backend(device.kind).FOREIGN_KERNEL_US)
    if not chained.served or (race.served and chained.candidate == race.candidate):
        return []
    why = "it is the fastest in a chain of our kernels" if race.served else "torch's kernel would break their chain"
    return [f"Compiled graphs run {chained.template} ({schedule_words(chained.schedule)}) instead, because {why}."]


def _without_record(search: Search) -> tuple[str, str]:
    tried = len(search.attempts)
    if search.forget:
        return "forgotten", f"No record: it was undone with `tuner forget` on {search.forget.created_at[:10]}."
    if search.failure:
        return "failed", f"No record: {search.failure.rstrip('.')}."
    if search.is_history and not search.missed_calls:
        return "untuned", f"No record: its trials ({tried:,}) are of earlier kernels, and only seed a new search."
    if any(attempt.status == "ok" for attempt in search.attempts):
        return "unfinished", f"No record yet: the job is still running, or stopped before its race. Trials: {tried:,}."
    if tried:
        return "failed", f"No record: every trial failed ({tried:,} in all)."
    return "missed" if search.missed_calls else "untuned", "No record: the workload has not been tuned."


def finding_of(search: Search, device: Device | None) -> Finding:
    missed = [f"Compiled graphs left {search.missed_calls:,} of its calls to torch."] if search.missed_calls else []
    race = search.race
    retune = tune_command(search.workload, device)
    if race is None:
        remarks = missed if retune else ["It is no installed operator: tune an own kernel with its `tune` method."]
        return Finding(*_without_record(search), remarks, retune)

    outcome, headline, remarks = race_outcome(race), race_headline(race), _race_remarks(search, race)
    state, renew = state_of(race), shlex.join(["tuner", "revalidate", search.workload])
    if state == "stale":
        stale = f"The record is stale and is not served: {race.template} has changed or gone since it was measured."
        return Finding("stale", stale, [f"At that time: {headline}", *missed, *remarks], renew)
    remarks += _graph_remarks(race, device)
    if state == "aged":
        aged = f"The record is aged: it was timed with {race.toolchain}, and this machine's tools or method differ."
        remarks.insert(0, f"{aged} It is served all the same." if race.served else aged)
    if race.withdrawn or race.provisional:
        return Finding(outcome, headline, remarks, retune)
    return Finding(outcome, headline, remarks, renew if state == "aged" else "")
