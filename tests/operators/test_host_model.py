"""The host model must notice the faults that it exists for. Each is planted in a kernel that is otherwise right."""

import ctypes
from dataclasses import replace

import pytest
import torch
from host.devices import H100
from host.harness import load_on_host
from host.mock_driver import KernelFaultError, mock_driver

from search_spaces.hopper import hopper_source
from tuner.backends.cuda.launch import POINTER
from tuner.backends.cuda.tensor_maps import tiled_map

pytestmark = pytest.mark.slow

FAULTS = {
    "NO_AWAIT": "before the previous kernel is awaited",
    "WRONG_BYTE_COUNT": "deadlock in barrier_wait",
    "NO_BARRIER_INIT": "not initialised",
    "NO_WGMMA_FENCE": "no fence before its batch",
    "NO_PROXY_FENCE": "no proxy fence",
    "REUSED_STAGING": "changed under a TMA store",
    "NO_DRAIN": "store in flight",
    "PAST_SHARED": "out of bounds",
    "MISALIGNED_GLOBAL": "misaligned access",
    "EARLY_PEER": "may not have started",
}
WRONG_ANSWERS = ["NO_LOAD_WAIT", "NO_WGMMA_WAIT", "REFILLED_STAGE"]
NUMBERS = {name: number for number, name in enumerate(["RIGHT", *FAULTS, *WRONG_ANSWERS])}

# out = x times its transpose, for a 64 x 64 matrix.
GRAM = """
#include "hopper.cuh"
extern "C" __global__ void gram(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap out,
                                char* address, int fault) {
  const u32 tile = shared_base(), staging = tile + 8192, barrier = staging + 8192;
  const int warp = warp_index();
  *reinterpret_cast<u64*>(address + (fault == MISALIGNED_GLOBAL)) = 0;
  if (fault == EARLY_PEER) load_peer<u32>(cluster_rank() ^ 1, tile);
  if (fault == PAST_SHARED) load_shared<u32>(barrier + 16);
  if (fault != NO_AWAIT) await_previous_kernel();
  if (threadIdx.x == 0) {
    if (fault != NO_BARRIER_INIT) barrier_init(barrier, 1);
    barrier_expect(barrier, 8192 + (fault == WRONG_BYTE_COUNT));
    tma_load<false>(tile, x, barrier, 0, 0, 0, 0);
  }
  __syncthreads();
  if (fault != NO_LOAD_WAIT) barrier_wait(barrier, 0);
  float acc[32] = {};
  const Operand operand(tile, 0);
  if (fault != NO_WGMMA_FENCE) wgmma_begin();
  for (int slice = 0; slice < 4; ++slice) wgmma<true, true>(acc, operand.at(32 * slice), operand.at(32 * slice), true);
  wgmma_commit();
  __syncthreads();
  if (fault == REFILLED_STAGE && threadIdx.x == 0) {
    barrier_expect(barrier, 8192);
    tma_load<false>(tile, x, barrier, 0, 1, 0, 0);
  }
  if (fault != NO_WGMMA_WAIT) wgmma_wait<0>();
  const u32 mine = staging + 2048 * warp;
  Staging<64>::fill(mine, 0, [&](int i) { return pack<Element>(acc[2 * i], acc[2 * i + 1]); });
  if (fault != NO_PROXY_FENCE) fence_async_proxy();
  if (elect_one()) {
    tma_store(out, mine, 0, 16 * warp, 0);
    tma_store_commit();
    if (fault == REUSED_STAGING) store_shared(mine, 12345), fence_async_proxy();
    if (fault != NO_DRAIN) tma_store_wait<0>();
  }
  barrier_wait(barrier, fault == REFILLED_STAGE);
}
"""


def gram_launcher(fault):
    headers = hopper_source("cuda/hopper_matmul.cu", "bfloat16", NUMBERS, [])
    source = replace(headers, files=(("gram.cu", GRAM), *headers.files[1:]))
    maps = [tiled_map("bfloat16", (64, 64, 1), (64, 0), (64, rows)) for rows in (64, 16)]
    arguments = [*maps, POINTER, ctypes.c_int(NUMBERS[fault])]
    return load_on_host(source).launcher("gram", 2, 128, arguments, shared_bytes=16400, cluster=2, dependent=True)


def gives_right_answer(fault, seed=0):
    x = torch.randint(-1, 2, (64, 64), generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.zeros_like(x)
    with mock_driver(H100) as gpu:
        gpu.seed = seed
        gram_launcher(fault)(x, out, torch.zeros(2, dtype=torch.int64))
    return torch.equal(out, x @ x.T)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_leaves_the_model_usable(fault):
    with pytest.raises(KernelFaultError, match=FAULTS[fault]):
        gives_right_answer(fault)
    assert gives_right_answer("RIGHT", seed=NUMBERS[fault])


@pytest.mark.parametrize("fault", WRONG_ANSWERS)
def test_a_race_spoils_the_answer(fault):
    assert not gives_right_answer(fault)


def test_tensor_maps_are_encoded_once_an_address_and_passed_aligned():
    first, second, out = torch.ones(3, 64, 64, dtype=torch.bfloat16)
    with mock_driver(H100) as gpu:
        launch = gram_launcher("RIGHT")
        for x in (first, second.mul_(2), first, second):
            launch(x, out, torch.zeros(2, dtype=torch.int64))
            assert (out == 64 * x[0, 0] ** 2).all()
    assert gpu.encoded_maps == 3
    assert all(address % 128 == 0 for launched in gpu.launches for address in launched.addresses[:2])
