"""Keys, versions, kernels and declarations of own kernels, with planted records and no job."""

import importlib.util
import sys
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from own_support import plant_call
from support import made_up_race

import tuner
from tuner.database.records import record_of
from tuner.database.store import Database
from tuner.own_kernels.examples import Caller, Example, distinct_tensors
from tuner.own_kernels.fingerprint import SourceFingerprint
from tuner.own_kernels.pickling import PickledCode
from tuner.own_kernels.probing import holds_addresses, poison_outputs
from tuner.own_kernels.unused import unused_parameters
from tuner.space import Space
from tuner.workloads.workload import split_text

X = torch.ones(4, 6)
FILL = "void fill(float *out, unsigned char *bytes, int n, double value) { while (n--) out[n] = value * SCALE; }"


def plant_own(db, function, schedule, *args):
    plant_call(db, function._call(args, {}), schedule)


@pytest.fixture(autouse=True)
def served(db):
    Database.write(db).close()
    tuner.use(db)
    yield
    tuner.use(None)


def tile_of(x, n=1, *, tile):
    return tile


def test_a_record_is_served_only_for_its_own_arguments(db, monkeypatch):
    function = tuner.tunable({"tile": [7, 16, 32]}, where=lambda tile: tile % 2 == 0)(tile_of)
    plant_own(db, function, {"tile": 32}, X)
    assert [function(X), function(X, 1), function(n=1, x=X), function(X, tile=5)] == [32, 32, 32, 5]
    others = (X, 2), (X, 1.0), (X.double(),), (X[:2],), (X.T.contiguous().T,), (X.to("meta"),), (3,)
    assert [function(*args) for args in others] == [16] * len(others)
    monkeypatch.setenv("TUNER_DISABLE", "tile_of")
    assert function(X) == 16


@pytest.mark.parametrize("key", [None, lambda x: len(x)])
def test_an_override_is_completed_from_the_default_as_far_as_where_allows(db, key):
    @tuner.tunable(
        {"tile": [32, 64, 128], "stages": [2, 3, 1]}, where=lambda tile, stages: tile * stages <= 192, key=key
    )
    def function(x, *, tile, stages):
        return tile, stages

    plant_own(db, function, {"tile": 64, "stages": 3}, X)
    assert [function(X), function(X, tile=64), function(X, tile=128)] == [(64, 3), (64, 2), (128, 1)]
    assert function(X, tile=256, stages=2) == (256, 2)
    with pytest.raises(tuner.BadInputError, match="no schedule of function with tile=256"):
        function(X, tile=256)


@pytest.mark.parametrize("key", [None, lambda x: 1])
@pytest.mark.parametrize("holder", [lambda x: x, lambda x: [X, {"inner": x}]], ids=["bare", "nested"])
def test_a_misaligned_tensor_gets_the_default(db, key, holder):
    function, buffer = tuner.tunable({"tile": [16, 32]}, key=key)(tile_of), torch.ones(16)
    plant_own(db, function, {"tile": 32}, holder(buffer[:8]))
    assert [function(holder(buffer[start : start + 8])) for start in (0, 1, 4, 2)] == [32, 16, 32, 16]


def test_a_tensor_with_no_address_gets_the_default(db):
    function = tuner.tunable({"tile": [16, 32]})(tile_of)
    plant_own(db, function, {"tile": 32}, X[0])
    assert torch.equal(torch.vmap(lambda row: row * function(row))(X), 16 * X)


@pytest.mark.slow
def test_a_compiled_caller_gets_the_record_too(db, recwarn):
    function = tuner.tunable({"tile": [16, 32]})(tile_of)
    plant_own(db, function, {"tile": 32}, X)
    compiled = torch.compile(lambda x: x * function(x + 1), backend="eager")
    assert torch.equal(compiled(X), 32 * X)
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


def test_tuning_on_several_device_models_returns_the_record_of_the_arguments_device(monkeypatch):
    own = record_of(made_up_race("softmax:rows=1,cols=1"))
    first, second = (replace(own, device=name) for name in ("One model", "Another"))
    for records, expected in (([first, own, second], own), ([first, second], first)):
        monkeypatch.setattr("tuner.job.api.tune", Mock(return_value=records))
        assert tuner.tunable({"tile": [1]})(tile_of).tune(X) == expected


def test_a_key_puts_sizes_in_buckets_and_keeps_dtypes_apart(db):
    function = tuner.tunable({"tile": [16, 32]}, key=lambda x, n=1: {"Rows": len(x).bit_length()})(tile_of)
    plant_own(db, function, {"tile": 32}, X)
    assert [function(torch.ones(rows), 9) for rows in (3, 4, 7, 8)] == [16, 32, 32, 16]
    assert function(X.double()) == 16
    assert function.lookup(X).workload == "tile_of:rows=3,x=float32"


def test_any_arguments_give_a_well_formed_text_that_no_operator_owns():
    @tuner.tunable({"tile": [1]})
    def softmax(N, n, *rest, tile, **options):
        pass

    text = softmax._call((X, "a, b=c", [X, (3, 3)], None, len), {"Mode": {"k": torch.half}}).text
    name, fields = split_text(text)
    assert (name, list(fields)) == ("own.softmax", ["n", "n_", "rest", "mode"])
    assert " " not in text and text.count("=") == 4


MODULE = """
import tuner
from pathlib import Path
kernel = tuner.Kernel(Path(__file__).with_name("fill.c"), "fill")
FACTOR = 2
calls = 0

def helper(x):
    return x * FACTOR

@tuner.tunable({"tile": [16, 32]}, reference=lambda x: x + x)
def function(x, *, tile):
    global calls
    calls += 1
    return tile, helper(x), kernel
"""


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("[16, 32]", "[16, 32, 64]", False),
        ("def helper", "# A comment.\n\ndef helper", False),
        ("calls = 0", "calls = 5", False),
        ("return tile,", "return +tile,", True),
        ("x * FACTOR", "FACTOR * x", True),
        ("FACTOR = 2", "FACTOR = 3", True),
        ("x + x", "x - x", True),
        ("value * SCALE", "value + SCALE", True),
        ("SCALE 1", "SCALE 2", True),
    ],
)
def test_editing_code_makes_a_record_stale_and_editing_the_space_does_not(db, tmp_path, recwarn, old, new, is_stale):
    def load(folder, old="", new=""):
        folder.mkdir()
        for name, text in {
            "own.py": MODULE,
            "fill.c": f'#include "scale.h"\n{FILL}',
            "scale.h": "#define SCALE 1",
        }.items():
            (folder / name).write_text(text.replace(old, new))
        spec = importlib.util.spec_from_file_location("own", folder / "own.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.function

    plant_own(db, load(tmp_path / "before"), {"tile": 32}, X)
    assert load(tmp_path / "after", old, new)(X)[0] == (16 if is_stale else 32)
    assert ["stale" in str(warning.message) for warning in recwarn] == [True] * is_stale


def test_code_with_no_source_has_a_version_too():
    def digest(text):
        return SourceFingerprint([eval(text, {"__name__": "__main__"})]).digest

    assert digest("lambda x: x + 1") == digest("\n\nlambda x:   x + 1") != digest("lambda x: x + 2")


@pytest.mark.parametrize(
    ("space", "options", "cause"),
    [
        ({}, {}, "at least one parameter"),
        ({"tile": 4}, {}, "list of values"),
        ({"tile": [(1, 2)]}, {}, "numbers, strings"),
        ({"tiles": [1]}, {}, "did you mean 'tile'"),
        ({"tile": [1]}, {"where": lambda tiles: True}, "did you mean 'tile'"),
        ({"tile": [1]}, {"where": lambda tile: False}, "allows no schedule"),
        ({"tile": [1]}, {"mutates": "y"}, "unknown parameter"),
        ({"tile": [1]}, {"tolerance": 0.1}, "rtol, atol"),
        ({"tile": [1]}, {"sources": ["absent.c"]}, "cannot read"),
    ],
)
def test_a_bad_declaration_is_named(space, options, cause):
    with pytest.raises(tuner.BadInputError, match=cause):
        tuner.tunable(space, **options)(tile_of)


def test_a_kernel_converts_scalars_as_its_source_declares_them():
    kernel, out = tuner.Kernel.from_text(FILL, "fill"), torch.zeros(3)
    kernel(out, None, 2, 3, scale=0.5)
    assert out.tolist() == [1.5, 1.5, 0]
    assert kernel.source({"scale": 1, "unused": 2}, "avx2") == kernel.source({"scale": 1, "unused": 3}, "avx2")
    mistakes = {
        "takes 4 arguments": (out,),
        "tensor of torch.int32": (out.int(), None, 1, 1),
        "tensor on meta": (out.to("meta"), None, 1, 1),
        "does not fit": (out, None, 2**31, 1),
        "type float": (out, None, 1.5, 1),
    }
    for cause, arguments in mistakes.items():
        with pytest.raises(tuner.BadInputError, match=cause):
            kernel(*arguments, scale=0.5)
    with pytest.raises(tuner.BadInputError, match="defines no function 'fil'"):
        tuner.Kernel.from_text(FILL, "fil")


def test_probing_finds_written_arguments_and_poisons_only_what_is_overwritten():
    def run(tensors):
        source, rows, out, counts = tensors
        out[:2] = source[rows]
        counts += 1

    tensors = torch.tensor([5.0, 6.0]), torch.tensor([1, 0]), torch.tensor([6.0, 5.0, 9.0]), torch.tensor([3])
    assert poison_outputs(run, tensors, ()) == {2, 3}
    assert [tensor.nan_to_num(-1).tolist() for tensor in tensors] == [[5, 6], [1, 0], [-1, -1, 9], [3]]


def test_addresses_are_told_from_indices_hashes_and_times():
    assert all(map(holds_addresses, (torch.tensor([[X.data_ptr(), 0, 24]]), [torch.tensor([X.data_ptr()])])))
    hashes = torch.randint(-(2**63), 2**63 - 1, (1000,), generator=torch.Generator().manual_seed(0))
    others = torch.arange(0, 2**31, 2**20), hashes, torch.zeros(3).long(), torch.tensor([17 * 10**17]), 2**33, X
    assert not any(map(holds_addresses, others))


@dataclass(frozen=True)
class Held:
    value: object


def test_an_example_keeps_holders_and_overlaps_and_poisons_no_input():
    memory = torch.arange(6.0)
    args = Held([memory[:4]]), memory[2:]
    tensors = distinct_tensors(args)
    copies = Example.of(tensors, outputs=[args[1]]).arguments(torch.device("cpu"))
    held, output = Caller(args, {}, tensors)(lambda *given: given, copies)
    assert (held.value[0].tolist(), output.nan_to_num(-1).tolist()) == ([0, 1, 2, 3], [2, 3, -1, -1])
    output.zero_()
    assert (held.value[0].tolist(), memory.tolist()) == ([0, 1, 0, 0], list(range(6)))


def test_a_record_of_separate_tensors_is_not_served_in_place(db):
    function, memory = tuner.tunable({"tile": [16, 32]}, outputs="n")(tile_of), torch.ones(16)
    plant_own(db, function, {"tile": 32}, memory[:8], torch.ones(8))
    assert [function(memory[:8], memory[start : start + 8]) for start in (8, 4, 0, 8)] == [32, 16, 16, 32]


class Options:
    def __init__(self, causal):
        self.causal, self.owner = causal, self

    def apply(self):
        return self.causal


class Slotted:
    __slots__ = ("causal",)

    def __init__(self, causal):
        self.causal = causal


@pytest.mark.parametrize("key", [None, lambda x, n: n])
@pytest.mark.parametrize(
    "make",
    [
        Options,
        Slotted,
        Held,
        lambda value: SimpleNamespace(inner=[Options(value)]),
        lambda value: Options(value).apply,
        lambda value: lambda: value,
        lambda value: partial(max, value),
        lambda value: {value, 3},
        lambda value: [[1, 2], [3]] if value == 1 else [[1], [2, 3]],
        range,
        bytes,
    ],
)
def test_objects_of_one_class_get_records_by_what_they_hold(db, key, make):
    function = tuner.tunable({"tile": [16, 32]}, key=key)(tile_of)
    plant_own(db, function, {"tile": 32}, X, make(1))
    assert [function(X, make(value)) for value in (1, 2, 1)] == [32, 16, 32]


def test_an_object_that_changes_between_calls_loses_its_record(db):
    function, options = tuner.tunable({"tile": [16, 32]})(tile_of), Options(True)
    plant_own(db, function, {"tile": 32}, X, options)
    before, options.causal = function(X, options), False
    assert (before, function(X, options)) == (32, 16)


def test_objects_that_the_user_keys_on_count_by_value(db):
    function = tuner.tunable({"tile": [16, 32]}, key=lambda x, n: n)(tile_of)
    for recorded, other in ((Held(1), Held(2)), (torch.channels_last, torch.contiguous_format), (b"a", b"b")):
        plant_own(db, function, {"tile": 32}, X, recorded)
        assert (function(X, recorded), function(X, other)) == (32, 16)


@pytest.mark.parametrize(
    ("body", "defined"),
    [
        ("int f(int n) { return tile; }", ["tile"]),
        ("int f(int n) { return 2 * tile + TILE; }", ["TILE"]),
        ("#if tile > 4 || TILE\n#endif\nint f(int n) { return 0; }", ["TILE", "tile"]),
        ("int f(int n) {\n#pragma unroll tile\n}", ["tile"]),
        ("int f(my_type tile) { return tile; }", []),
        ("int f(int n) { int a = 1, tile = n; return tile; }", []),
        ("int f(thing *p) { return p->tile; } // tile", []),
    ],
)
def test_a_keyword_is_defined_as_it_is_spelt_only_where_it_names_a_macro(body, defined):
    assert [name for name, _ in tuner.Kernel.from_text(body, "f").source({"tile": 8}, "avx2").defines] == defined


def test_a_parameter_is_unused_only_if_neither_the_function_nor_its_kernel_reads_it():
    kernel = tuner.Kernel.from_text(FILL, "fill")

    def function(x, *, ignored, misspelt, in_python):
        kernel(x[:in_python], None, 1, 1.0, scale=1, misspelt=misspelt, in_python=in_python)

    space = Space(dict.fromkeys(("ignored", "misspelt", "in_python"), (1, 2)))
    assert list(unused_parameters(function, space, [space.default()], "avx2")) == ["ignored", "misspelt"]


def test_the_first_releases_keys_and_versions_still_hold(db):
    kernel = tuner.Kernel.from_text(FILL, "fill")

    @tuner.tunable({"scale": [1, 2]}, mutates="x", tolerance=(0, 1e-3), sources=[kernel])
    def fill(x, options, *, scale):
        kernel(x, None, 3, 0.5, scale=scale)

    found = fill._call((X.T, torch.relu), {}).resolve(db).workload
    assert (found.text, found.operator.templates[0].source_hash) == (
        "fill:x=6x4:float32:strides1x6,options=relu",
        "7a4ea2f380e6c2bd",
    )


@pytest.mark.parametrize("file", ["/home/user/mine.py", "/opt/site-packages/mine.py"])
@pytest.mark.parametrize(
    "text",
    [
        "class Launcher:\n def run(self): return EDITED\nlauncher = Launcher()\ndef root(): return launcher.run()",
        "class Base:\n @staticmethod\n def run(): return EDITED\nclass Sub(Base): pass\ndef root(): return Sub.run()",
        "class Sizes:\n @property\n def tile(self): return EDITED\ndef root(): return Sizes().tile",
        "class Sizes:\n TILE = EDITED\ndef root(): return Sizes.TILE",
        "def helper(): return EDITED\ndef root(): return helper()",
    ],
)
def test_an_edit_of_a_class_or_a_helper_changes_the_version_wherever_the_code_is_installed(monkeypatch, file, text):
    def version(edit):
        monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
        module.__file__ = file
        exec(compile(text.replace("EDITED", edit), file, "exec"), vars(module))
        return SourceFingerprint([module.root]).digest

    assert version("1") == version("1") != version("2")


def test_a_module_goes_to_a_worker_without_what_torch_compiled_in_it(monkeypatch):
    class Launched:
        def __init__(self, graph, inputs):
            self.graph = graph

        def __call__(self, *inputs):
            return self.graph(*inputs)

        def __getstate__(self):
            raise AssertionError("pickle should not be called with after make_launchers()")

    monkeypatch.setitem(sys.modules, "helpers", helpers := ModuleType("helpers"))
    exec("FACTOR = 2\ndef scale(x): return FACTOR * x\ndef other(x): return x.sin()", vars(helpers))
    torch.compile(helpers.other, backend=Launched)(X)
    code = PickledCode(lambda x: helpers.scale(x) + helpers.FACTOR)
    code.seal()
    assert code.fresh_copy()(3) == 8
