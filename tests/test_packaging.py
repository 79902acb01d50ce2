import tomllib
from fnmatch import fnmatch
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUPTOOLS = PYPROJECT["tool"]["setuptools"]


def test_every_package_and_data_file_goes_into_the_wheel():
    found, patterns = set(), [pattern.removeprefix("**/") for pattern in SETUPTOOLS["package-data"]["*"]]
    for package, folder in SETUPTOOLS["package-dir"].items():
        found |= {
            ".".join([package, *path.parent.relative_to(ROOT / folder).parts]) for path in (ROOT / folder).rglob("*.py")
        }
        for path in (ROOT / folder).rglob("*.*"):
            assert path.suffix in (".py", ".pyc", ".md") or any(fnmatch(path.name, p) for p in patterns), path
    assert found | {"search_spaces.kernels"} == set(SETUPTOOLS["packages"])
    assert not (ROOT / "kernels/__init__.py").exists()


def test_msgspec_is_recent_enough_for_damaged_rows_to_raise_value_error():
    assert issubclass(msgspec.DecodeError, ValueError)
    (wanted,) = (each for each in map(Requirement, PYPROJECT["project"]["dependencies"]) if each.name == "msgspec")
    assert "0.20.0" not in wanted.specifier


def test_ci_runs_the_oldest_torch_that_is_admitted():
    (wanted,) = (each for each in map(Requirement, PYPROJECT["project"]["dependencies"]) if each.name == "torch")
    (least,) = (each.version for each in wanted.specifier if each.operator == ">=")
    assert f"torch=={least}.0" in (ROOT / "constraints-oldest.txt").read_text().split()
    assert "make test-oldest" in (ROOT / ".ci/run").read_text()
