"""Compiling with NVRTC, and loading and launching through the mock driver."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver
from host.devices import A100, H100
from host.harness import HOST_INDEX, load_on_host
from host.mock_driver import context_of, mock_driver

from search_spaces.common import ALL_ACTIVATIONS, KERNELS
from search_spaces.epilogue import ACTIVATE
from tuner.backends import cuda
from tuner.backends.cuda.context import on_device
from tuner.backends.cuda.launch import POINTER
from tuner.errors import BadInputError, BuildError, DriverError
from tuner.program import first_launch_waits
from tuner.source import Source, with_headers

pytestmark = pytest.mark.slow

# Each block adds its place in the grid, and an optional tensor, to the input of the next block in its cluster.
ROTATE = """
#include "common.cuh"
struct Weights { int y, z; };
extern "C" __global__ void rotate(const float* x, float scale, const float* extra, Weights weights, float* out) {
  const int block = blockIdx.x + weights.y * blockIdx.y + weights.z * blockIdx.z, at = block * 32 + threadIdx.x;
  await_previous_kernel();
  float value = scale * x[at];
#if __CUDA_ARCH__ >= 900
  store_shared(shared_base() + 4 * threadIdx.x, value);
  cluster_sync();
  value = load_peer<float>(cluster_rank() ^ 1, shared_base() + 4 * threadIdx.x);
  cluster_sync();
#endif
  out[at] = value + (extra ? extra[at] : 0);
}
"""
ACTIVATE_ALL = """
#include "common.cuh"
extern "C" __global__ void activate_all(const float* x, Vector<float, 8>* out) {
  const int at = blockIdx.x * 32 + threadIdx.x;
  const float v = x[at];
  out[at] = {activate<0>(v), activate<1>(v), activate<2>(v), activate<3>(v), activate<4>(v),
             to_float(from_float<bf16>(v)), to_float(from_float<f16>(v)), unpack_high<f16>(pack<f16>(0, v))};
}
"""


def source_of(text, target="sm_90", headers=()):
    return Source("cuda", target, (("mine.cu", text), *with_headers(KERNELS / "cuda" / "common.cuh"), *headers), ())


def rotate_launcher(module, cluster=2, **options):
    arguments = [POINTER, ctypes.c_float(3), POINTER, (ctypes.c_int * 2)(2, 6), POINTER]
    return module.launcher("rotate", (2, 3, 2), 32, arguments, shared_bytes=60_000, cluster=cluster, **options)


def rotated(x):
    return 3 * x.view(6, 2, 32).flip(1).flatten()


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_common_header_compiles_for(target):
    cubin, resources = cuda.compile_source(source_of(ROTATE + ACTIVATE_ALL, target))
    assert cubin.startswith(b"\x7fELF")
    assert resources["registers"] > 0 == resources["spill_bytes"] == resources["serialized_wgmma"]


def test_resources_show_spills_and_static_shared_memory():
    text = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      __shared__ float tile[100];
      float kept[64];
      tile[threadIdx.x] = x[64];
      for (int i = 0; i < 64; ++i) kept[i] = x[i];
      __syncthreads();
      for (int i = 0; i < 64; ++i) x[i] = kept[63 - i] + tile[i];
    }"""
    _, resources = cuda.compile_source(source_of(text))
    assert resources["registers"] == 32 and resources["spill_bytes"] > 0 and resources["static_shared_bytes"] == 400


def test_an_error_names_the_file_and_line():
    with pytest.raises(BuildError, match=r"own\.cuh\(2\): error: .*missing"):
        cuda.compile_source(source_of('#include "own.cuh"', headers=[("own.cuh", "// µ\nint x = missing;")]))
    with pytest.raises(BuildError, match="architecture"):
        cuda.compile_source(source_of("", "sm_1"))


def test_version_loads_no_library_and_compiling_no_torch():
    script = """if True:
        import sys
        from tuner.backends import cuda
        from tuner.source import Source
        assert cuda.compiler_version().startswith("NVRTC 13.") and "cuda.bindings" not in sys.modules
        cuda.compile_source(Source("cuda", "sm_80", (("empty.cu", "__global__ void f() {}"),), ()))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_launch_passes_every_kind_of_argument_on_the_current_stream():
    x, extra, out = torch.randn(3, 384)
    with mock_driver(H100) as gpu:
        launch = rotate_launcher(load_on_host(source_of(ROTATE)))
        launch(x, None, out)
        assert torch.equal(out, rotated(x))
        gpu.streams[HOST_INDEX] = 2**40
        launch(x, extra, out)
        assert torch.equal(out, rotated(x) + extra)
        gpu.streams.clear()
        launch(x, None, out)
    assert [launched.stream for launched in gpu.launches] == [0, 2**40, 0]


def test_launch_follows_the_tensors_and_restores_the_context():
    x, out = torch.randn(2, 384)
    with mock_driver(H100) as gpu:
        module = load_on_host(source_of(ROTATE), device_index=3)
        launch = rotate_launcher(module)
        with on_device(5):
            launch(x, None, out)
            assert int(driver.cuCtxGetCurrent()[1]) == context_of(5)
        assert gpu.launches[0].context == context_of(HOST_INDEX) and len(gpu.modules) == 2
        module.unload()
        assert not gpu.modules
        with pytest.raises(DriverError, match="unloaded"):
            rotate_launcher(module)


def test_threads_with_no_context_share_a_launcher():
    def run(x):
        out = torch.empty_like(x)
        launch(x, None, out)
        return out

    inputs = torch.randn(40, 384, generator=torch.Generator().manual_seed(0))
    with mock_driver(H100), ThreadPoolExecutor(4) as pool:
        launch = pool.submit(lambda: rotate_launcher(load_on_host(source_of(ROTATE)))).result()
        assert all(torch.equal(out, rotated(x)) for x, out in zip(inputs, pool.map(run, inputs), strict=True))


@pytest.mark.parametrize(("device", "setting", "expected"), [(H100, "", True), (H100, "0", False), (A100, "", False)])
def test_dependent_launch_needs_sm_90_and_can_be_switched_off(monkeypatch, device, setting, expected):
    monkeypatch.setenv("TUNER_DEPENDENT_LAUNCH", setting)
    with mock_driver(device) as gpu:
        module = load_on_host(source_of(ROTATE, device.target))
        rotate_launcher(module, 2 if device is H100 else 1, dependent=True)(torch.zeros(384), None, torch.zeros(384))
    assert gpu.launches[0].dependent == expected


def test_only_the_first_launch_of_a_timed_call_gives_up_its_overlap():
    tensors = torch.zeros(384), None, torch.zeros(384)
    with mock_driver(H100) as gpu:
        gpu.streams[HOST_INDEX] = 7
        launch = rotate_launcher(load_on_host(source_of(ROTATE)), dependent=True)
        with first_launch_waits():
            launch(*tensors)
            launch(*tensors)
        with first_launch_waits():
            pass
        launch(*tensors)
    assert [(launched.dependent, launched.stream) for launched in gpu.launches] == [(False, 7), (True, 7), (True, 7)]


def test_mistakes_in_a_launch_are_named():
    with mock_driver(H100):
        module = load_on_host(source_of(ROTATE))
        with pytest.raises(DriverError, match="named 'rotated'"):
            module.launcher("rotated", 1, 32, [])
        with pytest.raises(BadInputError, match=r"\[8, 4, 8, 8, 8\] bytes, but was given \[8, 8, 8, 8\]"):
            module.launcher("rotate", 1, 32, [POINTER, ctypes.c_double(3), POINTER, POINTER])
        with pytest.raises(BadInputError, match="one to three sizes"):
            rotate_launcher(module, cluster=0)
        with pytest.raises(BadInputError, match="takes 3 tensors, not 2"):
            rotate_launcher(module)(torch.zeros(384), None)
        with pytest.raises(DriverError, match="could not launch 'rotate'"):
            rotate_launcher(module, cluster=4)(torch.zeros(384), None, torch.zeros(384))


def check_activations(module, torch_device):
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-40, 0, 65520])
    x = torch.cat([torch.linspace(-12, 12, 1016), special]).to(torch_device)
    out = x.new_empty(len(x), 8)
    module.launcher("activate_all", len(x) // 32, 32, [POINTER, POINTER])(x, out)
    for column, name in enumerate(ALL_ACTIVATIONS[:5]):
        expected = ACTIVATE[name](x.double()).float()
        expected[x == torch.inf] = torch.inf  # as on a GPU; some of torch's CPU kernels give NaN
        torch.testing.assert_close(out[:, column], expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    rounded = torch.stack([x.to(dtype).float() for dtype in (torch.bfloat16, torch.float16, torch.float16)], 1)
    torch.testing.assert_close(out[:, 5:], rounded, rtol=0, atol=0, equal_nan=True)


def test_activations_and_conversions_on_the_host():
    with mock_driver(H100):
        check_activations(load_on_host(source_of(ACTIVATE_ALL)), "cpu")


@pytest.mark.gpu
def test_activations_and_conversions_on_a_gpu(tmp_path):
    major, minor = torch.cuda.get_device_capability(0)
    (tmp_path / "cubin").write_bytes(cuda.compile_source(source_of(ACTIVATE_ALL, f"sm_{major}{minor}"))[0])
    with ThreadPoolExecutor(1) as pool:  # a thread that has no context
        module = pool.submit(cuda.load, tmp_path / "cubin", 0).result()
    check_activations(module, "cuda:0")
    module.unload()
