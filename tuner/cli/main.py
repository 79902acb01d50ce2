"""Finds the subcommand, and turns errors into one line and an exit status."""

import gc
import os
import signal
import sys
import time
import warnings
from importlib import import_module
from typing import Any

import click

from tuner.errors import BadInputError, TunerError, TunerWarning

# The summaries stand here so that `--help` imports no subcommand.
_COMMANDS = {
    "tune": "Search for the fastest schedules, and store the winners.",
    "show": "List the records.",
    "trials": "List every trial.",
    "check": "Fail unless everything is served here as it was tuned.",
    "explain": "Say why a workload's winner won, or what to tune next for a model.",
    "report": "Write a self-contained HTML report.",
    "browse": "Explore the database in a web browser.",
    "bench": "Race the records again, and fail on a regression.",
    "revalidate": "Renew stale and aged records after an upgrade.",
    "pin": "Check and time one schedule, then serve it whatever the race says.",
    "forget": "Undo records and pins.",
    "export": "Write the database as JSON Lines, a snapshot or an Optuna storage.",
    "merge": "Add other databases or exports to this one.",
    "diff": "Show which records differ between two files.",
    "build": "Compile the winners into a binary cache.",
    "replay": "Search a recorded space, with no device.",
    "ops": "List the operators, their fields and their templates.",
    "doctor": "Check devices, compilers and versions.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"tuner.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="schedule-tuner")
def group() -> None:
    """Search kernel schedules, keep the winners, and serve them to PyTorch.

    Start with: tuner tune matmul:m=128,n=3072,k=768
    """


def _one_line(message: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(message))


def _fail(message: str, status: int) -> int:
    click.echo(f"error: {_one_line(message)}", err=True)
    return status


def run(arguments: list[str] | None = None) -> int:
    """Returns the exit status, which a subcommand may return. The context's object is the time of the start."""
    try:
        return group.main(arguments, prog_name="tuner", standalone_mode=False, obj=time.monotonic()) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        return _fail(error.format_message(), 2)
    except BadInputError as error:
        return _fail(str(error), 2)
    except (TunerError, OSError) as error:
        return _fail(str(error), 1)
    except click.Abort:
        return 130


def _open_closed_streams() -> None:
    """After `>&-`, Python has no stream to print to, and the next file to be opened would take its descriptor."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _unwind_on_signals() -> None:
    """By default these signals end the process at once, which would leave temporary files behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup sets SIGHUP to be ignored
            signal.signal(number, lambda received, frame: sys.exit(128 + received))


def _shorten_our_warnings() -> None:
    usual = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *origin: Any, **more: Any) -> str:
        is_ours = issubclass(category, TunerWarning)
        return f"warning: {_one_line(message)}\n" if is_ours else usual(message, category, *origin, **more)

    warnings.formatwarning = format_warning


def main() -> None:
    gc.set_threshold(50_000)  # by default, importing torch alone sets off hundreds of collections
    _open_closed_streams()
    _unwind_on_signals()
    _shorten_our_warnings()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run())
