"""What a template's declaration decides: which workloads it is offered, and when its records go stale."""

import pytest
import torch
from host.devices import H100

from tuner.backends.cpu.hardware import cpu_device
from tuner.definitions import Template, lazy, prepared
from tuner.errors import BadInputError
from tuner.workloads import registry
from tuner.workloads.applicability import usable_templates, why_no_template
from tuner.workloads.workload import make_workload, parse_workload

FILES = {
    "__init__.py": "",
    "launch.py": '"""Launches."""\nimport torch\nfrom . import common\nKERNEL = "kernel.c"  # beside this file\n',
    "common.py": "def tiles(n):\n    return n // 4\n",
    "unused.py": "X = 1\n",
    "kernel.c": '#include "tile.h"\nconst char* address = "http://a";  // says why\n',
    "tile.h": "#define TILE 4\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("launch.py", "Launches.", "Launches the kernel.", False),
        ("launch.py", "  # beside this file", "\n\n# A longer remark.", False),
        ("kernel.c", "// says why", "/* says\n more */", False),
        ("unused.py", "1", "2", False),
        ("common.py", "4", "8", True),
        ("kernel.c", "//a", "//b", True),
        ("tile.h", "4", "8", True),
    ],
)
def test_code_that_a_template_reaches_makes_it_stale_and_comments_do_not(tmp_path, monkeypatch, file, old, new, stale):
    def source_hash(folder, files):
        (package := tmp_path / folder / "added").mkdir(parents=True)
        for name, text in files.items():
            (package / name).write_text(text)
        monkeypatch.syspath_prepend(package.parent)
        return Template("mine", "matmul", "cpu", (), lazy("added.launch")).source_hash

    edited = FILES | {file: FILES[file].replace(old, new)}
    assert (source_hash("before", FILES) != source_hash("after", edited)) == stale


def test_a_built_in_template_finds_its_kernel_and_its_shared_code():
    names = {path.name for path in registry.templates(registry.operator("matmul"))["cpu_tiled"].source_files}
    assert {"matmul_tiled.c", "tiled.py", "blocking.py", "common.py"} <= names


@pytest.mark.parametrize(
    ("fields", "offered"),
    [
        ("bias=true", True),
        ("frozen=true", True),
        ("residual=true", False),
        ("activation=relu6", True),
        ("weights=int8", False),
    ],
)
def test_a_template_that_lists_no_extension_is_offered_no_workload_that_sets_one(monkeypatch, fields, offered):
    class Plain:
        def declines(workload, device):
            return None

    template = Template("theirs", "matmul", "cpu", ("float32",), lambda: Plain, ())
    monkeypatch.setattr(registry, "templates", lambda operator: {"theirs": template})
    workload = parse_workload(f"matmul:m=2,n=16,k=32,{fields}")
    assert usable_templates(workload, cpu_device()) == [template] * offered
    if not offered:
        assert "theirs does not implement" in why_no_template(workload, cpu_device())


@pytest.mark.parametrize(
    "text",
    [
        "matmul:m=5,n=48,k=64,bias=true,activation=relu,residual=true",
        "matmul:m=5,n=48,k=64,activation=silu,gated=true,weights=int8,dtype=bfloat16",
        "matmul:m=5,n=48,k=64,weights=int4,group=64",
        "matmul:m=5,n=48,k=64,bias=true,weights=int8,inputs=int8,dtype=float16",
        "matmul:m=5,n=48,k=64,weights=float8,inputs=float8,dtype=bfloat16",
        "matmul:m=5,n=48,k=64,activation=gelu,gated=true,frozen=true",
        "matmul:m=5,n=48,k=64,activation=silu,gated=true,norm=rms,frozen=true",
        "matmul:m=1,n=80,k=64,bias=true,n2=16,n3=32,norm=rms_1p,frozen=true,dtype=bfloat16",
        "matmul:m=2,n=80,k=64,n2=16,norm=rms,weights=int8,float32_scales=true,dtype=bfloat16",
        "matmul:m=2,n=80,k=64,n2=16,n3=16,weights=int4",
        "matmul:m=5,n=48,k=64,weights=float8,inputs=float8,scaling=tensor,fast_accum=true,dtype=bfloat16",
        "matmul:m=5,n=144,k=256,weights=float8,inputs=float8,scaling=block,dtype=bfloat16",
        "decode_attention:batch=2,heads=4,keys=9,dim=16,kv_heads=2",
        "decode_attention:batch=1,heads=2,keys=9,dim=16,rotary=8,interleaved=true,norm=rms_1p,dtype=bfloat16",
        "expanded_depthwise:batch=2,channels=3,height=9,width=8,filters=16,window=3,end_padding=1,activation=relu6,"
        "depthwise_window=3x5,depthwise_stride=2,depthwise_padding=1,depthwise_bias=true,frozen=true",
        "grouped_matmul:groups=4,m=9,n=16,k=24",
        "conv2d:batch=1,channels=8,height=5,width=6,filters=16,window=3,stride=2,end_padding=1,residual=true,frozen=true",
    ],
)
def test_new_fields_are_described_back_and_every_baseline_agrees_with_the_reference(text):
    workload = parse_workload(text)
    problem = workload.operator.problem()
    arguments = problem.make_arguments(workload, torch.Generator().manual_seed(0))
    assert make_workload(workload.operator, problem.describe(*arguments)).text == workload.text.replace(
        "frozen=true,", ""
    )
    tolerance = 1e-5 if workload["dtype"] == "float32" else 5e-2
    for call in problem.baselines(workload).values():
        [output], [expected] = call(*prepared(call, arguments)), problem.reference(*arguments)
        torch.testing.assert_close(output.double(), expected.double(), rtol=tolerance, atol=tolerance)


def test_only_a_template_that_can_scale_by_blocks_is_offered_them():
    text = "matmul:m=256,n=256,k=256,weights=float8,inputs=float8,scaling="
    by_tensor, by_block = (usable_templates(parse_workload(text + kind, "cuda"), H100) for kind in ("tensor", "block"))
    assert [each.name for each in by_block] == ["hopper_matmul"] and len(by_tensor) > 1


def test_an_operands_type_follows_the_dtype_unless_it_is_set():
    assert parse_workload("matmul:m=1,n=2,k=3,weights=bf16,dtype=bf16").text == "matmul:m=1,n=2,k=3,dtype=bfloat16"
    assert parse_workload("matmul:m=1,n=2,k=3").replace(dtype="float16")["weights"] == "float16"
    assert parse_workload("matmul:m=1,n=2,k=3,weights=int8").replace(dtype="float16")["weights"] == "int8"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("weights=float16", "weights must be int8, int4, float8 or the dtype"),
        ("inputs=int8", "need weights of the same type"),
        ("weights=int4,group=48", "group must be one of 32, 64, 128, 256"),
        ("weights=int4,group=128", "k in whole groups"),
        ("group=64", "group needs weights=int4"),
        ("gated=true,bias=true", "no bias"),
    ],
)
def test_fields_that_contradict_each_other_name_the_rule(fields, cause):
    with pytest.raises(BadInputError, match=cause):
        parse_workload(f"matmul:m=1,n=16,k=64,{fields}")


def test_no_workload_describes_a_batch_with_scales():
    a, b = torch.zeros(1, 4, 8, dtype=torch.int8), torch.zeros(1, 8, 16, dtype=torch.int8)
    arguments = a, b, None, "none", None, torch.ones(16), torch.ones(1), None, None, torch.float32
    assert registry.operator("matmul").problem().describe(*arguments) is None
