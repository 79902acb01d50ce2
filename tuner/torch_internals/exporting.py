"""What `torch.export` knows of a program's inputs, and AOTInductor drops before it compiles the program."""

import traceback
from typing import Any
from unittest import mock

import torch
from torch import SymBool
from torch._inductor import aoti_compile_and_package
from torch.export import ExportedProgram


def program_being_packaged() -> ExportedProgram | None:
    """AOTInductor shows a pass only the graph, so the program is taken from the call that is under way."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is aoti_compile_and_package.__code__)
    return next((frame.f_locals["exported_program"] for frame in frames), None)


def assumptions(program: ExportedProgram) -> dict[Any, str]:
    """The conditions on dynamic sizes that `program.module()` asserts, as formulas, each with torch's words for it."""
    found = {}

    def note(condition: bool | SymBool, message: str) -> None:
        if isinstance(condition, SymBool):
            found[condition.node.expr] = message.removeprefix("Guard failed: ")

    if program._guards_code:
        module: Any = program.module()
        with mock.patch.object(torch, "_assert", note):
            module._guards_fn(*(node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")))
    return found
