"""The binary cache: a folder for each source, and in it a binary for each compiler version."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends import backend
from tuner.errors import MissingToolchainError
from tuner.source import Source
from tuner.support.files import replace_atomically
from tuner.support.paths import cache_folder


@dataclass(frozen=True)
class Binary:
    device_kind: str
    name: str  # its path within a cache
    data: bytes
    resources: Mapping[str, int]


def _name(source: Source) -> str:
    compiler = hashlib.sha256(backend(source.device_kind).compiler_version().encode()).hexdigest()[:12]
    return f"{source.digest}/{compiler}.bin"


def cached(source: Source) -> Binary | None:
    """Where nothing can be built, for lack of a compiler or of a writable cache, any compiler's binary serves."""
    folder, pattern = cache_folder(), f"{source.digest}/*.bin"
    if os.access(folder, os.W_OK):
        with suppress(MissingToolchainError):
            pattern = _name(source)
    if not (path := max(folder.glob(pattern), default=None)):
        return None
    resources = json.loads(path.with_suffix(".json").read_bytes())
    return Binary(source.device_kind, str(path.relative_to(folder)), path.read_bytes(), resources)


def store(binary: Binary, folder: Path | None = None) -> Path:
    path = (folder or cache_folder()) / binary.name
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        # The binary comes last: whoever sees it may read both.
        for target, data in ((path.with_suffix(".json"), json.dumps(binary.resources).encode()), (path, binary.data)):
            with replace_atomically(target) as draft:
                draft.write_bytes(data)
    return path


def build(source: Source) -> Binary:
    """From the cache if it is there. Raises BuildError or MissingToolchainError."""
    if binary := cached(source):
        return binary
    binary = Binary(source.device_kind, _name(source), *backend(source.device_kind).compile_source(source))
    store(binary)
    return binary


def load(binary: Binary, device_index: int = 0) -> Any:
    return backend(binary.device_kind).load(store(binary), device_index)
