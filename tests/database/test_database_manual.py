import re
import shlex
from pathlib import Path

from click.testing import CliRunner
from sample_database import install_sample
from sqlite_utils.cli import cli

from tuner.database.schema import VERSION
from tuner.database.store import Database

MANUAL = (Path(__file__).parents[2] / "docs" / "database.md").read_text()


def test_every_column_is_documented_under_its_table(db):
    sections = [section.partition("\n## ")[0].split("\n", 1) for section in MANUAL.split("\n### ")[1:]]
    with Database.write(db) as database:
        names = [row["name"] for row in database.query("SELECT name FROM sqlite_master WHERE type = 'table'")]
        for name in names:
            stored = {row["name"] for row in database.query(f"PRAGMA table_info({name})")} - {"id", "created_at"}
            text = "".join(body for heading, body in sections if f"`{name}`" in heading)
            assert set(re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)))) == stored
    assert f"now {VERSION}," in MANUAL


def test_the_example_queries_run(db, monkeypatch):
    install_sample(db, monkeypatch)
    monkeypatch.chdir(db.parent)
    commands = re.findall(r'^sqlite-utils (.*?".*?")', MANUAL, re.MULTILINE | re.DOTALL)
    outputs = [CliRunner().invoke(cli, shlex.split(text.replace("matmul:m=128", "scale:n=64"))) for text in commands]
    assert [(done.exit_code, "tiled" in done.output) for done in outputs] == [(0, True), (0, True)]
