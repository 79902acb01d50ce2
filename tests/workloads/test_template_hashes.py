"""Which edits make which templates' records stale."""

import dataclasses
from pathlib import Path

import pytest
from ray import cloudpickle

import tuner
from tuner import definitions
from tuner.definitions import Template, lazy
from tuner.errors import TunerError
from tuner.support import code_digest
from tuner.workers import actor
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

ROOT = Path(tuner.__file__).parents[1]
WATCHED = ("cpu_direct", "cpu_tiled", "hopper_matmul", "portable_matmul", "triton_matmul")
SHARED = """
from functools import cache
from math import gcd, lcm
WIDTH, HEIGHT = 4, 5
TABLE = {}
TABLE["filled"] = 6

def register(function):
    TABLE["registered"] = function

@register
def registered():
    return 7

def tiles(n):
    return gcd(n, WIDTH) + len(TABLE)

@cache
def unused(n):
    return lcm(n, 8), "other.c"
"""


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("8", "9", False),
        ("gcd, lcm", "gcd, isqrt as lcm", False),
        ("gcd, lcm", "lcm as gcd, lcm", True),
        ("4", "9", True),
        ("6", "9", True),
        ("7", "9", True),
    ],
)
def test_of_an_imported_module_only_what_is_reached_counts(tmp_path, monkeypatch, old, new, stale):
    def template(folder, shared):
        (package := tmp_path / folder / "added").mkdir(parents=True)
        files = {"__init__.py": "", "launch.py": "from .shared import tiles\n", "shared.py": shared, "other.c": ""}
        for name, text in files.items():
            (package / name).write_text(text)
        monkeypatch.syspath_prepend(package.parent)
        return Template("mine", "matmul", "cpu", (), lazy("added.launch"))

    before = template("before", SHARED).source_hash
    after = template("after", SHARED.replace(old, new))
    assert (before != after.source_hash) == stale
    assert [path.name for path in after.source_files] == ["launch.py", "shared.py"]


def hashes():
    templates = (each for name in ("matmul", "conv2d") for each in registry.operator(name).templates)
    return {each.name: dataclasses.replace(each).source_hash for each in templates if each.name in WATCHED}


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("search_spaces/gpu_templates.py", "sm_90", "sm_91", []),
        ("search_spaces/conv2d/__init__.py", '"groups"', '"sets"', []),
        ("tuner/backends/cuda/tensor_maps.py", "_L2_256_BYTES = 3", "_L2_256_BYTES = 2", ["hopper_matmul"]),
        ("tuner/backends/cuda/triton_module.py", "_L2_128_BYTES = 2", "_L2_128_BYTES = 3", ["triton_matmul"]),
        ("tuner/backends/cuda/compiler.py", "c++17", "c++20", ["hopper_matmul", "portable_matmul"]),
        ("tuner/backends/cpu/compiler.py", "-O2", "-O3", ["cpu_direct", "cpu_tiled"]),
        ("tuner/program/launch.h", "<= 13010", "<= 13020", ["hopper_matmul", "portable_matmul", "triton_matmul"]),
    ],
)
def test_an_edit_makes_stale_the_templates_whose_results_it_decides(tmp_path, monkeypatch, file, old, new, stale):
    before, text, edited = hashes(), (ROOT / file).read_text(), tmp_path / Path(file).name
    assert old in text
    edited.write_text(text.replace(old, new))
    for owner, name in ((code_digest, "_statements"), (definitions, "with_headers")):
        read = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda path, read=read: read(edited if path == ROOT / file else path))
    assert sorted(name for name, value in hashes().items() if value != before[name]) == stale


def test_a_worker_hashes_nothing_unless_its_files_differ_from_the_drivers(monkeypatch):
    workload = parse_workload("softmax:rows=2,cols=3")
    packed = actor.pack(workload)
    _, files, expected = cloudpickle.loads(packed)
    other_files = dict.fromkeys(files, "other bytes")
    assert actor.unpack(cloudpickle.dumps((workload, other_files, expected))) == workload
    with pytest.raises(TunerError, match="another version"):
        actor.unpack(cloudpickle.dumps((workload, other_files, dict.fromkeys(expected, "other code"))))
    monkeypatch.delattr(actor, "_source_hashes")
    assert actor.unpack(packed) == workload
