import random

import pytest
import torch

from tuner.errors import BadInputError
from tuner.space import Space
from tuner.support.units import parse_bytes, parse_seconds
from tuner.workloads import registry
from tuner.workloads.filters import parse_filter
from tuner.workloads.workload import make_workload, parse_workload


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("matmul:k=3,n=2,m=1", "matmul:m=1,n=2,k=3,dtype=float32"),
        (" MatMul: M = 1, n=2.0,k=3, layout=NT, bias=no, dtype=half,", "matmul:m=1,n=2,k=3,dtype=float16"),
        ("matmul:m=1,n=2,k=3,dtype=torch.bfloat16,bias=1", "matmul:m=1,n=2,k=3,bias=true,dtype=bfloat16"),
        (
            "conv2d:batch=1,channels=2,height=9,width=9,filters=4,window=3x3,stride=1x2,padding=0",
            "conv2d:batch=1,channels=2,height=9,width=9,filters=4,window=3,stride=1x2,dtype=float32",
        ),
        (
            "attention:batch=1,heads=4,queries=2,keys=3,dim=64,kv_heads=4",
            "attention:batch=1,heads=4,queries=2,keys=3,dim=64,dtype=float32",
        ),
    ],
)
def test_a_workload_has_one_text(written, canonical):
    assert parse_workload(written).text == parse_workload(canonical).text == canonical


def test_the_device_decides_an_omitted_dtype():
    assert parse_workload("softmax:rows=1,cols=2", "cuda")["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("matmul:m=1,m=2,n=1,k=1", "m is given twice"),
        ("matmul:m=1.5,n=1,k=1", "whole number"),
        ("matmul:m=1.000,n=1,k=1", "whole number"),
        ("matmul:m=4294967296,n=1,k=1", "whole number"),
        ("matmul:m,n=1,k=1", "expected name=value"),
        ("matmul:m=1,n=1,k=1,tf32=true,dtype=fp16", "tf32 needs"),
        ("conv2d:batch=1,channels=1,height=2,width=2,filters=1,window=3", "window is larger"),
        ("attention:batch=1,heads=4,queries=2,keys=3,dim=64,kv_heads=3", "must divide heads"),
    ],
)
def test_a_bad_workload_names_its_cause(text, cause):
    with pytest.raises(BadInputError, match=cause):
        parse_workload(text)


@pytest.mark.parametrize("seed", range(40))
def test_the_key_of_a_workloads_own_arguments_is_that_workload(seed):
    generator = random.Random(seed)
    operator = generator.choice(
        [registry.operator(n) for n in ("matmul", "conv2d", "attention", "softmax", "rms_norm")]
    )
    given = {field.name: generator.randint(3, 9) for field in operator.fields if field.default is None}
    options = {"layout": ["nn", "nt", "tn", "tt"], "bias": [0, 1], "residual": [0, 1], "mask": ["none", "keys", "full"]}
    options |= {"m": [1, 5], "batch": [1, 3], "window": ["1", "2x3"], "dtype": ["fp32", "bf16"]}
    given |= {field.name: generator.choice(options[field.name]) for field in operator.fields if field.name in options}
    workload, problem = make_workload(operator, given), operator.problem()
    arguments = problem.make_arguments(workload, torch.Generator())
    assert make_workload(operator, problem.describe(*arguments)) == workload
    assert [x.shape for x in problem.allocate(*arguments)] == [x.shape for x in problem.compute(*arguments)]


def test_a_filter_sees_omitted_defaults_and_own_kernels():
    stored = ["matmul:m=1,n=2,k=768,dtype=float32", "matmul:m=1,n=2,k=76,layout=nn,dtype=float16", "mine:x=1"]

    def matching(text):
        return [stored.index(workload) for workload in filter(parse_filter(text, stored), stored)]

    assert [matching(text) for text in (None, "matmul", "matmul:k=76", "mine")] == [[0, 1, 2], [0, 1], [1], [2]]
    assert [matching(text) for text in ("matmul:layout=nt", "matmul:dtype=half")] == [[0], [1]]
    with pytest.raises(BadInputError, match="unknown operator"):
        parse_filter("yours", stored)


def test_a_space_counts_what_constraints_remove_and_admits_only_its_own_values():
    space = Space({"tile": [64, 32, 16], "stages": [4, 2]}, {"fits": lambda s: s.tile * s.stages <= 128})
    assert (space.default(), space.removed()) == ({"tile": 64, "stages": 2}, {"fits": 1, None: 5})
    assert space.allows({"stages": 2, "tile": 16})
    for schedule in ({"tile": 64, "stages": 4}, {"tile": "16 -o /x", "stages": 2}, {"tile": 16}):
        assert not space.allows(schedule)


def test_units():
    assert [parse_seconds(text) for text in ("500ms", "90s", "2m", " 1 H", 1.5)] == [0.5, 90, 120, 3600, 1.5]
    assert parse_bytes("1.5GB") == parse_bytes("1536 MiB") == 3 << 29
    for text in ("0s", "-1", "nan", "5 parsecs", ""):
        with pytest.raises(BadInputError):
            parse_seconds(text)
