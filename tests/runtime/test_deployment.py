import os
import stat
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from database_samples import A100, make_database, race
from support import made_up_race, plant, tuner_command

import tuner
from tuner.backends.cache import cached
from tuner.backends.cpu.hardware import cpu_device
from tuner.program import executor
from tuner.runtime.chain import extension_source
from tuner.workloads.applicability import usable_templates
from tuner.workloads.workload import parse_workload

MATMUL = "matmul:m=24,n=40,k=56"
NOBODY = 65534
# The user changes after the imports, since the interpreter itself may lie in a folder that only root can read.
CONTAINER = f"""
import encodings.utf_8_sig, os, torch, tuner.backends.cpu, tuner.runtime.eager
from tuner.runtime import kernels

a, b = torch.randn(24, 56), torch.randn(40, 56).T
matmul = tuner.ops.matmul
if os.geteuid() == 0:
    os.setgroups([])
    os.setgid({NOBODY})
    os.setuid({NOBODY})
assert not os.access(".", os.W_OK)
calls, bind = [], kernels.bind
kernels.bind = lambda *arguments: calls.append(bind(*arguments)) or calls[-1]
assert torch.allclose(matmul(a, b), a @ b, atol=1e-4)
assert calls and all(calls)
"""


def build(db, folder, *arguments):
    done = tuner_command("build", *arguments, "--db", db, "-o", folder, "--json")
    return done.status, [(item["status"], item["reason"]) for item in done.json()]


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() == 0 and not all(folder.stat().st_mode & stat.S_IXOTH for folder in Path(tuner.__file__).parents),
    reason="only root can read the package",
)
def test_a_snapshot_and_a_moved_cache_serve_an_ordinary_user_with_no_compiler(db, tmp_path):
    plant(db, MATMUL)
    with tempfile.TemporaryDirectory() as name:
        image = Path(name)
        assert tuner_command("export", image / "tuning.db", "--db", db).status == 0
        assert build(image / "tuning.db", image / "built") == (0, [("built", "")])
        (image / "built").rename(image / "moved")
        for path in (image, *image.rglob("*")):
            path.chmod(0o555)
        settings = {"TUNER_DB": "tuning.db", "TUNER_CACHE": "moved", "TUNER_STRICT": "1", "CC": "no-such-compiler"}
        done = subprocess.run(
            [sys.executable, "-c", CONTAINER], cwd=image, env=os.environ | settings, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "device"), [(MATMUL, replace(cpu_device(), target="generic")), ("softmax:rows=8,cols=64", A100)]
)
def test_binaries_are_built_for_a_device_that_is_not_here(db, tmp_path, monkeypatch, text, device):
    (planted,) = plant(db, text, device=device)
    assert build(db, tmp_path / "binaries") == (0, [("built", "")])
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "binaries"))
    workload = parse_workload(planted.workload)
    sources = usable_templates(workload, device)[0].implementation().sources(workload, planted.schedule, device)
    assert sources
    assert all(map(cached, sources))


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        ({"won": False}, (0, "skipped"), ""),
        ({"source_hash": "older"}, (1, "failed"), "revalidate"),
        ({"schedule": {"tile": "8 -include other.h"}}, (1, "failed"), "not in the template's space"),
    ],
)
def test_only_a_current_winner_with_a_legal_schedule_is_compiled(db, tmp_path, changes, outcome, reason):
    plant(db, MATMUL, **changes)
    status, [(word, why)] = build(db, tmp_path / "binaries")
    assert (status, word) == outcome
    assert reason in why
    assert not list((tmp_path / "binaries").iterdir())


def test_one_record_that_cannot_be_built_does_not_stop_the_others(db, tmp_path):
    plant(db, MATMUL)
    make_database(db, [made_up_race(MATMUL, replace(cpu_device(), name="Undescribed")), race(8, workload="own:x=8")])
    status, results = build(db, tmp_path / "binaries")
    assert (status, sorted(word for word, _ in results)) == (1, ["built", "failed", "skipped"])
    assert build(db, tmp_path / "binaries", "matmul", "--device", "cpu") == (0, [("built", "")])


def test_a_build_of_nothing_is_bad_input(db, tmp_path):
    plant(db, MATMUL)
    done = tuner_command("build", "--device", "cuda", "--db", db, "-o", tmp_path / "binaries")
    assert (done.status, "nothing to build" in done.stderr) == (2, True)


def test_a_missing_compiler_is_bad_input(db, tmp_path, monkeypatch):
    plant(db, MATMUL)
    monkeypatch.setenv("CC", "no-such-compiler")
    done = tuner_command("build", "--db", db, "-o", tmp_path / "binaries")
    assert done.status == 2
    assert "no C compiler" in done.stderr


@pytest.mark.slow
def test_a_frozen_record_is_built_with_the_table_of_direct_calls_and_damage_is_mended(db, tmp_path):
    plant(db, f"{MATMUL},frozen=true")
    folder = tmp_path / "binaries"
    assert build(db, folder) == (0, [("built", "")])
    assert all((folder / source.digest).is_dir() for source in (extension_source(), executor.source()))
    sound = {path: path.read_bytes() for path in folder.glob("*/*.bin")}
    for path, data in sound.items():
        path.write_bytes(data[: len(data) // 2])
    done = tuner_command("build", "--db", db, "-o", folder)
    assert f"built again: {len(sound)}" in done.stderr
    assert {path: path.read_bytes() for path in sound} == sound
