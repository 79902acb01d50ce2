import pytest
from support import made_up_race, tuner_command

import tuner
from tuner import fields

WORKLOAD = "matmul:m=8,n=64,k=32,dtype=float32"


def pin(db, template, schedule, workload=WORKLOAD):
    text = schedule if isinstance(schedule, str) else ",".join(f"{k}={fields.write(v)}" for k, v in schedule.items())
    options = "--device", "cpu", "--json", "--db", db
    return tuner_command("pin", workload, "--template", template, "--schedule", text, *options)


def test_an_illegal_pin_gets_one_line_and_changes_nothing(db):
    race = made_up_race(WORKLOAD)
    first, *others = race.schedule
    for cause, done in {
        "unknown matmul template": pin(db, "nonesuch", race.schedule),
        "does not take": pin(db, "hopper_matmul", race.schedule),
        "no cpu template takes float64": pin(db, race.template, race.schedule, WORKLOAD.replace("t32", "t64")),
        "unknown parameter 'odd'": pin(db, race.template, race.schedule | {"odd": 1}),
        f"{first} must be one of": pin(db, race.template, race.schedule | {first: "1;rm"}),
        f"needs {first} and": pin(db, race.template, {name: race.schedule[name] for name in others}),
        "expected name=value": pin(db, race.template, "fast"),
    }.items():
        assert (done.status, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
        assert cause in done.stderr
    assert not list(db.parent.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_a_pin_is_served_whatever_the_race_says_until_it_is_forgotten(db):
    race = made_up_race(WORKLOAD)
    (record,) = pin(db, race.template, race.schedule).json()
    assert (record["template"], record["schedule"], record["pinned"]) == (race.template, race.schedule, True)
    again = tuner_command("tune", WORKLOAD, "--device", "cpu", "--json", "--db", db)
    assert (again.json(), "Left as pinned" in again.stderr) == ([record], True)
    assert tuner_command("forget", "matmul", "--db", db).status == 0
    assert tuner.lookup(WORKLOAD, device="cpu", db=db) is None
