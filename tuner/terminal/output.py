"""Writes to the terminal. Data goes to stdout, and messages to stderr."""

from collections.abc import Iterable

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table


def console(stderr: bool = False) -> Console:
    """Strings are never read as markup: labels and logs come from outside."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain(text: str) -> str:
    """The text without the control characters that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    click.echo(plain(message), err=True)


def table(*headers: str, numeric: Iterable[str] = ()) -> Table:
    """Text columns fold, so that nothing is cut off in a narrow terminal."""
    right = set(numeric)
    columns = [Column(h, justify="right", no_wrap=True) if h in right else Column(h, overflow="fold") for h in headers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
