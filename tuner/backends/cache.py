"""The binary cache: a folder for each source, and in it a binary for each compiler and its flags.

A manifest beside each binary holds its checksum. An entry that is damaged counts as missing, and is built again.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.backends import backend
from tuner.errors import BadInputError, MissingToolchainError
from tuner.source import Source
from tuner.support.code_digest import bytes_digest
from tuner.support.files import replace_atomically
from tuner.support.paths import cache_folder


@dataclass(frozen=True)
class Binary:
    device_kind: str
    name: str  # its path within a cache
    data: bytes
    resources: Mapping[str, int]


def _name(source: Source) -> str:
    """The module that runs the compiler holds its flags, which another release that shares the cache may not have."""
    module = f"tuner.backends.{source.device_kind}.{'triton_compiler' if source.is_triton else 'compiler'}"
    compiler = backend(source.device_kind).compiler_version() + bytes_digest(module)
    return f"{source.digest}/{hashlib.sha256(compiler.encode()).hexdigest()[:12]}.bin"


def _read(path: Path) -> tuple[bytes, dict[str, int]] | None:
    """The binary and its resources, if both are whole."""
    try:
        data, manifest = path.read_bytes(), json.loads(path.with_suffix(".json").read_bytes())
        return (data, dict(manifest["resources"])) if manifest["sha256"] == hashlib.sha256(data).hexdigest() else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached(source: Source) -> Binary | None:
    """Where nothing can be built, for lack of a compiler or of a writable cache, any compiler's binary serves."""
    folder, pattern = cache_folder(), f"{source.digest}/*.bin"
    if os.access(folder, os.W_OK):
        with suppress(MissingToolchainError):
            pattern = _name(source)
    for path in sorted(folder.glob(pattern), reverse=True):
        if entry := _read(path):
            return Binary(source.device_kind, str(path.relative_to(folder)), *entry)
    return None


def store(binary: Binary, folder: Path | None = None) -> Path:
    """Returns the path of a whole copy of the binary. A damaged entry is replaced."""
    path = (folder or cache_folder()) / binary.name
    if not _read(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        manifest = json.dumps({"sha256": hashlib.sha256(binary.data).hexdigest(), "resources": binary.resources})
        for target, data in ((path.with_suffix(".json"), manifest.encode()), (path, binary.data)):
            with replace_atomically(target) as draft:
                draft.write_bytes(data)
    return path


def build(source: Source) -> Binary:
    """Compiles the source, unless it is in the cache. Raises BuildError or MissingToolchainError."""
    if binary := cached(source):
        return binary
    binary = Binary(source.device_kind, _name(source), *backend(source.device_kind).compile_source(source))
    store(binary)
    return binary


def load(binary: Binary, device_index: int = 0) -> Any:
    return backend(binary.device_kind).load(store(binary), device_index)


def damaged(folder: Path | None = None) -> list[Path]:
    """The binaries that their manifests do not vouch for."""
    return [path for path in sorted((folder or cache_folder()).glob("*/*.bin")) if not _read(path)]


def require_writable() -> None:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInputError(
            f"cannot write to the binary cache {folder}: {error.strerror}; name another folder in TUNER_CACHE"
        ) from None
