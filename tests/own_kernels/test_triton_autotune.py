"""`tuner.triton.autotune`, on a GPU or in Triton's interpreter."""

import math
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from database_samples import make_database, trial
from own_support import plant_call

import tuner
from tuner.database.exchange import read_rows
from tuner.database.exporting import export
from tuner.database.rows import Trial
from tuner.database.store import Database

if not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET")):
    pytest.skip("needs a GPU, or TRITON_INTERPRET=1 before Triton is imported", allow_module_level=True)
triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.runtime import _allocation  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from tuner.own_kernels.triton_configs import ListedConfigs  # noqa: E402
from tuner.triton import autotune  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N = 256
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def served(db, monkeypatch):
    monkeypatch.setattr("tuner.runtime.settings._warned", set())
    tuner.use(db)
    yield
    tuner.use(None)


def trials(db):
    with Database.read(db) as database:
        return {trial.schedule["BLOCK"]: trial.status for trial in database.rows(Trial)}


@triton.jit
def twice(values):
    return 2 * values


@triton.jit
def double_and_sum(x, out, total, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(out + at, twice(values), at < (n // 2 if BLOCK == 256 else n))
    tl.atomic_add(total, tl.sum(values))


def grid(meta):
    return (triton.cdiv(N, meta["BLOCK"]),)


def arguments():
    x = torch.ones(N, device=DEVICE)
    return x, 2 * x, torch.zeros(1, device=DEVICE), N


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def plant(db, kernel, given, config, **changes):
    call = kernel._call(dict(zip(kernel.arg_names, given, strict=False)), kernel.searched(kernel.configs))
    plant_call(db, call, {name: config.all_kwargs()[name] for name in call.code.space.parameters}, trials=9, **changes)


@slow
def test_a_first_call_tunes_checks_and_stores(db, ray_session, monkeypatch):
    def declared():
        rules = {"early_config_prune": lambda configs, named: [c for c in configs if c.kwargs["BLOCK"] <= named["n"]]}
        return autotune(configs(8, 16, 128, 256, 512), ["n"], rules, reset_to_zero=["total"])(double_and_sum)

    kernel, (x, out, total, n) = declared(), arguments()
    with pytest.warns(tuner.TunerWarning) as caught:
        kernel[grid](x, out, total, n)
    assert any("disagree" in str(each.message) and "BLOCK: 256" in str(each.message) for each in caught)
    assert (total.item(), out.tolist()) == (N, [2] * N)
    # The output held the right answer already, which must not hide that 256 writes only half of it.
    assert trials(db) == {8: "run_error", 16: "ok", 128: "ok", 256: "wrong"}

    monkeypatch.setattr("tuner.job.api.tune", None)
    (again := declared())[grid](*arguments())
    assert again.best_config == kernel.best_config
    with Database.read(db) as database:
        (race,) = database.newest_races()
    assert DEVICE == "cuda" or race.disturbed or kernel.best_config.kwargs == {"BLOCK": 128}


@slow
def test_a_space_a_reference_and_hooks_that_restore_the_outputs(db, ray_session):
    def undo(named, exception):
        named["out"].zero_()

    options = {"pre_hook": lambda named: named["total"].zero_(), "post_hook": undo}
    options["reference"] = lambda named: (2 * named["x"].double(), named["x"].sum(0, keepdim=True))
    space = {"BLOCK": [128, 256, 512], "num_warps": [2]}
    kernel = autotune(key=["n"], space=space, where=lambda BLOCK: BLOCK <= N, **options)(double_and_sum)
    with pytest.warns(tuner.TunerWarning, match=r"BLOCK: 256.*\(wrong\)"):
        kernel[grid](*arguments())
    assert trials(db) == {128: "ok", 256: "wrong"}
    assert kernel.best_config.num_warps == 2


@slow
def test_it_gives_the_results_hook_calls_and_pruned_lists_that_triton_does(db, ray_session, tmp_path, capsys):
    def observed(decorator, log):
        def note(*words):
            with log.open("a") as file:
                print(*words, file=file)

        def pre_hook(named, reset_only=False):
            note("reset" if reset_only else "pre", sorted(named))
            named["total"].zero_()

        def shrink(configs, named, **kwargs):
            note("prune", sorted(named), sorted(kwargs))
            return [triton.Config({"BLOCK": min(c.kwargs["BLOCK"], 128)}, pre_hook=c.pre_hook) for c in configs[1:]]

        kernel = decorator(
            configs(8, 16, 32, 64, 512, pre_hook=lambda named: note("config", sorted(named))),
            ["n", "no such argument"],
            {"early_config_prune": shrink, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 0.45},
            pre_hook=pre_hook,
            post_hook=lambda named, exception: note("post", exception),
            do_bench=lambda call, quantiles: call() or [1.0] * 3,
        )(double_and_sum)
        x, out, total, n = arguments()
        with triton.knobs.autotuning.scope():
            triton.knobs.autotuning.print = True
            for _ in range(2):
                kernel[grid](x, out.zero_(), total, n=n)
        lines = log.read_text().splitlines()
        printed = sorted(line for line in capsys.readouterr().out.splitlines() if not line.startswith(("fin", "best")))
        facts = list(kernel.cache), kernel.keys, kernel.base_fn, len(kernel.configs), out.tolist(), total.item()
        assert list(kernel.cache.values()) == [kernel.best_config]
        assert lines[1:-3] == lines[1:4] * ((len(lines) - 4) // 3)
        return facts, lines[:4], lines[-3:], printed, sorted(c.kwargs["BLOCK"] for c in kernel.configs_timings)

    assert observed(autotune, tmp_path / "ours") == observed(triton.autotune, tmp_path / "tritons")
    assert trials(db) == {128: "ok", 64: "ok"}


@triton.jit
def add_through_table(table, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, second = tl.load(table).to(tl.pointer_type(tl.float32)), tl.load(table + 1).to(tl.pointer_type(tl.float32))
    tl.store(out + at, tl.load(first + at) + tl.load(second + at))


def test_a_table_of_addresses_gets_a_warning_and_the_first_config(db):
    x, y, _, _ = arguments()
    table, out = torch.tensor([x.data_ptr(), y.data_ptr()], device=DEVICE), torch.zeros_like(x)
    kernel = autotune(configs(64, 128), [])(add_through_table)
    with pytest.warns(tuner.TunerWarning, match="table holds addresses"):
        kernel[grid](table, out)
    assert (out.tolist(), kernel.best_config) == ([3] * N, kernel.configs[0])


@slow
def test_a_kernel_that_crashes_takes_only_a_worker_with_it(db, ray_session):
    caller = os.getpid()
    kernel = autotune(configs(64, 128), [], pre_hook=lambda named: os.getpid() == caller or os.abort())(double_and_sum)
    with pytest.warns(tuner.TunerWarning, match="cannot tune double_and_sum"):
        kernel[grid](*(given := arguments()))
    assert given[2].item() == N


@triton.jit
def accumulate(x, total, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    total.store([start], total.load([start]) + x.load([start]))


@triton.jit
def accumulate_plain(x, total, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    total.store([start], total.load([start]) + tl.load(x + start + tl.arange(0, BLOCK)))


def set_block_shapes(named):
    for value in named.values():
        if isinstance(value, TensorDescriptor):
            value.block_shape = [named["BLOCK"]]


@slow
@pytest.mark.parametrize("function", [accumulate, accumulate_plain], ids=["only descriptors", "beside a tensor"])
def test_descriptors_are_tuned_on_copies(db, ray_session, function):
    x, total = torch.ones(N, device=DEVICE), torch.zeros(N, device=DEVICE)
    source = TensorDescriptor.from_tensor(x, [16]) if function is accumulate else x
    kernel = autotune(configs(64, 128, pre_hook=set_block_shapes), [])(function)
    kernel[grid](source, TensorDescriptor.from_tensor(total, [16]))
    assert (total.tolist(), trials(db)) == ([1] * N, {64: "ok", 128: "ok"})


@triton.jit
def partial_sums(x, sums, BLOCK: tl.constexpr):
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@slow
def test_configs_that_disagree_draw_a_warning_and_can_be_compared(db, ray_session):
    def launched(**options):
        x, sums = torch.arange(N, device=DEVICE).float(), torch.zeros(16, device=DEVICE)
        autotune(configs(16, 64, 256), [], **options)(partial_sums)[grid](x, sums)
        assert sums.sum() == x.sum()
        return list(trials(db).values())

    with pytest.warns(tuner.TunerWarning, match="disagree.*`reference=`.*`compare=`"):
        assert launched() == ["ok", "wrong", "wrong"]
    assert launched(compare=lambda named: named["sums"].sum(), reference=lambda named: named["x"].sum()) == ["ok"] * 3


@triton.constexpr_function
def half_of(size):
    return size // 2


@triton.jit
def convert(x, out, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at).to(TYPE).to(tl.float32) * (2 if half_of(BLOCK) == 16 else 1)
    tl.store(out + at, values.to(out.dtype.element_ty))


@slow
@pytest.mark.filterwarnings("ignore:the configs of convert disagree")
def test_float8_a_constexpr_function_and_the_allocator_reach_the_worker(db, ray_session, request):
    def needs_the_allocator(named, reset_only=False):
        from triton.runtime._allocation import _allocator

        assert len(_allocator.get()(8, 16, None)) == 8

    token = _allocation._allocator.set(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
    request.addfinalizer(lambda: _allocation._allocator.reset(token))
    x, out = torch.full((N,), 1.5, device=DEVICE), torch.empty(N, dtype=torch.float8_e4m3fn, device=DEVICE)
    autotune(configs(128, 64, 32), ["TYPE"], pre_hook=needs_the_allocator)(convert)[grid](x, out, tl.float16)
    assert (out.float().tolist(), trials(db)) == ([1.5] * N, {128: "ok", 64: "ok", 32: "wrong"})


def test_types_in_a_key_and_in_descriptors_have_records_of_their_own(db):
    kernel, x = autotune(configs(128, 64), ["TYPE"], tune_on_first_call=False)(convert), arguments()[0]
    plant(db, kernel, (x, x, tl.float16), kernel.configs[1])
    for dtype, block in ((tl.float16, 64), (tl.float32, 128), (tl.float16, 64)):
        kernel[grid](x, x.clone(), dtype)
        assert kernel.best_config.kwargs["BLOCK"] == block
    described = ({"x": x, "out": TensorDescriptor.from_tensor(each, [16])} for each in (x, x.half()))
    texts = [kernel._call(named, kernel.searched(kernel.configs)).text for named in described]
    assert texts == ["convert:x=float32", "convert:x=float32,out=float16"]


def test_the_cache_may_be_preset_and_cleared(db):
    kernel = autotune(configs(32, 64, 128), ["n"], tune_on_first_call=False)(double_and_sum)
    plant(db, kernel, arguments(), kernel.configs[1])

    def launched():
        kernel[grid](*arguments())
        return kernel.best_config.kwargs["BLOCK"]

    assert launched() == 64
    kernel.cache[N, *["torch.float32"] * 3] = kernel.configs[2]
    assert launched() == 128
    kernel.cache.clear()
    assert (launched(), len(kernel.cache)) == (64, 1)


@pytest.mark.filterwarnings("ignore:there is no tuning database")
@pytest.mark.parametrize("reason", ["argument", "variable", "capture"])
def test_it_does_not_tune_when_told_not_to_or_under_capture(db, monkeypatch, reason):
    monkeypatch.setenv("TUNER_AUTOTUNE", "0" if reason == "variable" else "1")
    monkeypatch.setattr("tuner.triton.capturing", lambda torch_device: reason == "capture")
    hooked = []
    listed = [triton.Config({"BLOCK": 64}, pre_hook=lambda named: hooked.append(named["BLOCK"])), *configs(128)]
    kernel, given = autotune(listed, ["n"], tune_on_first_call=reason != "argument")(double_and_sum), arguments()
    kernel[grid](*given)
    assert (given[2].item(), hooked, db.exists()) == (N, [64], False)


@pytest.mark.filterwarnings("ignore:the record of .* is stale")
@pytest.mark.parametrize("may_tune", [False, True])
def test_a_stored_winner_that_is_now_pruned_does_not_run(db, monkeypatch, may_tune):
    listed, tuned = configs(32, 64, 128), []

    def launched(kept):
        rules = {"early_config_prune": lambda configs, named: configs[:kept]}
        kernel = autotune(listed, ["n"], rules, tune_on_first_call=may_tune)(double_and_sum)
        monkeypatch.setattr(kernel, "_tune", lambda call, named, configs, candidates: tuned.append(candidates))
        kernel[grid](*arguments())
        return kernel.best_config.kwargs["BLOCK"]

    plant(db, autotune(listed, ["n"])(double_and_sum), arguments(), listed[2])
    assert (launched(kept=3), tuned) == (128, [])
    assert (launched(kept=2), tuned) == (32, [listed[:2]] * may_tune)


@pytest.mark.parametrize("fails", [False, True])
def test_a_provisional_record_is_raced_again_once_in_a_process(db, monkeypatch, recwarn, fails):
    job, listed = Mock(side_effect=tuner.TunerError("read-only") if fails else None), configs(32, 64)
    monkeypatch.setattr("tuner.own_kernels.front.OwnCall.tune", job)
    plant(db, autotune(listed, ["n"])(double_and_sum), arguments(), listed[1], interrupted=True)
    for _ in range(2):
        (kernel := autotune(listed, ["n"])(double_and_sum))[grid](*arguments())
        assert (job.call_count, kernel.best_config) == (1, listed[1])
    assert any("cannot race double_and_sum again" in str(each.message) for each in recwarn) == fails


def test_configs_of_any_variety_come_back_from_their_schedules():
    varied = [triton.Config(dict.fromkeys("ABCDEFGH", size) | {"TYPE": tl.float16}) for size in range(6)]
    for listed in (varied, [*varied[:2], triton.Config({"OTHER": twice}, num_warps=8)]):
        known = ListedConfigs(listed[:1], listed)
        assert known.config(known.space.default()) is listed[0]
        assert sorted(id(known.config(schedule)) for schedule in known.space.legal()) == sorted(map(id, listed))


@pytest.mark.parametrize("fill", [-math.inf, math.nan, -sys.float_info.max])
def test_a_config_with_an_extreme_constant_comes_back_from_the_database_and_its_export(db, tmp_path, fill):
    listed = [triton.Config({"FILL": fill, "BLOCK": block}) for block in (16, 64)]
    known = ListedConfigs(listed, listed)
    schedule = dict(known.space.default())
    make_database(db, [trial(8, schedule=schedule), trial(8, schedule=schedule | {"FILL": fill})])
    export(read_rows(db), exported := tmp_path / "all.jsonl", db)
    schedules = [row.schedule for row in read_rows(exported)]
    assert [(known.space.allows(each), known.config(each)) for each in schedules] == [(True, listed[0])] * 2


def test_mistakes_are_named_with_the_types_that_triton_raises():
    with pytest.raises(tuner.BadInputError, match="did you mean 'total'"):
        autotune(configs(16), ["n"], reset_to_zero=["totals"])(double_and_sum)
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        autotune(configs(16, 32), ["n"])(double_and_sum)[grid](*arguments(), BLOCK=16)
    with pytest.raises(triton.runtime.errors.AutotunerError, match="no config"):
        autotune(configs(16, 32), [], {"early_config_prune": lambda *_: []})(double_and_sum)[grid](*arguments())


@slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_caller_and_wrap_triton_run_the_record(db, fullgraph):
    kernel = autotune(configs(16, 256), [], tune_on_first_call=False)(partial_sums)
    x = torch.ones(N, device=DEVICE)
    plant(db, kernel, (x, x), kernel.configs[1])

    def first_sum(x):
        sums = x.new_zeros(16)
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x + 1, sums)
        return sums[0] + 1

    torch.compiler.reset()
    assert torch.compile(first_sum, fullgraph=fullgraph, backend="aot_eager")(x) == 2 * 256 + 1
    torch.library.wrap_triton(kernel)[grid](x, sums := x.new_zeros(16))
    assert sums[0] == 256


@slow
@pytest.mark.parametrize("route", ["dynamo", "wrap_triton"])
@pytest.mark.parametrize(
    "declared", [{"configs": configs(16, 32, 64)}, {"space": {"BLOCK": [16, 32, 64]}}], ids=["listed", "space"]
)
def test_torchs_own_launch_of_a_gpu_kernel_is_left_the_records_config(db, monkeypatch, route, declared):
    """The kernel is Triton's real one and is only traced, so this needs no GPU."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
    from torch.fx.experimental.proxy_tensor import make_fx

    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    kernel = autotune(key=["n"], **declared)(triton.JITFunction(double_and_sum.fn))
    plant(db, kernel, arguments(), configs(32)[0])

    def blocks(size):
        def launch(x, out, total):
            (kernel if route == "dynamo" else torch.library.wrap_triton(kernel))[grid](x, out, total, x.shape[0])

        graphs, given = [], [torch.ones(size, device=DEVICE) for _ in range(3)]
        torch.compiler.reset()
        if route == "dynamo":
            torch.compile(
                launch, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or (lambda *_: ())
            )(*given)
        else:
            graphs.append(make_fx(launch, tracing_mode="symbolic")(*given))
        (index,) = (node.kwargs["kernel_idx"] for node in graphs[0].graph.nodes if "kernel_idx" in node.kwargs)
        return [config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(index).configs]

    assert (blocks(N), blocks(100)) == ([32], [16] if "space" in declared else [16, 32, 64])


@slow
def test_the_triton_example(db, ray_session, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/triton_matmul.py"), run_name="__main__")
    assert "BLOCK_M" in capsys.readouterr().out
    with Database.read(db) as database:
        assert {(trial.schedule["BLOCK_M"], trial.status) for trial in database.rows(Trial)} == {
            (size, "ok") for size in (32, 64, 128)
        }
