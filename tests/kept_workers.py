"""Tunes keys of one Triton kernel, and reports which processes served them and which were left afterwards."""

import json
import os
import sys
import time

import psutil
import ray
import torch
import triton
import triton.language as tl

import tuner.triton
from tuner.workers import standby
from tuner.workers.local_ray import private_ray


@tuner.triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def workers():
    children = psutil.Process().children(recursive=True)
    return [child.pid for child in children if "DeviceActor" in " ".join(child.cmdline()) and child.is_running()]


def tune_key(n):
    x = torch.ones(n, device="cuda" if torch.cuda.is_available() else "cpu")
    start, out = time.monotonic(), torch.empty_like(x)
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    assert out.sum() == 2 * n and not ray.is_initialized()
    return {"seconds": time.monotonic() - start, "workers": workers()}


tuner.use(sys.argv[1])
seen = {"first": tune_key(100), "later": tune_key(101)}
psutil.Process(seen["later"]["workers"][0]).kill()
seen["after a death"] = tune_key(102)
os.environ["A_NEW_SETTING"] = "1"
standby.IDLE_S = 2
seen["after a change"] = tune_key(103)
while psutil.Process().children():
    time.sleep(0.1)
standby.IDLE_S = 600
seen["before a fork"] = tune_key(104)
if not (child := os.fork()):
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
seen["before its own Ray"] = tune_key(105)
with private_ray():
    assert workers() == [] and ray.get(ray.put(1)) == 1
seen["before a shutdown"] = tune_key(106)
ray.shutdown()
seen["at exit"] = tune_key(107)
seen["left"] = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps(seen))
