"""Writes the calls of adjacent sites as the words that chain.h runs.

A tensor that only these sites use never reaches Inductor. It lies in one workspace, as does the programs' scratch.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tuner.program import Program
from tuner.runtime.layouts import Layout
from tuner.runtime.site import Site

_NULL, _WORKSPACE = -1, -2
_ALIGNMENT_BYTES = 256


class View(NamedTuple):
    buffer: int  # the chain numbers its buffers: first those that it is given, and then its own
    layout: Layout
    offset: int = 0  # in elements

    @property
    def offset_bytes(self) -> int:
        return self.offset * self.layout.dtype.itemsize


class Link(NamedTuple):
    """One site of a chain, at one set of sizes."""

    site: Site
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    sizes: tuple[int, ...]
    settled: tuple[int, ...]  # the indices of the inputs that nothing in flight writes
    waits: bool  # whether all earlier work must have finished before it starts


class NativeLink(NamedTuple):
    link: Link
    program: Program
    inputs: Sequence[View | None]  # as the program takes them
    misalignment: int  # the bits that must be clear in every address
    counter: int  # the address of a tally's count, or 0


def native(link: Link, call: object, misalignment: int, counter: int = 0) -> NativeLink | None:
    """None unless C can make the call."""
    if not isinstance(call, Program) or any(view.offset_bytes & misalignment for view in link.inputs):
        return None
    outputs = zip(link.outputs, call.outputs, strict=True)
    if not all(view.layout.matches(Layout(each.dtype, each.shape, each.strides)) for view, each in outputs):
        return None
    indices = link.site.indices(call)
    inputs = [link.inputs[indices[position]] if position in indices else None for position in call.inputs]
    return NativeLink(link, call.at([x.offset_bytes if x else 0 for x in inputs]), inputs, misalignment, counter)


def last_uses(links: Sequence[Link]) -> dict[int, int]:
    """By buffer, the index of the last link that uses it."""
    return {view.buffer: index for index, link in enumerate(links) for view in (*link.inputs, *link.outputs)}


class _Workspace:
    """Gives each block the lowest place that is free, so that a chain keeps using memory that is in the cache."""

    def __init__(self) -> None:
        self.bytes = 0
        self._taken: list[tuple[int, int, int]] = []  # the start and the end of each block, and its last link

    def place(self, size: int, first_link: int, last_link: int) -> int:
        self._taken = sorted(block for block in self._taken if block[2] >= first_link)
        start, size = 0, size + -size % _ALIGNMENT_BYTES
        for other_start, other_end, _ in self._taken:
            if start + size <= other_start:
                break
            start = max(start, other_end)
        self._taken.append((start, start + size, last_link))
        self.bytes = max(self.bytes, start + size)
        return start


def stage_words(
    natives: Sequence[NativeLink], programs: Sequence[int], tensors: Sequence[int], torch_device: torch.device
) -> bytes:
    """`programs` has a word for each link's program. `tensors` are the buffers that the stage will be given."""
    places = {buffer: (index, 0) for index, buffer in enumerate(tensors)}
    misalignments, calls = [0] * len(tensors), list[int]()
    workspace, last_use = _Workspace(), last_uses([each.link for each in natives])
    for index, (link, program, inputs, misalignment, counter) in enumerate(natives):
        for buffer, layout, _ in link.outputs:
            if buffer not in places:
                size = layout.extent * layout.dtype.itemsize
                places[buffer] = _WORKSPACE, workspace.place(size, index, last_use[buffer])
        settled_views = [link.inputs[at] for at in link.settled]
        settled = sum(1 << at for at, view in enumerate(inputs[:63]) if view in settled_views)
        calls += counter, settled, link.waits, len(inputs) + len(link.outputs) + 1
        alignments = [program.alignments.get(position, 1) for position in program.inputs] + [1] * len(link.outputs)
        for view, alignment in zip((*inputs, *link.outputs), alignments, strict=True):
            tensor, start = places[view.buffer] if view else (_NULL, 0)
            calls += tensor, start + (view.offset_bytes if view else 0)
            if tensor >= 0:
                misalignments[tensor] |= misalignment | alignment - 1
        calls += _WORKSPACE, workspace.place(program.scratch_bytes, index, index)
    gpu = -1 if torch_device.type == "cpu" else torch_device.index
    return array("q", [len(natives), len(tensors), workspace.bytes, gpu, *programs, *misalignments, *calls]).tobytes()
