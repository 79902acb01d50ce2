"""Torch's private names are used only in tuner/torch_internals, which is all that a new release can break."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
INTERNALS = ROOT / "tuner" / "torch_internals"
OTHERS = [f for part in ("tuner", "search_spaces") for f in (ROOT / part).rglob("*.py") if f.parent != INTERNALS]
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def dotted_names(file):
    """What the file imports, and the chains of attributes that it reads."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def private_attributes(file):
    """Those read from anything but `self`, or named in a string."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and not re.match(r"self$|aten$|torch\.ops\.", ast.unparse(node.value)):
            yield from filter(PRIVATE.fullmatch, [node.attr])
        elif isinstance(node, ast.Constant) and PRIVATE.fullmatch(str(node.value)):
            yield node.value


def test_no_other_file_reaches_into_torch():
    """An operator is named through `torch.ops`, which is public whatever the operator is called."""
    reaches = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]")
    assert [(str(file), name) for file in OTHERS for name in dotted_names(file) if reaches.match(name)] == []


def test_no_other_file_repeats_a_private_attribute_of_torchs_objects():
    wrapped = {name for file in INTERNALS.glob("*.py") for name in private_attributes(file)}
    assert {"_schema", "_dynamo_source"} <= wrapped
    assert [(str(file), name) for file in OTHERS for name in private_attributes(file) if name in wrapped] == []
