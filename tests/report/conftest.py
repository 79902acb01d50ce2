"""A test in Chromium also fails on a console error or an outside request."""

import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from sample_database import install_sample

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 120_000  # for a busy machine


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        flags = [*QUIET, "--disable-sync", "--no-first-run"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(chromium, request):
    page, faults = chromium.new_page(**getattr(request, "param", {})), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("file:", "http://127.0.0.1:")) or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("datasette")
    db = tmp_path_factory.mktemp("browsed") / "tuning.db"
    command = [sys.executable, "-m", "tuner", "browse", "--port", "0", "--db", db]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield SimpleNamespace(db=db, url=process.stdout.readline().strip())
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.fixture
def browsed(server):
    """One `tuner browse` serves every test, since its file may be replaced while it runs."""
    for file in server.db.parent.iterdir():
        file.unlink()
    return server


@pytest.fixture
def sample(db, monkeypatch):
    return install_sample(db, monkeypatch)
