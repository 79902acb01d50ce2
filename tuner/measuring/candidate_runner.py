"""Runs untrusted candidates: every step is watched, and every failure becomes a Fault."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from tuner.backends import Timer, cache
from tuner.backends.cache import Binary
from tuner.checking.check import Check
from tuner.definitions import Call
from tuner.errors import BuildError
from tuner.measuring.journal import Journal
from tuner.measuring.preparing import DamagedOperandError, preparing
from tuner.measuring.requests import Fault
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.workload import Workload

T = TypeVar("T")
SETUP_TIMEOUT_S = 900  # for work that no candidate's timeout covers: references, checks and compilers
_LEAST_TIMEOUT_S, _TIMEOUT_IN_BASELINES = 10, 200


class CandidateError(Exception):
    def __init__(self, candidate: Candidate, status: str, log: str) -> None:
        self.candidate, self.fault = candidate, Fault(status, log)


def timeout_for(given_s: float | None, baseline_us: float | None) -> float:
    return given_s or max(_LEAST_TIMEOUT_S, _TIMEOUT_IN_BASELINES * (baseline_us or 0) / 1e6)


class CandidateRunner(ExitStack):
    """A runner serves one request, and unloads the modules of its candidates when it closes."""

    def __init__(self, timer: Timer, journal: Journal, timeout_s: float) -> None:
        super().__init__()
        self._timer, self._journal, self.timeout_s = timer, journal, timeout_s
        self._suspect: Candidate | None = None
        self.slowest_call_s = 0.0
        self.launch_resources: dict[Candidate, dict[str, int]] = {}

    def watched(self, suspect: Candidate | None, timeout_s: float, work: Callable[[], T]) -> T:
        """Runs the work under a watchdog. With no suspect, an exception passes through as the workload's failure."""
        self._suspect = suspect
        with self._journal.watch(suspect, timeout_s):
            try:
                result = work()
                self._timer.synchronize()
                return result
            except (Exception, SystemExit) as error:
                log = f"{type(error).__name__}: {error}\n{traceback.format_exc(-6)}"
                try:
                    self._timer.synchronize()
                except RuntimeError:  # a CUDA fault stays with the process
                    self._journal.die(log)
                if self._suspect is None:
                    raise
                if isinstance(error, DamagedOperandError):
                    raise CandidateError(self._suspect, "wrong", str(error)) from None
                if isinstance(error, BuildError):
                    raise CandidateError(self._suspect, "build_error", str(error)) from None
                raise CandidateError(self._suspect, "run_error", log) from None

    def take_turn(self, suspect: Candidate | None, work: Callable[[], T]) -> T:
        """Names another suspect within `watched`. A new watch for each sample would disturb the timing."""
        self._suspect = suspect
        self._journal.name(suspect)
        return work()

    def _load(self, binary: Binary) -> Any:
        module = cache.load(binary)
        self.callback(module.unload)
        return module

    def bind(self, workload: Workload, candidate: Candidate, binaries: Sequence[Binary], check: Check) -> Call:
        if (call := self.bind_if_taken(workload, candidate, binaries, check)) is None:
            raise CandidateError(candidate, "run_error", "the template refuses the workload's own strides")
        return call

    def bind_if_taken(
        self, workload: Workload, candidate: Candidate, binaries: Sequence[Binary], check: Check
    ) -> Call | None:
        implementation = registry.templates(workload.operator)[candidate.template].implementation()

        def bound() -> Call | None:
            modules = list(map(self._load, binaries))
            call = implementation.bind(modules, workload, candidate.schedule, self._timer.device, check.arguments)
            if shared_bytes := max((getattr(module, "dynamic_shared_bytes", 0) for module in modules), default=0):
                self.launch_resources.setdefault(candidate, {"dynamic_shared_bytes": shared_bytes})
            return call

        call = self.watched(candidate, SETUP_TIMEOUT_S, bound)
        if call is not None and getattr(implementation, "builds_on_first_call", False):
            with self._timer.unpinned():
                self.watched(candidate, max(self.timeout_s, 120), lambda: check.fault(preparing(call)))
        return call

    def verify(self, candidate: Candidate, call: Call, check: Check, where: str = "") -> None:
        """Only the call itself, with its preparations, counts against the timeout."""

        def watched_call(*arguments: Any) -> Any:
            start = time.perf_counter()
            outputs = self.watched(candidate, self.timeout_s, lambda: preparing(call)(*arguments))
            self.slowest_call_s = max(self.slowest_call_s, time.perf_counter() - start)
            return outputs

        if fault := check.fault(watched_call):
            raise CandidateError(candidate, "wrong", f"{where}: {fault}" if where else fault)
