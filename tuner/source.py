"""Everything that decides a binary, as one value that can travel to another machine."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"([^"]+)"', re.MULTILINE)
Files = tuple[tuple[str, str], ...]  # (name, text)
_gathered: dict[Path, tuple[dict[str, int | None], Files]] = {}  # with the time at which each file was last modified


def _modified_ns(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns  # noqa: PTH116 (pathlib is slower, and serving asks at each new size)
    except OSError:
        return None


def with_headers(path: Path) -> Files:
    """The file, then the headers that it includes with quotes, directly or not, from its own folder."""
    times, files = _gathered.get(path, ({}, ()))
    if times and all(_modified_ns(file) == time for file, time in times.items()):
        return files
    times, found, waiting = {}, dict[str, str](), [path.name]
    for name in waiting:
        file = path.parent / name
        times.setdefault(str(file), _modified_ns(str(file)))
        if name not in found and (name == path.name or file.is_file()):
            found[name] = file.read_text(encoding="utf-8-sig")
            waiting += _INCLUDE.findall(found[name])
    _gathered[path] = times, tuple(found.items())
    return _gathered[path][1]


@dataclass(frozen=True)
class Source:
    device_kind: str
    target: str  # an instruction set such as avx2, or an architecture such as sm_90a
    files: Files  # the kernel, then its headers
    defines: tuple[tuple[str, str], ...]

    @classmethod
    def from_file(
        cls, path: Path, target: str, defines: Mapping[str, object], generated: Mapping[str, str] | None = None
    ) -> "Source":
        """`generated` holds headers that exist in no file."""
        return cls(
            "cuda" if path.suffix in (".cu", ".py") else "cpu",
            target,
            with_headers(path) + tuple((generated or {}).items()),
            tuple(sorted((name, str(int(v) if isinstance(v, bool) else v)) for name, v in defines.items())),
        )

    @property
    def is_triton(self) -> bool:
        return self.files[0][0].endswith(".py")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]
