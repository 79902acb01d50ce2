"""The report: one HTML file that holds its data, its scripts and Plotly."""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from tuner.database.store import Database
from tuner.report.contents import report_contents

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = (
    *("data", "address", "elements", "table", "charts"),
    *("overview", "overview_charts", "workload", "search_charts", "models", "layer", "runs", "compare", "main"),
)


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def report_html(database: Database, browser: str = "") -> str:
    """`browser` is the path of the database's pages in `tuner browse`, if that serves the report."""
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset("report.html")).render(
        contents=report_contents(database) | {"browser": browser},
        style=_asset("report.css"),
        scripts=[get_plotlyjs(), *(_asset(f"{name}.js") for name in _SCRIPTS)],
    )
