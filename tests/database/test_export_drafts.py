"""An export that is killed leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time

import pytest
from database_samples import race

from tuner.database.exporting import export

KILLED_HALFWAY = """
import os, signal, sys
from pathlib import Path
from tuner.database.exporting import export
from tuner.database.rows import Run

def rows():
    yield Run(command="tune")
    os.killpg(0, signal.SIGKILL)

export(rows(), Path(sys.argv[1]), Path("absent.db"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all.jsonl", "ship.db"])
def test_a_killed_export_leaves_no_draft(tmp_path, name):
    done = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, tmp_path / name], start_new_session=True, check=False)
    deadline = time.monotonic() + 60
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (done.returncode, list(tmp_path.iterdir())) == (-signal.SIGKILL, [])


def test_an_export_removes_old_drafts_and_leaves_those_in_use(db, tmp_path):
    for name in (".tuner-draft-old", ".tuner-draft-new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows").touch()
    os.utime(tmp_path / ".tuner-draft-old", (0, 0))
    export([race(8)], tmp_path / "all.jsonl", db)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".tuner-draft-new", "all.jsonl"]
