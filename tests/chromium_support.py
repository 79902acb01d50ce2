"""What the tests in Chromium open and look for."""

import shutil
from urllib.parse import quote

import pytest
from sample_database import CPU
from support import tuner_command

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
MARKS = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]

PHONE = {"viewport": {"width": 380, "height": 800}, "has_touch": True, "is_mobile": True}


def open_report(page, db, address=""):
    path = db.with_suffix(".html")
    assert tuner_command("report", "-o", path, "--db", db).status == 0
    page.goto("about:blank")
    page.goto(path.as_uri() + address)


def address_of(workload, device=CPU):
    return f"#/workload/{quote(workload, safe='')}/{quote(device.key, safe='')}"


def go(page, address):
    page.evaluate("address => location.hash = address", address)


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title))


def figure(page, name):
    return page.locator(".figure", has=page.get_by_text(name, exact=True))


def listed(page):
    return page.locator("#workloads tbody a .mono")


def cells(page, column):
    return page.locator(f"table.rows-and-columns td.col-{column}")


def outcomes(page):
    return card(page, "Operators").locator("td.optional .badge")
