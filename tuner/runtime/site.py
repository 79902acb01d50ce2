"""A site is a place in a compiled graph where an operator of ours runs. This module chooses what it runs.

The compiler hands each site its decision as a value. The graph names the site by a text that describes it, from which
another process rebuilds the site if it finds the graph in Inductor's cache.
"""

import ctypes
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from tuner.backends.device import Device
from tuner.backends.discovery import device_at
from tuner.definitions import Arguments, Call, preparations_of
from tuner.program import Program
from tuner.runtime import dispatch, kernels
from tuner.runtime.catalog import catalog, choices, lock, remember
from tuner.runtime.dispatch import Kernel
from tuner.runtime.finalists import runnable
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Policy, Resolution, for_site
from tuner.runtime.settings import fingerprint
from tuner.space import Candidate
from tuner.workloads import registry
from tuner.workloads.applicability import template_allowing
from tuner.workloads.workload import Workload

Swaps = frozenset[tuple[str, Candidate]]
generation = ctypes.c_int64()  # sites choose again when it changes, and C reads it on every call
_swaps: Swaps = frozenset()
_refused: dict[Swaps, set[str]] = defaultdict(set)
_sites: dict[str, "Site"] = {}


def resolve(policy: Policy, workload: Workload, device: Device) -> Resolution:
    return for_site(policy.resolve, workload, device)


def _switch_swaps(to: Swaps) -> None:
    global _swaps
    with lock:
        generation.value += hash(to) - hash(_swaps)  # so that earlier choices hold again when their swaps return
        _swaps = to


@contextmanager
def running(swaps: Mapping[str, Candidate]) -> Iterator[set[str]]:
    """Compiled sites run these finalists of their records meanwhile. Yields the workloads whose sites cannot."""
    _switch_swaps(frozenset(swaps.items()))
    try:
        yield _refused[_swaps]
    finally:
        _switch_swaps(frozenset())


def reads_unprepared(call: Call, position: int) -> bool:
    """Whether the call needs this argument as the operator's schema has it."""
    is_read = not isinstance(call, Program) or position in call.inputs
    return is_read and all(preparation.position != position for preparation in preparations_of(call))


@dataclass(frozen=True)
class Description:
    """All that a graph knows of a site. The site is called with a list of tensors and a list of dynamic sizes."""

    operator: str
    policy: list[Any]
    # Literals, lists, and: {"tensor": index}, {"size": index}, {"device": name}, {"torch": name} for a dtype or a
    # format, and {"omitted": [dtype, shape, strides]} for a weight that the graph holds only in prepared form.
    arguments: list[Any]
    prepared: list[Any]  # of each: its position, its layout and its index
    frozen: bool
    final: bool  # whether the omitted weights are gone for good, so that torch cannot take over
    context: str  # whatever else Inductor's cache must tell apart: the device, TF32, and the code that lowers the site

    @property
    def text(self) -> str:
        """JSON with no quotes, spaces or backslashes, since it becomes a literal in generated Python and C++."""
        return quote(json.dumps(asdict(self), separators=(",", ":"), sort_keys=True), safe="[]{}:,=/&")


def _decoded(argument: Any, tensors: Sequence[Any], sizes: Sequence[Any]) -> Any:
    match argument:
        case {"tensor": index}:
            return tensors[index]
        case {"size": index}:
            return sizes[index]
        case {"device": name}:
            return torch.device(name)
        case {"torch": name}:
            return getattr(torch, name)
        case list():
            return [_decoded(item, tensors, sizes) for item in argument]
    return argument


class Site:
    """The repeated layers of a model share one, and so choose once for each size."""

    def __init__(self, description: Description, policy: Policy) -> None:
        self.description, self.text = description, description.text
        self.operator = registry.operator(description.operator)
        self._policy = replace(policy, records=catalog(policy.database))  # the graph may lack what later ones need
        marked = {at: argument for at, argument in enumerate(description.arguments) if isinstance(argument, dict)}
        self._indices = {at: argument["tensor"] for at, argument in marked.items() if "tensor" in argument}
        self._omitted = {at: argument["omitted"] for at, argument in marked.items() if "omitted" in argument}
        self._prepared = {(position, layout): index for position, layout, index in description.prepared}
        self.written = [self._indices[at] for at in self.operator.problem().mutated() if at in self._indices]
        self.packed: dict[Hashable, Tensor] = {}  # frozen weights, in the forms that torch's libraries take
        self._decided: dict[Hashable, Resolution] = {}

    def placed(self, tensors: Sequence[Any], sizes: Sequence[Any], omitted: Callable[[int], Any]) -> list[Any]:
        """The operator's arguments. `omitted` gives what stands for the omitted weight at a position."""
        described = enumerate(self.description.arguments)
        return [omitted(at) if at in self._omitted else _decoded(x, tensors, sizes) for at, x in described]

    def arguments(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Arguments:
        """The operator's arguments, with uninitialised memory in place of omitted weights."""

        def uninitialised(position: int) -> Tensor:
            dtype, shape, strides = self._omitted[position]
            return tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype))

        return tuple(self.placed(tensors, sizes, uninitialised))

    def holder(self, position: int) -> int:
        """The index of the tensor at a position. For an omitted weight, that of the one that has its recipe."""
        return self.description.prepared[0][2] if position in self._omitted else self._indices[position]

    def indices(self, call: Call) -> dict[int, int]:
        """By the position of an argument, the index of the tensor that the call takes there."""
        return self._indices | {p.position: self._prepared[p.position, p.layout] for p in preparations_of(call)}

    def has_weights_for(self, call: Call) -> bool:
        """Whether the graph holds the weights in the forms that the call takes."""
        is_prepared = all((p.position, p.layout) in self._prepared for p in preparations_of(call))
        return is_prepared and not any(reads_unprepared(call, position) for position in self._omitted)

    def _kernel(self, resolution: Resolution, arguments: Arguments) -> Kernel:
        kernel = dispatch.kernel_for(resolution, arguments)
        if kernel.call and not self.has_weights_for(kernel.call):
            return dispatch.left_to_torch(resolution)
        return kernel._replace(verifier=None) if self.description.final else kernel

    def _key(self, workload: Workload, device: Device) -> Hashable:
        """A final site's decision holds whatever the switches say."""
        return workload, device, None if self.description.final else fingerprint()

    def _choose(self, arguments: Arguments) -> Kernel | None:
        if not (workload := dispatch.workload_of(self.operator, arguments)):
            return None
        workload = workload.replace(frozen=True) if self.description.frozen else workload
        device = device_at(arguments[0].device)
        resolution = self._decided.get(key := self._key(workload, device)) or resolve(self._policy, workload, device)
        if self.description.final and resolution.template:  # as in a graph from Inductor's cache, which brings none
            self._decided[key] = resolution
        if resolution.race and (swap := dict(_swaps).get(resolution.race.workload)):
            template = template_allowing(resolution.workload, swap, device, heuristics=False)
            swapped = replace(resolution, race=runnable(resolution.race)[swap], template=template)
            if (kernel := self._kernel(swapped, arguments)).call:
                return kernel
            if template:  # a schedule need not be legal at the sizes that borrow from its record
                _refused[_swaps].add(workload.text)
        return self._kernel(resolution, arguments)

    def choose(self, layouts: tuple[Layout, ...], sizes: tuple[int, ...], torch_device: torch.device) -> Kernel | None:
        """What runs for tensors like these. None if no workload describes them, or nothing may be loaded now."""
        key = self, generation.value, layouts, sizes, torch_device, fingerprint()
        with lock, suppress(kernels.NotLoadedError):
            if key not in choices:
                remember(key, self._choose(self.arguments([each.fake(torch_device) for each in layouts], sizes)))
            return choices[key]
        return None


def new_site(description: Description, policy: Policy, workload: Workload, resolution: Resolution) -> Site:
    """The site of a graph that is being compiled, which has been decided for the workload of its example."""
    with lock:
        made = Site(description, policy)
        known = _sites.setdefault(made.text, made)
        if known._policy != made._policy:  # an earlier graph has the same site, and may have chosen from older records
            known._policy, known._decided = made._policy, known._decided if description.final else {}
            generation.value += 1
        known.packed.clear()  # the weights may have been written since
        known._decided[known._key(workload, resolution.device)] = resolution
        return known


def site(text: str) -> Site:
    if text not in _sites:
        description = Description(**json.loads(unquote(text)))
        _sites.setdefault(text, Site(description, Policy.from_json(description.policy)))
    return _sites[text]
