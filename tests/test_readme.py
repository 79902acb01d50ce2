"""Runs the README's commands and snippets, with small budgets."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from support import tuner_command

import tuner

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", README, re.DOTALL)


def test_links_lead_somewhere_and_make_targets_exist():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)# ]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
    assert all(f"docs/{page.name}" in README for page in ROOT.glob("docs/*.md"))
    assert all(f"\n{target}:" in (ROOT / "Makefile").read_text() for target in re.findall(r"^make (\w+)", README, re.M))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_commands_and_snippets_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNER_DB", str(tmp_path / "readme.db"))
    commands = [line for block in blocks("sh") for line in block.splitlines() if line.startswith("tuner ")]
    assert commands
    for command in commands:
        done = tuner_command(*shlex.split(re.sub(r"--trials \d+", "--trials 3", command), comments=True)[1:])
        assert done.status == 0, (command, done.stderr)
    assert (tmp_path / "report.html").exists()

    names = {}
    for snippet in (block for block in blocks("python") if "from_pretrained" not in block):  # those download
        script = tmp_path / "snippet.py"
        script.write_text(re.sub(r"trials=\d+", "trials=3", snippet))
        exec(compile(script.read_text(), script, "exec"), names)
    with torch.no_grad():
        torch.testing.assert_close(names["y"], names["model"](names["x"]), rtol=1e-4, atol=1e-4)
    assert tuner.explain_compile()
