"""Finds the files that a template's code consists of, and digests them without their comments.

Nothing is imported, since launch code needs torch and `tuner show` must not.
"""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

_KERNEL_SUFFIXES = (".c", ".cu", ".py")
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL)


@dataclass(frozen=True)
class _Module:
    digest: str
    imports: Sequence[tuple[str, str]]  # a module, and a name that is taken from it
    file_names: Sequence[str]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _words(node: object) -> Iterator[str]:
    """Empty fields are skipped, because versions of Python differ in which of them a syntax tree has."""
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value is not None and value != []:
                yield name
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            if not _is_docstring(item):
                yield from _words(item)
    else:
        yield repr(node)


def _digest(words: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


@cache
def _parse(path: Path, modified_ns: int) -> _Module:
    tree, imports, file_names = ast.parse(path.read_bytes()), [], []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports += [(alias.name, "") for alias in node.names]
            case ast.ImportFrom():
                imports += [("." * node.level + (node.module or ""), alias.name) for alias in node.names]
            case ast.Constant(value=str(text)) if text.endswith(_KERNEL_SUFFIXES) and len(text.split()) == 1:
                file_names.append(text)
    return _Module(_digest(_words(tree)), imports, file_names)


def _module(path: Path) -> _Module:
    return _parse(path, path.stat().st_mtime_ns)


def python_digest(path: Path) -> str:
    return _module(path).digest


def c_digest(text: str) -> str:
    """Line ends count, because they end directives. Blank lines and indentation do not."""
    lines = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text).splitlines()
    return _digest(" ".join(line.split()) + "\n" for line in lines if line.strip())


def files_of_module(name: str, kernel_folder: Path | None = None) -> list[Path]:
    """The module's file, those that it imports from its own package, and the kernels that any of them names.

    A kernel is named by a string that is its path from `kernel_folder`, or from the folder of the module.
    """
    package = name.partition(".")[0]
    spec = find_spec(package)
    if not (spec and spec.origin):
        return []
    root = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]

    def file_of(module: str) -> Path | None:
        path = root.joinpath(*module.split("."))
        options = (path / "__init__.py", path.with_suffix(".py")) if module.partition(".")[0] == package else ()
        return next(filter(Path.is_file, options), None)

    files = list(filter(None, [file_of(name)]))
    for path in files:  # the list grows as it is read
        if path.suffix != ".py":
            continue
        found: list[Path | None] = []
        for imported, member in _module(path).imports:
            within = ".".join(path.relative_to(root).parent.parts) if imported.startswith(".") else None
            module = resolve_name(imported, within)
            found.append(file_of(f"{module}.{member}") or file_of(module))
        for folder in filter(None, (path.parent, kernel_folder)):
            found += [folder / named for named in _module(path).file_names if (folder / named).is_file()]
        files += [file for file in dict.fromkeys(found) if file and file not in files]
    return files
