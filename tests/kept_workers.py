"""Tunes keys of one Triton kernel, and reports which processes served them and which were left afterwards."""

import json
import os
import sys
import time
from contextlib import suppress

import psutil
import pytest
import ray
import torch
import triton
import triton.language as tl

import tuner.triton
from tuner.workers import standby
from tuner.workers.local_ray import PrivateRay


@tuner.triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def workers():
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # Ray ends its idle processes at any time
            found += [child.pid] * ("DeviceActor" in " ".join(child.cmdline()))
    return found


def tune_key(n):
    x = torch.ones(n, device="cuda" if torch.cuda.is_available() else "cpu")
    start, out = time.monotonic(), torch.empty_like(x)
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    assert out.sum() == 2 * n and not ray.is_initialized()
    return {"seconds": time.monotonic() - start, "workers": workers()}


def fork_and_exit():
    """`sys.exit` frees whatever Ray has left, unlike the `os._exit` of multiprocessing."""
    if not (child := os.fork()):
        if not ray.is_initialized():
            with pytest.raises(tuner.TunerError, match="forked after a job"):
                tuner.tune("softmax:rows=1,cols=1", trials=1)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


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
fork_and_exit()
seen["before its own Ray"] = tune_key(105)
(own := PrivateRay()).wait_until_started()
fork_and_exit()
assert workers() == [] and ray.get(ray.remote(lambda: 1).remote()) == 1
own.stop()
seen["before a shutdown"] = tune_key(106)
ray.shutdown()
seen["at exit"] = tune_key(107)
seen["left"] = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps(seen))
