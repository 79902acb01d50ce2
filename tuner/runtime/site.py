"""A site is a place in a compiled graph where an operator of ours runs. This module chooses what it runs.

A graph carries each site as text, so that it survives in Inductor's cache and is rebuilt in another process.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from tuner.backends.cpu.launch import NativeCall
from tuner.backends.device import Device
from tuner.backends.discovery import device_at
from tuner.definitions import Arguments, Call, preparations_of
from tuner.runtime import dispatch, weights
from tuner.runtime.catalog import catalog, choices, lock
from tuner.runtime.dispatch import Kernel
from tuner.runtime.finalists import runnable
from tuner.runtime.policy import Outcome, Policy, Resolution
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import Workload

NO_RECORD = (Outcome.MISS, Outcome.STALE)


def as_text(value: Any) -> str:
    """JSON with no quotes, spaces or backslashes, since it becomes a literal in generated Python and C++."""
    return quote(json.dumps(value, separators=(",", ":")), safe="[]{}:,=/&")


def from_text(text: str) -> Any:
    return json.loads(unquote(text))


def is_frozen(workload: Workload) -> bool:
    return bool(workload.values.get("frozen"))


def resolve(policy: Policy, workload: Workload, device: Device) -> Resolution:
    """As the policy resolves it, except that a frozen workload with no record may use the unfrozen one's."""
    resolution = policy.resolve(workload, device)
    if resolution.outcome in NO_RECORD and is_frozen(workload):
        unfrozen = policy.resolve(workload.replace(frozen=False), device)
        return unfrozen if unfrozen.template else resolution
    return resolution


_swaps: dict[str, Candidate] = {}
_refused: set[str] = set()


@contextmanager
def running(swaps: Mapping[str, Candidate]) -> Iterator[set[str]]:
    """Compiled sites run these finalists of their records meanwhile. Yields the workloads whose sites cannot."""

    def switch(to: Mapping[str, Candidate]) -> None:
        with lock:
            if to != _swaps:
                _swaps.clear(), _refused.clear(), choices.clear()
                _swaps.update(to)

    switch(swaps)
    try:
        yield _refused
    finally:
        switch({})


def _swapped(resolution: Resolution) -> Resolution:
    if not (resolution.race and (candidate := _swaps.get(resolution.race.workload))):
        return resolution
    template = template_allowing(resolution.workload, candidate, resolution.device, heuristics=False)
    return replace(resolution, race=runnable(resolution.race)[candidate], template=template) if template else resolution


def reads_unprepared(call: Call, position: int) -> bool:
    """Whether the call needs this argument as the operator's schema has it."""
    is_read = not isinstance(call, NativeCall) or position in call.inputs
    return is_read and all(preparation.position != position for preparation in preparations_of(call))


@dataclass(frozen=True)
class Description:
    """All that a graph knows of a site. The site is called with a list of tensors and a list of dynamic sizes."""

    operator: str
    policy: str
    # Literals, and: {"tensor": index}, {"size": index}, {"dtype": name}, or {"omitted": [dtype, shape, strides]} for
    # a weight that the graph holds only in prepared form.
    arguments: list[Any]
    prepared: list[Any] = field(default_factory=list)  # of each: its position, its layout and its index
    frozen: bool = False
    eager: bool = False  # whether a win must also pay for a call through Python
    final: bool = False  # whether the omitted weights are gone for good, so that torch cannot take over
    code: str = ""  # changes with the code that lowers the site, and so keeps Inductor's cache right

    @property
    def text(self) -> str:
        return as_text(asdict(self))


def _decoded(argument: Any, sizes: Sequence[Any]) -> Any:
    match argument:
        case {"size": index}:
            return sizes[index]
        case {"dtype": name}:
            return getattr(torch, name)
        case dict():
            return None
        case list():
            return [_decoded(item, sizes) for item in argument]
    return argument


class Site:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.operator = registry.operator(description.operator)
        self._policy = replace(Policy.from_text(description.policy), counts_host_time=description.eager)
        marked = {at: argument for at, argument in enumerate(description.arguments) if isinstance(argument, dict)}
        self._indices = {at: argument["tensor"] for at, argument in marked.items() if "tensor" in argument}
        self._omitted = {at: argument["omitted"] for at, argument in marked.items() if "omitted" in argument}
        self._prepared = {(position, layout): index for position, layout, index in description.prepared}

    def keep_current_records(self) -> None:
        """Runs when a graph with this site is compiled or loaded. The graph may lack what a later record needs."""
        with lock:
            kept, current = self._policy.records, catalog(self._policy.database)
            self._policy = replace(self._policy, records=current)
            if kept not in (None, current):
                choices.clear()  # an earlier graph has the same site, and may have chosen from the older records

    def arguments(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Arguments:
        """The operator's arguments, with uninitialised memory in place of omitted weights."""
        arguments = _decoded(self.description.arguments, sizes)
        for position, index in self._indices.items():
            arguments[position] = tensors[index]
        for position, (dtype, shape, strides) in self._omitted.items():
            arguments[position] = tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        return tuple(arguments)

    def choose(self, arguments: Arguments) -> Kernel | None:
        """None if no workload describes the arguments, which may be fake."""
        if not (workload := dispatch.workload_of(self.operator, arguments)):
            return None
        workload = workload.replace(frozen=True) if self.description.frozen else workload
        resolution = _swapped(resolve(self._policy, workload, device_at(arguments[0].device)))
        kernel = dispatch.kernel_for(resolution, arguments)
        if kernel.call and any((p.position, p.layout) not in self._prepared for p in preparations_of(kernel.call)):
            _refused.add(workload.text)
            return dispatch.left_to_torch(kernel.resolution)  # a record that is newer than the graph
        return kernel

    def indices(self, call: Call) -> dict[int, int]:
        """By the position of an argument, the index of the tensor that the call takes there."""
        return self._indices | {p.position: self._prepared[p.position, p.layout] for p in preparations_of(call)}

    def lacks_weights(self, call: Call) -> bool:
        return any(reads_unprepared(call, position) for position in self._omitted)

    def runner(self, kernel: Kernel | None, sizes: Sequence[int]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
        """A function from the site's tensors to its outputs, through the kernel or else through torch."""
        scalars = _decoded(self.description.arguments, sizes)

        def gather(tensors: Sequence[Tensor], indices: dict[int, int], recovered: Sequence[int]) -> Arguments:
            arguments = scalars.copy()
            for position in recovered:
                arguments[position] = weights.original(tensors[self.description.prepared[0][2]], position)
            for position, index in indices.items():
                arguments[position] = tensors[index]
            return tuple(arguments)

        omitted = list(self._omitted)

        def run_torch(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            if kernel:
                kernel.tally.calls.value += 1
            return dispatch.as_declared(self.operator, gather(tensors, self._indices, omitted))

        if not (kernel and kernel.call):
            return run_torch
        call, indices, misalignment = kernel.call, self.indices(kernel.call), kernel.misalignment
        needed, tally = [position for position in omitted if reads_unprepared(call, position)], kernel.tally
        verifier = None if self.description.final else kernel.verifier

        def run_kernel(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            if misalignment and any(tensor.data_ptr() & misalignment for tensor in tensors):
                return run_torch(tensors)
            tally.calls.value += 1
            if not verifier:
                return call(*gather(tensors, indices, needed))
            forms = {p.position: tensors[indices[p.position]] for p in preparations_of(call)}
            return verifier(
                lambda *plain: call(*(forms.get(position, argument) for position, argument in enumerate(plain))),
                gather(tensors, self._indices, omitted),
            )

        return run_kernel

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """The path for tensors of any geometry, as when a graph is interpreted rather than lowered."""
        runner = dispatch.remembered(
            self, (*tensors, *sizes), lambda *_: self.runner(self.choose(self.arguments(tensors, sizes)), sizes)
        )
        return (runner or self.runner(None, sizes))(tensors)


@cache
def site(text: str) -> Site:
    return Site(Description(**from_text(text)))
