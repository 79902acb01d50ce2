"""The Triton templates against float64: under Triton's interpreter, or compiled where there is a GPU."""

import random
from dataclasses import replace

import infinities
import pytest
import torch
from host.devices import B200, H100
from host.harness import bind_on_gpu, make_arguments
from portable_support import relaid

from search_spaces.matmul.operands import Operands
from tuner.backends.cuda.hardware import cuda_device
from tuner.checking.check import Check
from tuner.workloads import registry
from tuner.workloads.workload import parse_workload

pytest.importorskip("triton")
ON_GPU = torch.cuda.is_available()
# The executor calls the interpreter back from C, where an exception cannot be raised.
_CALLBACKS_MUST_NOT_FAIL = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
pytestmark = [pytest.mark.slow, _CALLBACKS_MUST_NOT_FAIL, *([pytest.mark.gpu] if ON_GPU else [])]
SEEDS = range(4 if ON_GPU else 1)


class Case:
    """A workload with a seeded legal schedule. The interpreter's card is small, so that blocks take several tiles."""

    def __init__(self, template, text, seed=0, cores=8, **wanted):
        self.workload = parse_workload(text, "cuda")
        self.template = registry.templates(self.workload.operator)[template]
        self.device = (
            cuda_device(0) if ON_GPU else replace(B200 if wanted.get("warp_specialize") else H100, cores=cores)
        )
        self.implementation = self.template.implementation()
        if reason := self.implementation.declines(self.workload, self.device):
            (pytest.skip if ON_GPU else pytest.fail)(reason)
        space = self.implementation.space(self.workload, self.device)
        self.schedule = random.Random(f"{text} {seed}").choice(list(space.legal())) | wanted
        self.arguments = make_arguments(self.workload, "cuda" if ON_GPU else "cpu", seed)
        if self.workload.values.get("weights") == "int4" and not ON_GPU:
            self.arguments = with_gpu_packing(self.workload, Operands(*self.arguments))

    def bind(self, arguments):
        from host.interpreter import InterpretedModule

        choice = self.workload, self.schedule, self.device
        modules = list(map(InterpretedModule, self.implementation.sources(*choice)))
        return self.implementation.bind(modules, *choice, arguments)

    def call(self, arguments):
        return bind_on_gpu(self.template, self.workload, self.schedule, arguments) if ON_GPU else self.bind(arguments)

    def check(self, arguments=None):
        arguments, problem = tuple(arguments or self.arguments), self.workload.operator.problem()
        with problem.torch_settings(self.workload):
            fault = Check(problem, arguments).fault(self.call(arguments))
        assert fault is None, f"{self.workload} {self.schedule}: {fault}"


def with_gpu_packing(workload, x, runs=None):
    n, k = workload["n"], workload["k"]
    runs = runs or next(runs for runs in (4, 2, 1) if k % (32 * runs) == 0)
    b, b2 = (None if b is None else b.view(torch.int32).view(n // 8, k // (32 * runs), 32, runs) for b in (x.b, x.b2))
    return x._replace(b=b, b2=b2)


MATMULS = [
    "m=70,n=45,k=133,bias=true,activation=gelu",
    "m=37,n=72,k=200,layout=nn,batch=2,residual=true,activation=relu6,dtype=float16",
    "m=48,n=33,k=100,layout=tn,bias=true,activation=gelu_tanh,dtype=float32",
    "m=19,n=40,k=96,layout=tt,activation=relu,tf32=true,dtype=float32",
    "m=1,n=50,k=264,gated=true,activation=silu",
    "m=21,n=40,k=272,weights=float8,inputs=float8,bias=true",
    "m=40,n=37,k=300,weights=int8,inputs=int8,residual=true,activation=gelu",
    "m=18,n=48,k=256,weights=int8,inputs=int8,gated=true,activation=silu,dtype=float16",
    "m=3,n=41,k=200,weights=int8,bias=true",
    "m=17,n=48,k=130,weights=float8,layout=nn,dtype=float16",
    "m=2,n=40,k=384,weights=int4,group=128,bias=true",
    "m=17,n=24,k=192,weights=int4,group=64,gated=true,activation=silu",
    "m=5,n=72,k=160,weights=int4,dtype=float16",
    "m=5,n=16,k=512,weights=int4,group=256",
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fields", MATMULS)
def test_matmul(fields, seed):
    split_k = 1 + (MATMULS.index(fields) + seed) % 2
    Case("triton_matmul", f"matmul:{fields}", seed, split_k=split_k).check()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ("m=200,n=136,k=72,bias=true,activation=gelu", {"store_parts": 2}),
        ("m=136,n=200,k=77,layout=tn,residual=true,dtype=float16", {"store_parts": 1}),
        ("m=130,n=72,k=136,layout=nn,gated=true,activation=silu", {"store_parts": 2}),
        ("m=72,n=68,k=44,tf32=true,dtype=float32", {}),
        ("m=130,n=72,k=144,weights=float8,inputs=float8", {}),
        ("m=70,n=136,k=176,weights=int8,inputs=int8,bias=true", {}),
    ],
)
def test_persistent_matmul(fields, wanted, seed):
    Case("triton_persistent_matmul", f"matmul:{fields}", seed, cores=2, **wanted).check()


def test_padded_rows_and_one_scale_for_a_tensor():
    for template in ("triton_matmul", "triton_persistent_matmul"):
        case = Case(template, "matmul:m=40,n=48,k=64,weights=float8,inputs=float8,residual=true")
        x = Operands(*case.arguments)
        padded = {"a": relaid(x.a, (80, 1)), "b": relaid(x.b, (1, 96)), "residual": relaid(x.residual, (56, 1))}
        case.check(x._replace(**padded, a_scale=x.a_scale[:1].expand(40), b_scale=x.b_scale[:1].expand(48)))


def test_strides_that_the_binary_was_not_built_for_are_refused():
    for template in ("triton_matmul", "triton_persistent_matmul"):
        case = Case(template, "matmul:m=40,n=48,k=64,bias=true")
        a, b, bias, activation, *_ = case.arguments
        assert case.bind((a, b, bias, activation))
        assert not case.bind((relaid(a, (68, 1)), b, bias, activation))
        assert not case.bind((a, b, relaid(bias, (2,)), activation))
    gated = Case("triton_matmul", "matmul:m=8,n=16,k=128,gated=true")
    x = Operands(*gated.arguments)
    assert not gated.bind(x._replace(b2=relaid(x.b2, (1, 136))))
    int4 = Case("triton_matmul", "matmul:m=8,n=16,k=128,weights=int4")
    assert not int4.bind(with_gpu_packing(int4.workload, Operands(*int4.arguments), runs=2))


def test_offsets_beyond_32_bits():
    case = Case("triton_matmul", "matmul:m=3,n=16,k=64,dtype=float16")
    a, *rest = case.arguments
    far_apart = a.new_empty(2**31 + 64).as_strided(a.shape, (2**30, 1)).copy_(a)  # untouched pages take no memory
    near, far = (case.call(arguments)(*arguments)[0] for arguments in ((a, *rest), (far_apart, *rest)))
    assert torch.equal(near, far)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "fields",
    [
        "groups=4,m=150,n=40,k=72",
        "groups=15,m=9,n=33,k=50,layout=nn,dtype=float16",
        "groups=1,m=20,n=8,k=8,dtype=float32",
    ],
)
def test_grouped_matmul(fields, seed):
    case = Case("triton_grouped_matmul", f"grouped_matmul:{fields}", seed)
    generator = torch.Generator(case.arguments[0].device).manual_seed(seed)
    for arguments in case.workload.operator.problem().probes(case.workload, generator):
        case.check(arguments)


def test_grouped_matmul_stays_within_its_tensors_whatever_the_offsets():
    case = Case("triton_grouped_matmul", "grouped_matmul:groups=3,m=40,n=16,k=16")
    a, b, offsets = case.arguments
    call, clamped = case.call(case.arguments), offsets.new_tensor([0, 40, 40])
    fault = Check(case.workload.operator.problem(), (a, b, clamped)).fault(
        lambda a, b, _: call(a, b, offsets.new_tensor([-7, 99, 2**30]))
    )
    assert fault is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("fields", "splits"),
    [
        ("heads=2,queries=70,keys=70,dim=32,causal=true", 1),
        ("heads=3,kv_heads=1,queries=37,keys=133,dim=80,causal=true", 2),
        ("heads=4,kv_heads=2,queries=1,keys=300,dim=96,mask=keys,dtype=float16", 4),
        ("heads=2,kv_heads=1,queries=21,keys=75,dim=64,mask=full", 2),
        ("heads=1,queries=133,keys=40,dim=128,causal=true,dtype=float16", 1),
        ("heads=1,queries=17,keys=65,dim=256", 1),
        ("heads=2,queries=3,keys=9,dim=32,mask=full", 8),  # as when it is borrowed: most splits have no keys
        ("heads=2,queries=9,keys=35,dim=72,mask=full,dtype=float32", 1),
    ],
)
def test_attention(fields, splits, seed):
    Case("triton_attention", f"attention:batch=2,{fields}", seed, splits=splits).check()


@pytest.mark.parametrize("splits", [1, 2])
def test_attention_with_interleaved_heads_any_scale_and_rows_that_see_nothing(splits):
    case = Case("triton_attention", "attention:batch=2,heads=2,queries=5,keys=72,dim=32,mask=full", splits=splits)
    q, k, v, mask, *_ = case.arguments
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    mask[0, 0, 1], mask[1, 0, 2, :40] = -torch.inf, torch.finfo(mask.dtype).min
    case.check((q, k, v, mask, False, -0.3))
    case.check((q, k, v, (mask > 0).expand(2, 2, 5, 72), False, None))


@pytest.mark.parametrize("fields", ["keys=75,mask=keys", "keys=75,mask=full", "keys=80,mask=full,dtype=float32"])
def test_a_boolean_mask_is_read_in_place_by_the_one_kernel(fields):
    case = Case("triton_attention", f"attention:batch=2,heads=2,queries=21,dim=32,{fields}", splits=1)
    generator = torch.Generator(case.arguments[0].device).manual_seed(0)
    *_, boolean = case.workload.operator.problem().probes(case.workload, generator)
    assert boolean[3].dtype == torch.bool and len(case.call(boolean).steps) == 1
    case.check(boolean)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("name", infinities.CASES)
def test_infinities_in_attention_give_eagers_result_where_that_is_finite(name, splits):
    case = Case("triton_attention", infinities.workload_text(name, 6, 150, "float16"), splits=splits)
    infinities.plant(name, case.arguments)
    infinities.assert_as_on_a_gpu_where_finite(*case.call(case.arguments)(*case.arguments), case.arguments)
