"""What a model's workloads get today, by the policy that serves its graphs. Its row says what they got at the time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tuner.backends.device import Device
from tuner.database.rows import LEFT_TO_TORCH, ModelOperator, ModelResult, Race, Verdict
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.findings import finding_of, race_headline
from tuner.report.searches import Search
from tuner.runtime.catalog import Catalog
from tuner.runtime.policy import Outcome, Policy, Resolution, choices_of, for_site
from tuner.space import Candidate
from tuner.workloads.workload import parse_workload

SERVED = (Outcome.HIT, Outcome.BORROWED)
PROVISIONAL = "Its race was disturbed or cut short: tune it again when the machine is quiet."


@dataclass(frozen=True)
class Service:
    outcome: str  # as in explain_compile; or withdrawn, forgotten or left to torch
    reason: str | None
    race: Race | None = None  # the one that decides, as it was measured; it may be of another size
    candidate: Candidate | None = None  # the finalist that runs, if ours does

    @property
    def is_served(self) -> bool:
        return self.outcome in SERVED

    @property
    def is_provisional(self) -> bool:
        return bool(self.race and self.race.provisional and self.outcome not in ("withdrawn", Outcome.STALE))

    def times_us(self) -> tuple[float, float | None]:
        """Of what runs there: alone, and after itself if that was measured. There must be a race."""
        assert self.race
        if self.candidate is None:
            return self.race.baseline_us, None
        entries = (x for x in self.race.finalists if Candidate(x["template"], x["schedule"]) == self.candidate)
        entry = next(entries, None)
        return (entry["time_us"], entry.get("chained_us")) if entry else (self.race.own_us, None)


class _OpenRecords(Catalog):
    """Reads the report's own connection, so that both see one state of the file."""

    def __init__(self, database: Database) -> None:
        super().__init__(database.path)
        self._database = database

    def opened(self, missing_ok: bool = False) -> AbstractContextManager[Database]:  # type: ignore[override]
        return nullcontext(self._database)


class Serving:
    """For one model. `searches` are by workload and device."""

    def __init__(self, database: Database, model: ModelResult, searches: Mapping[tuple[str, str], Search]) -> None:
        self.model, self._searches, self._records = model, searches, _OpenRecords(database)
        self.device: Device | None = self._records.devices.get(model.device)
        # A row of an earlier release names no graphs, but says which of its workloads were vetoed.
        vetoed = {row["workload"] for row in model.operators if row["outcome"] == Outcome.VETOED and not model.graphs}
        verdicts = [x for x in database.rows(Verdict) if x.graph in model.graphs or (x.vetoed and x.workload in vetoed)]
        self._reasons = {verdict.race: verdict.reason for verdict in verdicts}
        policy = Policy(database.path, borrow=bool(model.options.get("borrow", True)), records=self._records)
        self._policy = policy.for_graph(choices_of(verdicts))
        self.services = list(map(self._service, model.operators))  # one for each of the model's operators

    def search(self, workload: str) -> Search:
        return self._searches.get((workload, self.model.device)) or Search(workload, self.model.device)

    def _service(self, row: ModelOperator) -> Service:
        """A workload that cannot be judged here, as one of an operator that is not installed, stays as it was."""
        stored = Service(row["outcome"], row["reason"])
        if not (row["workload"] and self.device) or row["outcome"] == LEFT_TO_TORCH:
            return stored
        try:
            found = for_site(self._policy.judge, parse_workload(row["workload"]), self.device)
        except BadInputError:
            return stored
        if found.outcome == Outcome.DISABLED:
            return Service(found.outcome, "TUNER_DISABLE switches it off.")
        if found.outcome == Outcome.STALE:
            return Service(found.outcome, "Its kernel has changed since it was measured, so torch runs it.", found.race)
        if found.race:
            return self._by_record(row["workload"], found.race, found)
        search = self.search(row["workload"])
        return Service("forgotten" if search.forget else found.outcome, finding_of(search, self.device).headline)

    def _by_record(self, workload: str, in_graph: Race, found: Resolution) -> Service:
        """The policy's race has the times that a graph expects, and the stored one those that were measured."""
        race = self._records.race(in_graph.workload, self.model.device) or in_graph
        reasons = [f"The record of {race.workload} decides."] if race.workload != workload else []
        if found.outcome == Outcome.TORCH_WON:
            is_doubtful = race.disturbed and not race.withdrawn  # its times would mislead
            reasons.append("No schedule won clearly." if is_doubtful else race_headline(race))
        elif verdict := self._reasons.get(race.id):
            reasons.append(f"When it was timed whole, {verdict}.")
        elif found.template and not race.served:
            reasons.append("It did not win alone, but it keeps the chain of our kernels whole.")
        outcome = "withdrawn" if race.withdrawn else found.outcome
        if race.provisional and not race.withdrawn:
            reasons.append(PROVISIONAL)
        return Service(outcome, " ".join(reasons) or None, race, in_graph.candidate if found.template else None)
