"""Arguments that share a name, and would run other code, do not share a record."""

import enum
import math
import sys
from functools import partial, update_wrapper
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from own_support import plant_call

import tuner

X = torch.ones(4)
LIBRARY = """
import dataclasses, enum, functools, torch, tuner
FACTORS = [{factor}]
def act(x): return x * FACTORS[0]
def edited(x): return x * {factor}
def through_a_helper(x): return edited(x)
def closing_over(function): return lambda x: function(x)
cached = functools.cache(act)
kernel = tuner.tunable({{"tile": [1]}})(lambda x, tile: x * {factor})
class Op:
    def __call__(self, x): return x * {factor}
    def method(self, x): return self(x)
class Mode(enum.Enum): A = {factor}
class Level(enum.IntEnum): A = 1
@dataclasses.dataclass(frozen=True)
class Config: size: int = 1
"""
BY_THEIR_CODE = [
    "edited",
    "through_a_helper",
    "closing_over(edited)",
    "lambda x: edited(x)",
    "functools.partial(edited, 1)",
    "[{'inner': edited}]",
    "kernel",
    "Op",
    "Op()",
    "Op().method",
    "Mode.A",
]


class Side(enum.Enum):
    LEFT = 1


def tile_of(x, argument, *, tile):
    return tile


@pytest.fixture(params=[None, lambda x, argument: argument], ids=["no key", "key"])
def tiles(request, db):
    """Plants a record for the first argument, and gives the tile that each gets. The default is 16."""
    function = tuner.tunable({"tile": [16, 32]}, key=request.param)(tile_of)

    def served(*makers):
        plant_call(db, function._call((X, makers[0]()), {}), {"tile": 32})
        return [function(X, make()) for make in makers]

    yield served
    tuner.use(None)


@pytest.fixture
def defined(monkeypatch):
    def define(expression, module_name, factor):
        monkeypatch.setitem(sys.modules, module_name, module := ModuleType(module_name))
        exec(LIBRARY.format(factor=factor), vars(module))
        return eval(expression, vars(module))

    return lambda *arguments: partial(define, *arguments)


@pytest.mark.parametrize("expression", [*BY_THEIR_CODE, "act", "cached", "Level.A", "Config()"])
def test_namesakes_from_two_modules_are_apart(tiles, defined, expression):
    first = defined(expression, "first", 2)
    assert tiles(first, defined(expression, "second", 3), first) == [32, 16, 32]


@pytest.mark.parametrize("expression", BY_THEIR_CODE)
def test_a_definition_that_was_edited_is_another(tiles, defined, expression):
    first = defined(expression, "script", 2)
    assert tiles(first, defined(expression, "script", 3), first) == [32, 16, 32]


def class_around(function):
    class Op:
        def __call__(self, x):
            return function(x)

    return Op


@pytest.mark.parametrize(
    "makers",
    [
        [lambda each=each: each for each in (torch.exp, math.exp, np.exp, torch.Tensor.exp, torch.ops.aten.exp)],
        [lambda each=each: each for each in (F.softmax, torch.softmax, torch.special.softmax)],
        [lambda each=each: each for each in (max, torch.max, np.max)],
        [lambda each=each: class_around(each)() for each in (torch.relu, torch.tanh)],
        [lambda each=each: type("Op", (), {"factor": each}) for each in (2, 3)],
        [lambda each=each: update_wrapper(partial(F.softmax, dim=each), F.softmax) for each in (0, 1)],
    ],
)
def test_namesakes_from_libraries_and_factories_are_apart(tiles, makers):
    assert tiles(*makers) == [32] + [16] * (len(makers) - 1)


def test_namesakes_under_tritons_jit_are_apart(tiles):
    jit = pytest.importorskip("triton").jit

    def doubling():
        def act(x):
            return 2 * x

        return jit(act)

    def tripling():
        def act(x):
            return 3 * x

        return jit(act)

    assert tiles(doubling, tripling, doubling) == [32, 16, 32]


def test_a_name_that_can_mean_only_one_thing_stays_as_it_was_released():
    call = tuner.tunable({"tile": [16]})(tile_of)._call((X, [Side.LEFT, torch.tanh, F.gelu, len, math]), {})
    assert call.values["argument"] == "Side.LEFT+tanh+gelu+len+math"
