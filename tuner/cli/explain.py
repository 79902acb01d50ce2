"""`tuner explain`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.text import Text

from tuner.cli.common import db_option, device_filter, device_option, json_option, print_json
from tuner.database.rows import ModelResult, Race
from tuner.database.store import Database
from tuner.errors import BadInputError
from tuner.report.explanation import explain, find_searches, local_devices
from tuner.report.findings import limits_of, limits_sentence, resource_words, schedule_title, winner_us
from tuner.report.models import model_contents
from tuner.report.searches import Search, read_searches
from tuner.report.serving import Serving
from tuner.report.standalone import winning_source
from tuner.support.paths import with_database
from tuner.support.units import flops_unit, format_us
from tuner.terminal.output import console, plain
from tuner.terminal.tables import Listing, schedule_words

_CAUSES_SHOWN, _STEPS_SHOWN = 8, 3


def _text(words: str, style: str = "") -> Text:
    return Text(plain(words), style=style)


def _section(title: str, *parts: RenderableType) -> Group:
    return Group(Text(f"\n{title}", style="bold cyan"), *parts)


def _race_sections(race: Race) -> Iterator[Group]:
    lines = [f"{race.template}: {schedule_words(race.schedule)}", resource_words(race.resources)]
    origin = _text(f"Raced on {race.created_at[:10]}: {race.toolchain}", "dim")
    yield _section(schedule_title(race), *map(_text, filter(None, lines)), origin)
    if limits := limits_of(race):
        seconds = winner_us(race) / 1e6
        rows = [
            [name, f"{done / seconds / size:,.1f} {unit}", f"{peak / size:,.1f} {unit}", f"{share:.0%}"]
            for name, (unit, size), done, peak, share in (
                ("compute", flops_unit(race.peak_flops_per_s), race.flops, race.peak_flops_per_s, limits.compute_share),
                ("bandwidth", ("GB/s", 1e9), race.bytes_moved, race.peak_bytes_per_s, limits.bandwidth_share),
            )
        ]
        headers = ("", "reached", "measured limit", "share")
        yield _section("Limits", Listing(headers, rows, numeric=headers[1:]), _text(limits_sentence(race, limits)))


def _trial_sections(facts: Mapping[str, Any]) -> Iterator[Group]:
    if rivals := facts["runners_up"]:
        rows = [[r["template"], schedule_words(r["schedule"]), format_us(r["time_us"]), r["timed_in"]] for r in rivals]
        yield _section("Runners-up", Listing(("template", "schedule", "time", "timed in"), rows, numeric=["time"]))
    if statuses := facts["statuses"]:
        parts: list[RenderableType] = [_text(", ".join(f"{n:,} {status}" for status, n in statuses.most_common()))]
        if failures := facts["failures"]:
            rows = [[str(cause["count"]), cause["status"], cause["cause"]] for cause in failures[:_CAUSES_SHOWN]]
            parts += [Listing(("count", "status", "cause"), rows, numeric=["count"])]
            parts += [_text("`tuner trials --json` has every log.", "dim")]
        yield _section("Trials", *parts)


def _space_section(space: Mapping[str, Any]) -> Group:
    title = f"Space of {space['template']}"
    if "declined" in space:
        return _section(title, _text(f"It declines the workload: {space['declined']}"))
    sample = f"in a sample of {space['surveyed']:,}, " if space["surveyed"] < space["points"] else ""
    summary = _text(f"{space['points']:,} schedules; {sample}{space['legal']:,} are legal; {space['trials']:,} tried.")
    rows = [[f"{count:,}", name] for name, count in space["removed"].items()]
    return _section(title, summary, *([Listing(("removed", "constraint"), rows, ["removed"])] if rows else []))


def _print(search: Search, facts: Mapping[str, Any]) -> None:
    terminal = console()
    terminal.print(_text(f"{search.workload}\n{search.device}".rstrip() + "\n", "bold"))
    terminal.print(*map(_text, [facts["headline"], *facts["remarks"]]), sep="\n")
    if facts["command"]:
        terminal.print(_text(f"Run: {facts['command']}", "yellow"), soft_wrap=True)
    race_sections = _race_sections(search.race) if search.race else ()
    terminal.print(Group(*race_sections, *_trial_sections(facts), *map(_space_section, facts["spaces"])))


def _one_of(searches: Sequence[Search]) -> Search:
    """Among records for several devices, this machine's is meant."""
    recorded = {search.device: search for search in searches if search.race}
    if len(recorded) <= 1:
        return next(iter(recorded.values()), searches[0])
    for device in local_devices():
        if device.key in recorded:
            return recorded[device.key]
    raise BadInputError(f"choose a record with --device: {'; '.join(recorded)}")


def _print_model(facts: Mapping[str, Any]) -> None:
    terminal = console()
    terminal.print(_text(f"{facts['name']}: {facts['inputs']}\n{facts['device']}\n", "bold"))
    if facts["tuned_us"]:
        times = {"eager": facts["eager_us"], "Inductor": facts["inductor_us"], "tuner": facts["tuned_us"]}
        terminal.print(_text(", ".join(f"{name} {format_us(us)}" for name, us in times.items() if us) + "."))
    else:
        terminal.print(_text("It was not timed: call tuner.tune_model on it again, without verify=False."))
    served = sum(row["share"] for row in facts["operators"] if row["is_served"])
    terminal.print(_text(f"{served:.0%} of its FLOPs run on tuned schedules today."))
    if left := [row for row in facts["operators"] if not row["is_served"]][:_CAUSES_SHOWN]:
        rows = [[f"{x['share']:.1%}", x["workload"] or x["operator"], x["reason"] or x["outcome"]] for x in left]
        terminal.print(_section("Left to torch", Listing(("share", "operator", "why"), rows, numeric=["share"])))
    terminal.print(_section("What to tune next"))
    for step in facts["advice"][:_STEPS_SHOWN]:
        terminal.print(_text(f"{step['workload']}\n{step['reason']}"))
        terminal.print(_text(f"Run: {step['command']}\n", "yellow"), soft_wrap=True)
    if not facts["advice"]:
        terminal.print(_text("Further tuning has nothing to gain for this model's operators."))


def _explained_models(database: Database, name: str, device: str | None) -> list[dict[str, Any]]:
    """The newest result of `tune_model` under this name, for each device and inputs."""
    devices = database.devices()
    named = (model for model in database.rows(ModelResult) if model.name.lower() == name.lower())
    if not (newest := {(model.device, model.inputs): model for model in named}):
        return []
    if not (chosen := [model for model in newest.values() if device_filter(devices, device)(model.device)]):
        raise BadInputError(f"nothing is known of {name} on {device}, only on {next(iter(newest))[0]}")
    searches = {(search.workload, search.device): search for search in read_searches(database)}
    explained = [model_contents(Serving(database, model, searches)) for model in chosen]
    for step in (step for facts in explained for step in facts["advice"]):
        step["command"] = with_database(step["command"], database.path)
    return explained


def _searches(database: Database, text: str) -> list[Search]:
    try:
        return find_searches(database, text)
    except BadInputError as error:
        names = sorted({model.name for model in database.rows(ModelResult)}) if ":" not in text else []
        raise BadInputError(f"{error}; or a model: {', '.join(names)}" if names else str(error)) from None


@click.command()
@click.argument("workload", metavar="(WORKLOAD | MODEL)")
@device_option
@click.option("--source", is_flag=True, help="Print the winning kernel as one file, with its compile command.")
@json_option
@db_option
def command(workload: str, device: str | None, source: bool, as_json: bool, db: Path) -> None:
    """Say why a workload's winner won and what is left to gain, or why there is no usable record.

    For a model that tuner.tune_model has tuned, named by its class or function, say what to tune next.
    """
    if source and as_json:
        raise BadInputError("give --source or --json, not both")
    with Database.read(db, missing_ok=True) as database:
        if not source and (models := _explained_models(database, workload, device)):
            if as_json:
                print_json(models)
            for facts in () if as_json else models:
                _print_model(facts)
            return
        searches = _searches(database, workload)
        devices = {known.key: known for known in local_devices()} | database.devices()
        device_matches = device_filter(devices, device)
    chosen = [search for search in searches if device_matches(search.device)]
    if not chosen:
        raise BadInputError(f"nothing is known of {workload} on {device}, only on {searches[0].device}")
    if source:
        search = _one_of(chosen)
        click.echo(plain(winning_source(search, devices.get(search.device))))
        return
    explained = [explain(search, searches, devices.get(search.device)) for search in chosen]
    for facts in explained:
        facts["command"] = with_database(facts["command"], db)
    if as_json:
        print_json(explained)
        return
    for place, (search, facts) in enumerate(zip(chosen, explained, strict=True)):
        if place:
            console().rule(style="dim")
        _print(search, facts)
