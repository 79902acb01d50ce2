"""Programs and their executor: on a CPU, on the host model of a GPU, and as a package carries them."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from host.build import HERE
from host.devices import H100
from host.harness import load_on_host
from host.mock_driver import mock_driver

from search_spaces.common import KERNELS
from tuner.backends.cache import build, load
from tuner.backends.cuda.tensor_maps import tiled_map
from tuner.errors import BadInputError, DriverError
from tuner.program import (
    Geometry,
    Input,
    Output,
    Program,
    Scratch,
    Settled,
    Step,
    executor,
    first_launch_waits,
    image,
    settled,
)
from tuner.source import Source, with_headers

ADD = """
typedef struct { long count, addend; } Plan;
void run(const Plan* plan, long* const* tensors) {
  for (long i = 0; i < plan->count; i++) tensors[2][i] = tensors[0][i] + (tensors[1] ? tensors[1][i] : plan->addend);
}
const char* count_down(const Plan* plan, long* const* tensors) { return --*tensors[0] < 0 ? "none is left" : 0; }
"""
REPORT = """
#include "common.cuh"
extern "C" __global__ void report(const int* a, const int* b, unsigned settled, int* out, int place) {
  await_previous_kernel();
  if (threadIdx.x == 0) out[place] = settled;
}
"""


@pytest.fixture(scope="module")
def adder():
    return load(build(Source("cpu", "generic", (("add.c", ADD),), ())))


def plan(count, addend=0):
    return (ctypes.c_long * 2)(count, addend)


def twice_plus(adder, count, addend, **options):
    """(x + addend) + x, by way of two pieces of scratch. x is the second argument."""
    x, first, second = Input(1), Scratch(8 * count), Scratch(8 * count)
    output = Output.dense([count], torch.int64)
    chain = (addend, x, None, first), (0, x, None, second), (0, first, second, output)
    return Program([adder.step(plan(count, added), buffers) for added, *buffers in chain], [output], **options)


def test_steps_run_in_order_and_share_one_block_of_scratch(adder):
    program, x = twice_plus(adder, 5, 100), torch.arange(5)
    assert (program.inputs, program.scratch_bytes, len(program.binaries)) == ([1], 256 + 40, 1)
    assert torch.equal(program("unused", x)[0], 2 * x + 100)


def test_a_step_may_write_an_argument_and_give_no_output(adder):
    counter = torch.tensor([3])
    assert Program([adder.step(plan(1, 1), [Input(0), None, Input(0)])], [])(counter) == []
    assert counter.item() == 4


def test_a_step_that_refuses_its_data_raises_with_the_cause(adder):
    program, left = Program([adder.step(plan(1), [Input(0)], "count_down", may_fail=True)], []), torch.tensor(1)
    program(left)
    with pytest.raises(DriverError, match="could not run 'count_down': none is left"):
        program(left)


def test_threads_that_hand_in_no_scratch_each_get_their_own(adder):
    program = twice_plus(adder, 50_000, 1)

    def is_right(value):
        x, output = torch.full([50_000], value), torch.empty(50_000, dtype=torch.int64)
        program.run(-1, [x.data_ptr(), output.data_ptr()])
        return bool((output == 2 * value + 1).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(100)))


def test_a_misaligned_address_goes_to_the_other_program_and_never_to_the_kernel(adder):
    strict = twice_plus(adder, 2, 0, alignments={1: 16})
    program = twice_plus(adder, 2, 0, alignments={1: 16}, otherwise=lambda: twice_plus(adder, 2, 1))
    x, output = torch.zeros(3, dtype=torch.int64), torch.full([2], -1)
    assert [program(None, view)[0].tolist() for view in (x[:2], x[1:])] == [[0, 0], [1, 1]]
    addresses = (ctypes.c_void_p * 2)(x[1:].data_ptr(), output.data_ptr())
    assert executor.library().tuner_run(program.handle(-1), addresses, None, None, 0, 0) == executor.MISALIGNED
    assert output.tolist() == [-1, -1]
    with pytest.raises(BadInputError, match="multiples of"):
        strict(None, x[1:])


def test_python_and_c_agree_on_the_image():
    checks = ""
    for name in ("_Image", "_Alignment", "_Step", "_Slot", "Recipe"):
        structure, in_c = getattr(image, name), "Tuner" + name.lstrip("_")
        checks += f'_Static_assert(sizeof({in_c}) == {ctypes.sizeof(structure)}, "{in_c}");\n'
        for member, _ in structure._fields_:
            checks += (
                f'_Static_assert(offsetof({in_c}, {member}) == {getattr(structure, member).offset}, "{member}");\n'
            )
    text = executor.header("image.h") + checks
    done = subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_caller_says_what_is_settled_and_whether_the_first_step_waits():
    source = Source("cuda", "sm_90", (("report.cu", REPORT), *with_headers(KERNELS / "cuda/common.cuh")), ())
    a, b = torch.zeros(2, 4, dtype=torch.int32)
    output = Output.dense([2], torch.int32)
    with mock_driver(H100) as gpu:
        module, asked = load_on_host(source), [Settled(Input(0), Input(2)), Settled(Input(2), None, Input(0))]
        slots = [[Input(0), Input(2), bits, output, ctypes.c_int(place)] for place, bits in enumerate(asked)]
        program = Program(
            [module.step("report", 1, 32, each, dependent=True, carveout=100) for each in slots], [output]
        )
        assert program(a, "unused", b)[0].tolist() == [0, 0]
        with settled([b]), first_launch_waits():
            assert program(a, "unused", b)[0].tolist() == [0b10, 0b001]
            with settled([a]):
                assert program(a, "unused", b)[0].tolist() == [0b11, 0b101]
        assert program(a, "unused", b)[0].tolist() == [0, 0]
    assert [each.dependent for each in gpu.launches] == [True, True, False, *[True] * 5]
    assert {each.carveout for each in gpu.launches} == {100}


class Cubin:
    """What the stub driver takes for a binary."""

    device_kind, binary = "cuda", b"\x7fELF"


def run_packaged(folder, programs, body):
    """Builds and runs C++ that has only the headers, and each program's bytes as `packaged[i]`."""

    def literal(data):
        return '"' + "".join(f"\\{byte:o}" for byte in data) + '"'

    text = executor.header("executor.h") + executor.header("package.h")
    for index, program in enumerate(programs):
        (binary,) = program.binaries
        text += f"""
            alignas(16) static const char image{index}[] = {literal(program.image)};
            static TunerBinary binary{index} = {{{literal(binary)}, {len(binary)}}};
            static TunerBinary* const binaries{index}[] = {{&binary{index}}};"""
    listed = ", ".join(f"{{image{index}, binaries{index}}}" for index in range(len(programs)))
    text += f"""
        static TunerPackaged packaged[] = {{{listed}}};
        static void run(int index, int device, void* const* tensors, void* stream = nullptr, int first_waits = 0) {{
          TunerProgram* program;
          int status = tuner_packaged_program(&packaged[index], device, &program);
          if (!status) status = tuner_run(program, tensors, nullptr, stream, 0, first_waits);
          if (status) puts(tuner_error(status));
        }}
        int main() {{ {body} }}"""
    command = ["g++", "-Wall", "-Werror", "-xc++", "-", "-o", folder / "main", "-ldl", "-pthread"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return subprocess.check_output([folder / "main"], text=True, env={"LD_LIBRARY_PATH": str(folder)}).splitlines()


@pytest.mark.slow
def test_a_package_loads_each_of_its_libraries_and_keeps_no_file_open(adder, tmp_path):
    subtracter = load(build(Source("cpu", "generic", (("add.c", ADD.replace("] + (", "] - (")),), ())))
    body = """
        for (int index = 0; index < 2; index++) {
          long x[] = {10, 20}, output[2];
          void* tensors[] = {x, output};
          run(index, -1, tensors);
          printf("%ld %ld\\n", output[0], output[1]);
        }
        printf("first free file %d\\n", dup(0));"""
    printed = run_packaged(tmp_path, [twice_plus(module, 2, 3) for module in (adder, subtracter)], body)
    assert printed == ["23 43", "-3 -3", "first free file 3"]


@pytest.mark.slow
def test_a_package_loads_its_cubin_once_a_device_and_encodes_a_map_once_an_address(tmp_path):
    stub = ["cc", "-shared", "-fPIC", HERE / "stub_driver.c", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(stub, check=True)
    tiles, output = tiled_map("int8", (72, 5), (80,), (16, 4), swizzle=False), Output.dense([1], torch.int8)
    slots = [tiles.over(Input(0)), tiles.over(output), output, ctypes.c_int(-7)]
    geometry = Geometry.of(8, 128, cluster=2, dependent=True, carveout=100)
    body = """
        void* tensors[] = {(void*)16, (void*)32};
        run(0, 1, tensors, (void*)5, 1), run(0, 1, tensors), run(0, 3, tensors), run(0, 64, tensors);"""
    loading = ["function kernel", "attribute 8 232448", "attribute 14 1", "attribute 9 100"]
    launch = "launch 8,1,1,128,1,1 shared 0 stream {} context {} attribute 4 2,1,1{} arguments 16 32 32 -7"
    assert run_packaged(tmp_path, [Program([Step(Cubin(), "kernel", slots, geometry)], [output])], body) == [
        *loading,
        *["tiled 0 72,5 80 16,4 1,1 0 0 3 0"] * 2,
        launch.format(5, 1001, ""),
        launch.format(0, 1001, " attribute 6 1,0,0"),
        *loading,
        launch.format(0, 1003, " attribute 6 1,0,0"),
        "could not open a device of 'cuda': its index is too high",
    ]
