import math
import random
from collections import Counter
from dataclasses import replace
from itertools import islice
from statistics import fmean
from types import SimpleNamespace

import optuna
import pytest
from threadpoolctl import threadpool_info

from tuner.errors import BadInputError
from tuner.search import SAMPLERS
from tuner.search.listing import evaluated
from tuner.search.pool import Pool
from tuner.search.priors import Prior
from tuner.search.replay import replay
from tuner.search.search import Search
from tuner.space import Candidate, Space

TILES = (16, 8, 24, 32, 48, 64, 96, 128)
TILED = Space(
    {"tile_m": TILES, "tile_n": TILES, "stages": range(1, 7), "order": ("rows", "columns"), "pack": (False, True)},
    {"the tile fits": lambda s: s.tile_m * s.tile_n * s.stages <= 40_000},
)
ODD = {
    "typed": Space({"flag": (True, False), "scale": (1.0, 0.5, -2.5), "mode": (None, "a", 3)}),
    "fixed": Space({}),
    "impossible": Space({"size": (1, 2)}, {"nothing fits": lambda s: False}),
    "even": Space({"size": (3, 4, 4, 0, 8)}, {"even": lambda s: s.size % 2 == 0}),
}


def tiled_us(schedule, tile_m=96, tile_n=24):
    distance = abs(math.log2(schedule["tile_m"] / tile_m)) + abs(math.log2(schedule["tile_n"] / tile_n))
    choices = (schedule["order"] == "rows") + (not schedule["pack"])
    return 100 * (1 + 0.25 * distance + 0.06 * abs(schedule["stages"] - 4) + 0.15 * choices)


def measured(template="tiled", factor=1.0, **optimum):
    return {Candidate(template, schedule): factor * tiled_us(schedule, **optimum) for schedule in TILED.legal()}


TIMES_US = measured()


def visit(trials, times_us=TIMES_US, seed=0, sampler="model", **options):
    spaces = {candidate.template: TILED for candidate in times_us}
    return list(replay(Search(spaces, sampler=sampler, seed=seed, **options), times_us, trials))


def mean_score(trials, times_us=TIMES_US, **options):
    searches = (visit(trials, times_us, seed, **options) for seed in range(4))
    return fmean(100 / min(times_us[candidate] or math.inf for candidate in visited) for visited in searches)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("fails", [lambda turn: turn % 3 == 0, lambda turn: True], ids=["some fail", "all fail"])
def test_every_legal_schedule_is_asked_once_with_its_own_types(sampler, fails):
    search, asked = Search(ODD, sampler=sampler, seed=0), []
    while batch := search.ask(3):
        for candidate in batch:
            asked.append(candidate)
            search.tell(candidate, None if fails(len(asked)) else 5.0 + len(asked) % 4)
        assert 0 <= search.likely_gain <= 1
    legal = [Candidate(name, schedule) for name, space in ODD.items() for schedule in space.legal()]
    assert sorted(map(repr, asked)) == sorted(set(map(repr, legal)))
    assert asked[:3] == [Candidate(name, ODD[name].default()) for name in ("typed", "fixed", "even")]
    assert (search.exhausted, search.converged, search.likely_gain) == (True, True, 0)


@pytest.mark.parametrize("spaces", [{}, {"impossible": ODD["impossible"]}])
def test_a_search_with_no_legal_schedule_is_exhausted_at_once(spaces):
    search = Search(spaces, sampler="model", seed=0, history=TIMES_US, priors=[TIMES_US])
    assert (search.exhausted, search.ask(1)) == (True, [])


@pytest.mark.parametrize("seed", range(5))
def test_the_quick_listing_agrees_with_the_space(seed):
    constraints = {
        "a divisor": lambda s: s.a != 0,
        "relies on the first": lambda s: 12 % s.a == 0 or s.b > 2,
        "reads what its values lead to": lambda s: s.c if s.b % 2 else s.d != "x",
        "reads all at once": lambda s: sum(value == 1 for value in vars(s).values()) != 2,
        "reads all in turn": lambda s: s.a > 4 or (s.b, s.c, s.d) != (3, 1, "y"),
        "reads none": lambda s: True,
    }
    first, *others = constraints.items()
    columns = [("a", range(7)), ("b", range(5)), ("c", (1, 0, 2)), ("d", "xy")]
    shuffle = random.Random(seed).sample
    space = Space(dict(shuffle(columns, 4)), dict([first, *shuffle(others, 4)]))
    asked = Search({"t": space}, sampler="exhaustive", seed=0).ask(1000)
    assert [candidate.schedule for candidate in asked] == list(space.legal())


def test_an_unknown_sampler_is_bad_input():
    with pytest.raises(BadInputError, match="did you mean 'model'"):
        Search(ODD, sampler="modle", seed=0)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("priors", [(), [{Candidate("even", {"size": 8}): 1.0}]])
def test_what_is_known_or_in_flight_is_never_asked(sampler, priors):
    old, claimed, told = (Candidate("even", {"size": size}) for size in (4, 0, 8))
    search = Search(ODD, sampler=sampler, seed=-1, history={old: None}, priors=priors)
    search.claim(claimed)
    for candidate in (told, told, Candidate("gone", {}), Candidate("even", {"size": 3}), Candidate("even", {"x": 1})):
        search.tell(candidate, 7.0)
    asked = search.ask(100)
    assert Counter(candidate.template for candidate in set(asked)) == {"typed": 18, "fixed": 1}
    assert len(asked) == 19


@pytest.mark.parametrize("sampler", ["model", "tpe", "random"])
@pytest.mark.slow
def test_a_seed_fixes_the_search(sampler):
    assert visit(20, sampler=sampler) == visit(20, sampler=sampler) != visit(20, sampler=sampler, seed=1)


@pytest.mark.slow
def test_the_model_finds_in_tens_of_trials_what_random_search_does_not():
    assert mean_score(40) > 0.98 > 0.92 > mean_score(40, sampler="random")


@pytest.mark.slow
def test_many_trials_in_flight_do_not_blind_the_model():
    visited = list(replay(Search({"tiled": TILED}, sampler="model", seed=0), TIMES_US, 96, in_flight=16))
    assert len(set(visited)) == 96
    assert min(map(TIMES_US.get, visited)) < 107


def test_a_resumed_search_goes_on_from_its_history():
    history = {candidate: TIMES_US[candidate] for candidate in visit(40, sampler="random")}
    visited = visit(10, history=history)
    assert history.keys().isdisjoint(visited)
    assert fmean(map(TIMES_US.get, visited)) < sorted(history.values())[8]


def test_the_model_learns_to_avoid_failures():
    times_us = {each: None if each.schedule["tile_n"] >= 48 else time_us for each, time_us in TIMES_US.items()}
    later = [each for seed in range(3) for each in visit(40, times_us, seed)[15:]]
    share_at_random = fmean(time_us is None for time_us in times_us.values())
    assert fmean(times_us[each] is None for each in later) < 0.6 * share_at_random


@pytest.mark.slow
def test_hopeless_templates_get_few_trials():
    times_us = measured("slow", factor=4) | dict.fromkeys(measured("broken")) | TIMES_US
    counts = Counter(each.template for seed in range(4) for each in visit(40, times_us, seed))
    assert max(counts["slow"], counts["broken"]) <= 4 * 5


@pytest.mark.parametrize(("factor_here", "trials"), [(1.5, range(1, 2)), (1.15, range(2, 3)), (0.8, range(10, 30))])
def test_a_template_that_was_far_behind_gets_a_trial_or_two_unless_it_has_caught_up(factor_here, trials):
    priors = [measured("behind", factor=1.5) | TIMES_US, measured("behind")]  # alone, it proves nothing by winning
    visited = visit(30, measured("behind", factor=factor_here) | TIMES_US, priors=priors)
    assert sum(each.template == "behind" for each in visited) in trials
    assert visited[0].template == "tiled"


def test_a_derived_quantity_is_computed_once_for_the_values_that_it_reads():
    calls, pool = [], Pool(TILED, 0)

    def area(s):
        calls.append(1)
        return s.tile_m * (s.tile_n if s.pack else 1)

    values = evaluated(area, dict(zip(TILED.parameters, pool.values, strict=True)), pool.codes)
    assert len(calls) < len(pool) / 8
    assert values.tolist() == [area(SimpleNamespace(**pool.schedule(index))) for index in range(len(pool))]


@pytest.mark.slow
def test_a_template_with_a_poor_default_can_still_win():
    steady = {each: 130 + time_us / 20 for each, time_us in measured("steady").items()}
    assert mean_score(50, steady | TIMES_US) > 0.95


def test_a_prior_from_a_similar_workload_finds_the_best_in_a_few_trials():
    similar = measured(factor=30, tile_m=64)
    prior = {candidate: similar[candidate] for candidate in visit(40, similar)}
    assert mean_score(10, priors=[prior]) > 0.86 > mean_score(10)


def test_a_prior_whose_winner_is_not_legal_here_points_to_its_neighbourhood():
    winner = {"tile_m": 100, "tile_n": 24, "stages": 4, "order": "columns", "pack": True, "since removed": 1}
    priors = [{Candidate("tiled", winner): 3.0, Candidate("gone", {}): 1.0}, {}, dict.fromkeys(TIMES_US)]
    assert TIMES_US[visit(1, priors=priors)[0]] == 100


@pytest.mark.slow
def test_a_misleading_prior_does_not_keep_the_search_from_converging():
    backwards = {candidate: 1 / time_us for candidate, time_us in TIMES_US.items()}
    assert mean_score(50, priors=[backwards]) > 0.97


def test_priors_that_predict_badly_are_checked_against_the_default():
    backwards = {candidate: 1 / time_us for candidate, time_us in TIMES_US.items()}
    default = Candidate("tiled", TILED.default())
    assert default in visit(10, priors=[backwards])
    assert default not in visit(10, priors=[TIMES_US])


def test_a_built_schedule_wins_a_near_tie():
    space = Space({"size": range(1, 13), "order": tuple("abcd")})
    history = {Candidate("t", {"size": size, "order": "a"}): 10.0 + (size - 6) ** 2 for size in range(1, 13)}

    def asked(is_built):
        return Search({"t": space}, sampler="model", seed=0, history=history, is_built=is_built).ask(1)[0].schedule

    for order in "bcd":
        assert asked(lambda candidate, order=order: candidate.schedule["order"] == order)["order"] == order
    assert asked(lambda candidate: candidate.schedule["size"] == 12)["size"] != 12


def run_until_converged(search, time_us):
    tried = []
    while not search.converged:
        for candidate in search.ask(2):
            tried.append(candidate)
            search.tell(candidate, time_us(candidate))
    return tried


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_search_converges_near_the_best_after_tens_of_trials(seed):
    noise, search = random.Random(seed), Search({"tiled": TILED}, sampler="model", seed=seed)
    early_gain = search.likely_gain
    tried = run_until_converged(search, lambda candidate: TIMES_US[candidate] * noise.gauss(1, 0.03))
    assert 20 < len(tried) < 100
    assert min(map(TIMES_US.get, tried)) < 107
    assert search.likely_gain < early_gain / 10


def test_a_search_stops_once_its_schedules_differ_by_less_than_the_noise():
    noise = random.Random(0)
    flat = run_until_converged(Search({"tiled": TILED}, sampler="model", seed=0), lambda _: noise.gauss(100, 1))
    assert len(flat) <= 12
    few = Search({"t": Space({"size": range(12)})}, sampler="model", seed=0)
    assert len(run_until_converged(few, lambda _: 1.0)) == 12


def test_a_search_stops_early_only_where_like_workloads_on_its_device_have_explored():
    explored = [{each: TIMES_US[each] for each in visit(30, seed=seed)} for seed in range(3)]

    def tried(is_same_device, times_us=TIMES_US):
        priors = [Prior(each, 1.0, is_same_device) for each in explored]
        return run_until_converged(Search({"tiled": TILED}, sampler="model", seed=0, priors=priors), times_us.get)

    assert len(short := tried(True)) <= 12 < 24 <= len(tried(False))
    assert min(map(TIMES_US.get, short)) < 107
    elsewhere = measured(tile_m=16, tile_n=96)
    assert min(map(elsewhere.get, tried(True, elsewhere))) < 115


def test_disturbed_times_neither_mislead_nor_end_a_search():
    """Load tripled the times of the schedules nearest to the best."""
    clean = {each: TIMES_US[each] for each in visit(25, sampler="random")}
    loaded = {each: 3 * TIMES_US[each] for each in sorted(TIMES_US, key=TIMES_US.get)[20:60] if each not in clean}
    flagged = mean_score(8, history=clean | loaded, disturbed=loaded)
    assert flagged > mean_score(8, history=clean | loaded) + 0.05
    search = Search({"tiled": TILED}, sampler="model", seed=0)
    for candidate in islice(TIMES_US, 80):
        search.tell(candidate, 100.0, disturbed=True)
    assert not search.converged


def test_a_prior_seeds_a_search_whose_parameters_were_renamed_added_and_removed():
    former = {"bm": 96, "tile_n": 24, "stages": 4, "order": "columns", "removed": 7}
    space = replace(TILED, renamed={"bm": "tile_m"})
    (first,) = Search({"tiled": space}, sampler="model", seed=0, priors=[{Candidate("tiled", former): 1.0}]).ask(1)
    assert first.schedule == {"tile_m": 96, "tile_n": 24, "stages": 4, "order": "columns", "pack": False}


def test_derived_quantities_carry_what_was_learned_to_another_shape():
    def space_of(rows, derived):
        quantities = {"tile waste": lambda s: -(-rows // s.tile) * s.tile / rows} if derived else {}
        return Space({"tile": range(20, 80, 3), "order": ("a", "b")}, derived=quantities)

    def times_of(rows):
        waste = space_of(rows, True).derived["tile waste"]
        schedules = space_of(rows, True).legal()
        return {Candidate("t", each): waste(SimpleNamespace(**each)) + (each["order"] == "a") for each in schedules}

    def score(rows, derived):
        others = [(dict(islice(times_of(n).items(), n % 5, None, 5)), space_of(n, derived)) for n in (61, 92, 128)]
        priors = [Prior(times_us, space_of=lambda name, space=space: space) for times_us, space in others]
        (first,) = Search({"t": space_of(rows, derived)}, sampler="model", seed=0, priors=priors).ask(1)
        return min(times_of(rows).values()) / times_of(rows)[first]

    with_them, without = (fmean(score(rows, derived) for rows in range(50, 150, 11)) for derived in (True, False))
    assert with_them > 0.98 > 0.93 > without


def test_an_exhaustive_search_converges_only_at_its_end():
    search = Search({"t": Space({"size": range(150)})}, sampler="exhaustive", seed=0)
    assert len(run_until_converged(search, lambda candidate: 1.0)) == 150


@pytest.mark.parametrize("sampler", ["model", "random"])
def test_a_search_in_which_everything_fails_gives_up(sampler):
    assert len(run_until_converged(Search({"tiled": TILED}, sampler=sampler, seed=0), lambda candidate: None)) < 100


@pytest.mark.slow
def test_a_billion_points_are_searched_beyond_their_sample():
    space = Space({f"p{at}": range(1, 11) for at in range(9)}, {"the first two differ": lambda s: s.p0 != s.p1})

    def time_us(schedule):
        return 100.0 + sum((value - at - 1) ** 2 for at, value in enumerate(schedule.values()))

    search, tried = Search({"huge": space}, sampler="model", seed=0), []
    for _ in range(120):
        (candidate,) = search.ask(1)
        search.tell(candidate, time_us(candidate.schedule))
        tried.append(candidate)
    assert len(set(tried)) == 120
    assert all(space.allows(each.schedule) for each in tried)
    assert min(time_us(each.schedule) for each in tried) < min(map(time_us, islice(space.legal(), 5000)))


def test_a_sampled_space_is_refilled(monkeypatch):
    monkeypatch.setattr("tuner.search.pool._SAMPLE_SIZE", 8)
    search = Search({"huge": Space({"a": range(1000), "b": range(1000)})}, sampler="random", seed=0)
    assert len(set(search.ask(50))) == 50


def test_a_search_is_silent_and_leaves_the_process_as_it_was(capfd):
    before = optuna.logging.get_verbosity(), threadpool_info()
    visit(12, sampler="tpe"), visit(12)
    assert (optuna.logging.get_verbosity(), threadpool_info()) == before
    assert capfd.readouterr() == ("", "")
