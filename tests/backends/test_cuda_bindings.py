"""Our driver calls, through the real cuda-python, into a stub library that prints what it gets."""

import subprocess
import sys

import pytest
import torch
from host.build import HERE

SCRIPT = """
import ctypes, sys, types
import torch
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
from tuner.backends.cuda.launch import POINTER
from tuner.backends.cuda.module import CudaModule
from tuner.backends.cuda.tensor_maps import im2col_map, tiled_map

def tensor(address):
    return types.SimpleNamespace(data_ptr=lambda: address, get_device=lambda: 1)

module = CudaModule(b"\\x7fELF", 1)
assert module.resident_blocks("kernel", 384, 1000) == 264 and module.resident_blocks("kernel", 384, 1000, 4) == 8
tiled = tiled_map("bfloat16", (72, 5, 3), (80, 2**33), (64, 16))
im2col = im2col_map("float16", (8, 7, 9, 2), (8, 56, 504), (64, 128), ([-1, -2], [0, -3]), (2, 3))
arguments = [tiled, im2col, POINTER, ctypes.c_int(-7)]
launch = module.launcher("kernel", (8, 3), 384, arguments, shared_bytes=200000, cluster=2, dependent=True)
for stream, pointer in ((0, None), (2**40, tensor(48))):
    torch._C._cuda_getCurrentRawStream = lambda index: stream
    launch(tensor(2**46), tensor(32), pointer)
module.launcher("kernel", 1, 32, arguments)(tensor(2**46), tensor(32), None)
module.unload()
"""
# The numbers of attributes, types and options are those of cuda.h.
CLUSTERED = "launch 8,3,1,384,1,1 shared 200000 stream {} context 1001 attribute 4 2,1,1 attribute 6 1,0,0"
EXPECTED = [
    "function kernel",
    "attribute 8 232448",
    "attribute 14 1",
    "tiled 9 72,5,3 160,17179869184 64,16,1 1,1,1 0 3 3 0",
    "im2col 6 8,7,9,2 16,112,1008 -1,-2 0,-3 1,2,3,1 64 128",
    f"{CLUSTERED.format(0)} arguments {2**46} 32 0 -7",
    f"{CLUSTERED.format(2**40)} arguments {2**46} 32 48 -7",
    f"launch 1,1,1,32,1,1 shared 0 stream {2**40} context 1001 arguments {2**46} 32 0 -7",
]


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="torch may have loaded the real driver")
def test_what_reaches_the_driver(tmp_path):
    library = tmp_path / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, HERE / "stub_driver.c", "-o", library], check=True)
    done = subprocess.run([sys.executable, "-c", SCRIPT, library], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == EXPECTED
