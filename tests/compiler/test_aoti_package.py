import shutil
import subprocess
import sys

import panels
import pytest
import torch
from graph_support import tensors
from support import plant
from torch import nn

import tuner

pytestmark = pytest.mark.slow
plant_panels = panels.plant_panels
ELSEWHERE = """
import sys, torch
sys.modules.update(tuner=None, search_spaces=None)  # importing them now fails
x, expected = torch.load("example.pt")
model = torch._inductor.aoti_load_package("moved.pt2")
for _ in range(2):
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
print(len({line.split()[4] for line in open("/proc/self/maps") if "tuner-kernel" in line}))
"""


@torch.no_grad()
def test_a_moved_package_runs_our_kernels_with_no_database_compiler_or_tuner(db, plant_panels, tmp_path):
    plant_panels("matmul:m=16,n=24,k=32,bias=true,frozen=true")
    plant(db, "softmax:rows=16,cols=24")
    model, (x,) = nn.Sequential(nn.Linear(32, 24), nn.Softmax(-1), nn.Linear(24, 16)).eval(), tensors((16, 32))
    configs = {"freezing": True, "joint_custom_post_pass": tuner.InductorPass(db)}
    package = torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), inductor_configs=configs)
    (machine := tmp_path / "machine").mkdir()
    shutil.move(package, machine / "moved.pt2")
    torch.save((x, model(x)), machine / "example.pt")
    db.unlink()
    bare = {"PATH": "", "CC": "none", "CXX": "none", "HOME": str(machine), "TORCHINDUCTOR_CACHE_DIR": str(machine)}
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=machine, env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "2"), done.stderr
