"""Takes the picture of the report for the README. Needs playwright, and chromium on PATH.

python benchmarks/report_picture.py DATABASE [-o docs/report.png] [--device NAME] [--operator NAME | --model NAME]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tuner.database.store import Database
from tuner.report.page import report_html

WIDTH = 1280


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    parser.add_argument("--device", help="as `tuner show` names it; by default the one raced on last")
    parser.add_argument("--operator", help="show only its workloads")
    parser.add_argument("--model", help="show the page of this model, down to its layer, in place of the overview")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Database.read(options.database) as database:
        report = Path(folder, "report.html")
        report.write_text(report_html(database), encoding="utf-8")
        with sync_playwright() as driver:
            flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-quic"]
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
            page.set_default_timeout(120_000)
            page.goto(report.as_uri())
            if options.device:
                page.get_by_label("Device").select_option(options.device)
            if options.operator:
                page.get_by_label("Operator").select_option(options.operator)
            if options.model:
                page.get_by_role("link", name="Models").click()
                page.get_by_role("link", name=options.model, exact=True).first.click()
            last = page.locator("#layer" if options.model else ".pair").first
            bottom = last.evaluate("card => card.offsetTop + card.offsetHeight")
            clip = {"x": 0, "y": 0, "width": WIDTH, "height": bottom + 15}
            page.screenshot(path=options.output, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
