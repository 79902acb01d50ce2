"""Finds the code that a template consists of, and digests it without its comments.

A module counts statement by statement, so a template that takes one function from it does not depend on the rest.
Nothing is imported, since launch code needs torch and `tuner show` must not.
"""

import ast
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec, resolve_name
from pathlib import Path

WHOLE = "*"  # in the place of a name, stands for all of a module
_KERNEL_SUFFIXES = (".c", ".cu", ".py")
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
# Any other decorator may register what it decorates, which then counts though nothing names it.
_PLAIN_DECORATORS = re.compile(r"(functools\.|dataclasses\.|contextlib\.)?(dataclass|cache|lru_cache|contextmanager)\b")


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _add_words(node: object, words: list[str], nodes: list[ast.AST]) -> None:
    """Empty fields are skipped, because versions of Python differ in which of them a syntax tree has."""
    if isinstance(node, ast.AST):
        nodes.append(node)
        words.append(type(node).__name__)
        for name in node._fields:
            if (value := getattr(node, name, None)) is not None and value != []:
                words.append(name)
                _add_words(value, words, nodes)
        words.append(")")
    elif isinstance(node, list):
        for item in node:
            if not _is_docstring(item):
                _add_words(item, words, nodes)
    else:
        words.append(repr(node))


def _digest(words: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


@dataclass(frozen=True)
class _Contents:
    digest: str
    names: Collection[str]  # that it reads
    imports: Sequence[tuple[str, str]]  # a module, and a name that is taken from it
    file_names: Sequence[str]


@dataclass(frozen=True, eq=False)
class _Statement:
    """A statement at the top of a module. Only one that a template reaches is walked."""

    node: ast.stmt

    @cached_property
    def defines(self) -> Collection[str]:
        """No names if it may do more than define them, such as filling a table. It then always counts."""
        match self.node:
            case ast.FunctionDef() | ast.ClassDef():
                is_plain = all(_PLAIN_DECORATORS.match(ast.unparse(each)) for each in self.node.decorator_list)
                return [self.node.name] if is_plain else []
            case ast.AnnAssign(target=ast.Name(id=name)):
                return [name]
            case ast.ImportFrom(names=[alias]) if alias.name != WHOLE:
                return [alias.asname or alias.name]
            case ast.Assign(targets=[target]):
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                names = [part.id for part in parts if isinstance(part, ast.Name)]
                return names if len(names) == len(parts) else []
        return []

    @cached_property
    def contents(self) -> _Contents:
        words, nodes, names, imports, file_names = list[str](), list[ast.AST](), set(), [], []
        _add_words(self.node, words, nodes)
        for node in nodes:
            match node:
                case ast.Name():
                    names.add(node.id)
                case ast.Constant(value=str(text)) if text.endswith(_KERNEL_SUFFIXES) and len(text.split()) == 1:
                    file_names.append(text)
                case ast.Import():
                    imports += [(alias.name, WHOLE) for alias in node.names]
                case ast.ImportFrom():
                    imports += [("." * node.level + (node.module or ""), alias.name) for alias in node.names]
        return _Contents(_digest(words), names, imports, file_names)


def _one_import_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [] if _is_docstring(node) else [node]


@cache
def _parse(path: Path, modified_ns: int) -> list[_Statement]:
    return [_Statement(each) for node in ast.parse(path.read_bytes()).body for each in _one_import_each(node)]


def _statements(path: Path) -> list[_Statement]:
    return _parse(path, path.stat().st_mtime_ns)


def python_digest(path: Path) -> str:
    return _digest(statement.contents.digest for statement in _statements(path))


@cache
def c_digest(text: str) -> str:
    """Line ends count, because they end directives. Blank lines and indentation do not."""
    lines = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text).splitlines()
    return _digest(" ".join(line.split()) + "\n" for line in lines if line.strip())


def _file_of(module: str) -> Path | None:
    spec = find_spec(module.partition(".")[0])
    if not (spec and spec.origin):
        return None
    path = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0].joinpath(*module.split("."))
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


@cache
def bytes_digest(module: str) -> str:
    """Of a module's file as it is, comments and all. Where this is equal, nothing needs to be parsed."""
    path = _file_of(module)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path else ""


class Code:
    """The statements that some names of modules reach, and the kernels that those statements name.

    Imports are followed only into the modules and packages that are `followed`. A kernel is named by a string that is
    its path from `kernel_folder`, or from the folder of the module.
    """

    def __init__(
        self, names: Iterable[tuple[str, str]], followed: Sequence[str], kernel_folder: Path | None = None
    ) -> None:
        self.modules: dict[str, Path] = {}
        self.kernels: list[Path] = []
        self._kernel_folder, self._reached = kernel_folder, set[_Statement]()
        self._followed = tuple(f"{name}." for name in followed)
        waiting = list(names)
        seen = set(waiting)
        for module, name in waiting:  # the list grows as it is read
            waiting += (found := [each for each in dict.fromkeys(self._reach(module, name)) if each not in seen])
            seen.update(found)

    def _followed_file(self, module: str) -> Path | None:
        return self.modules.get(module) or (_file_of(module) if f"{module}.".startswith(self._followed) else None)

    def _reach(self, module: str, name: str) -> Iterator[tuple[str, str]]:
        """Takes in the statements that define a name, and yields the names that they use."""
        if not (path := self._followed_file(module)):
            return
        self.modules[module], reached = path, self._reached
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        for statement in _statements(path):
            if statement in reached or (statement.defines and name != WHOLE and name not in statement.defines):
                continue
            reached.add(statement)
            contents = statement.contents
            yield from ((module, used) for used in sorted(contents.names))
            for imported, member in contents.imports:  # what is imported may be a module itself
                source = resolve_name(imported, package)
                is_module = member != WHOLE and self._followed_file(f"{source}.{member}")
                yield (f"{source}.{member}", WHOLE) if is_module else (source, member)
            for folder in filter(None, (path.parent, self._kernel_folder)):
                named = (folder / file_name for file_name in contents.file_names)
                self.kernels += [file for file in named if file.is_file() and file not in self.kernels]

    @property
    def digest(self) -> str:
        in_order = (each for module in sorted(self.modules) for each in _statements(self.modules[module]))
        return _digest(each.contents.digest for each in in_order if each in self._reached)
