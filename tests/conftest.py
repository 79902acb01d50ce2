import os
import uuid

# A graph that an earlier run left in Inductor's cache must neither spare our compiler nor count as a hit. Compiled C++
# is named by its text, and is still shared.
os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = uuid.uuid4().hex
for switch in ("AUTOTUNE", "BORROW", "DISABLE", "STRICT", "VERIFY"):
    os.environ.pop(f"TUNER_{switch}", None)

import pytest  # noqa: E402
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test touches the user's own database or binaries."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_CACHE", str(folder / "cache"))
        patch.setenv("TUNER_DB", str(folder / "default.db"))
        patch.setenv("TUNER_LOCKS", str(folder))
        yield


@pytest.fixture(scope="session")
def ray_session(private_folders):
    """Jobs join a Ray that is already running, which saves each test its start."""
    from tuner.workers.local_ray import private_ray

    with private_ray(torch.cuda.device_count()):
        yield


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"
