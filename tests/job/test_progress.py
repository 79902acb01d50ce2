import time

import pytest

from tuner.job.clock import Clock
from tuner.job.progress import Progress


@pytest.mark.parametrize(
    ("is_notebook", "visible", "expected"),
    [
        (True, None, "\rStarting workers…\r" + " " * 17 + "\r"),
        (True, False, ""),
        (False, True, "Starting workers…\n"),
        (False, None, ""),
    ],
)
def test_progress_shows_from_the_start_in_a_notebook_and_in_a_log(is_notebook, visible, expected, monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: is_notebook)
    with Progress(Clock(time.monotonic(), None), visible=visible) as progress:
        progress.show([], "starting workers")
    assert capsys.readouterr() == ("", expected)
