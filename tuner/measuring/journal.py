"""The journal from which a dead worker's crash report is read.

A crash or a hang ends the process, so before each risky step the worker names the suspect in a file, and sends its
stderr there. Its successor reads the file. A death that left no sign of a fault came from outside.
"""

import faulthandler
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tuner.space import Candidate
from tuner.support.files import stderr_to

_DEVICE_FAULT = "Device fault:"
_SUSPECT = re.compile(r"\nSuspect: (.*)\n")
_LOG_CHARACTERS = 6000


@dataclass(frozen=True)
class CrashReport:
    suspect: Candidate | None = None
    status: str | None = None  # crashed or timeout; None for a death from outside
    log: str = ""


class Journal:
    def __init__(self, token: str) -> None:
        self._path = Path(tempfile.gettempdir()) / f"schedule-tuner-{token}.journal"

    @contextmanager
    def watch(self, suspect: Candidate | None, timeout_s: float) -> Iterator[None]:
        """Ends the process if the block outlasts the timeout, even in C code that holds the GIL."""
        with stderr_to(self._path):
            self.name(suspect)
            faulthandler.enable(2, all_threads=False)
            faulthandler.dump_traceback_later(timeout_s, exit=True, file=2)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
                self._path.unlink(missing_ok=True)

    def name(self, suspect: Candidate | None) -> None:
        """Names a suspect within `watch`. The last one that was named takes the blame."""
        named = (suspect.template, dict(suspect.schedule)) if suspect else None
        os.write(2, f"\nSuspect: {json.dumps(named)}\n".encode())

    def die(self, log: str) -> NoReturn:
        """Ends the process within `watch`, after a fault that leaves it unable to use its device."""
        os.write(2, f"{_DEVICE_FAULT} {log}".encode())
        os._exit(1)

    def crash_report(self) -> CrashReport:
        if not self._path.exists():
            return CrashReport()
        text = self._path.read_text(errors="replace")
        self._path.unlink()
        named, log = json.loads(["null", *_SUSPECT.findall(text)][-1]), _SUSPECT.sub("", text)
        suspect = Candidate(*named) if named else None
        if timeout := re.search(r"Timeout \((.+)\)!", log):
            return CrashReport(suspect, "timeout", f"still running after {timeout[1]} (h:mm:ss)")
        if fatal := re.search(f"(Fatal Python error:|{_DEVICE_FAULT}) (.*)", log):
            return CrashReport(suspect, "crashed", f"{fatal[2]}\n{log[-_LOG_CHARACTERS:]}")
        return CrashReport(suspect, None, log[-_LOG_CHARACTERS:])
