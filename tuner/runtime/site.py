"""A site is a place in a compiled graph where an operator of ours runs. This module chooses what it runs.

The compiler hands each site its decision as a value. The graph names the site by a text that describes it, from which
another process rebuilds the site if it finds the graph in Inductor's cache.
"""

import ctypes
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tuner.backends.device import Device
from tuner.backends.discovery import device_at
from tuner.definitions import Arguments, Call, preparations_of
from tuner.program import Program
from tuner.runtime import dispatch, kernels, weights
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

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from a site's tensors to its outputs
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
    policy: str
    # Literals, lists, and: {"tensor": index}, {"size": index}, {"device": name}, {"torch": name} for a dtype or a
    # format, and {"omitted": [dtype, shape, strides]} for a weight that the graph holds only in prepared form.
    arguments: list[Any]
    prepared: list[Any]  # of each: its position, its layout and its index
    frozen: bool
    counts_host_time: bool
    final: bool  # whether the omitted weights are gone for good, so that torch cannot take over
    context: str  # whatever else Inductor's cache must tell apart: the device, TF32, and the code that lowers the site

    @property
    def text(self) -> str:
        """JSON with no quotes, spaces or backslashes, since it becomes a literal in generated Python and C++."""
        return quote(json.dumps(asdict(self), separators=(",", ":")), safe="[]{}:,=/&")


def _decoded(argument: Any, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
    match argument:
        case {"tensor": index}:
            return tensors[index]
        case {"size": index}:
            return sizes[index]
        case {"device": name}:
            return torch.device(name)
        case {"torch": name}:
            return getattr(torch, name)
        case {"omitted": [dtype, shape, strides]}:
            return tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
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
        self._omitted = [at for at, argument in marked.items() if "omitted" in argument]
        self._prepared = {(position, layout): index for position, layout, index in description.prepared}
        self.written = [self._indices[at] for at in self.operator.problem().mutated() if at in self._indices]
        self._decided: dict[tuple[Any, ...], Resolution] = {}
        self._packed: WeakKeyDictionary[Any, dict[Any, Tensor]] = WeakKeyDictionary()  # by a weight's storage
        self._final: Kernel | None = None

    def arguments(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Arguments:
        """The operator's arguments, with uninitialised memory in place of omitted weights."""
        return tuple(_decoded(self.description.arguments, tensors, sizes))

    def indices(self, call: Call) -> dict[int, int]:
        """By the position of an argument, the index of the tensor that the call takes there."""
        return self._indices | {p.position: self._prepared[p.position, p.layout] for p in preparations_of(call)}

    def has_weights_for(self, call: Call) -> bool:
        """Whether the graph holds the weights in the forms that the call takes."""
        is_prepared = all((p.position, p.layout) in self._prepared for p in preparations_of(call))
        return is_prepared and not any(reads_unprepared(call, position) for position in self._omitted)

    def _kernel(self, resolution: Resolution, arguments: Arguments) -> Kernel:
        kernel = dispatch.kernel_for(resolution, arguments)
        return dispatch.left_to_torch(resolution) if kernel.call and not self.has_weights_for(kernel.call) else kernel

    def _choose(self, arguments: Arguments) -> Kernel | None:
        if not (workload := dispatch.workload_of(self.operator, arguments)):
            return None
        workload = workload.replace(frozen=True) if self.description.frozen else workload
        device = device_at(arguments[0].device)
        resolution = self._decided.get((workload, device, fingerprint())) or resolve(self._policy, workload, device)
        if resolution.race and (swap := dict(_swaps).get(resolution.race.workload)):
            template = template_allowing(resolution.workload, swap, device, heuristics=False)
            swapped = replace(resolution, race=runnable(resolution.race)[swap], template=template)
            if (kernel := self._kernel(swapped, arguments)).call:
                return kernel
            if template:  # a schedule need not be legal at the sizes that borrow from its record
                _refused[_swaps].add(workload.text)
        kernel = self._kernel(resolution, arguments)
        if self.description.final:
            self._final = kernel._replace(verifier=None) if kernel.call else self._final
        return self._final or kernel

    def choose(self, layouts: tuple[Layout, ...], sizes: tuple[int, ...], torch_device: torch.device) -> Kernel | None:
        """What runs for tensors like these. None if no workload describes them, or nothing may be loaded now."""
        key = self, generation.value, layouts, sizes, torch_device, fingerprint()
        with lock, suppress(kernels.NotLoadedError):
            if key not in choices:
                remember(key, self._choose(self.arguments([each.fake(torch_device) for each in layouts], sizes)))
            return choices[key]
        return None

    def _run_baseline(self, baseline: Call, plain: list[Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Frozen weights are packed for it at the first call, and kept as long as the graph holds its own form."""
        if self.written:  # such a call cannot be tried twice
            return baseline(*plain)
        arguments = plain.copy()
        try:
            for each in preparations_of(baseline):
                held = (
                    tensors[self.description.prepared[0][2]] if each.position in self._omitted else plain[each.position]
                )
                packed = self._packed.setdefault(held.untyped_storage(), {})
                if (key := (each.position, each.layout, held.storage_offset())) not in packed:
                    packed[key] = each.pack(*plain)
                arguments[each.position] = packed[key]
            return baseline(*arguments)
        except RuntimeError:  # a library may refuse a type on this processor, or a tensor's strides
            return self.operator.problem().compute(*plain)

    def runner(self, kernel: Kernel | None, sizes: Sequence[int], through_torch: Call) -> Runner:
        """Runs the site by way of Python: with the kernel if it can, or else with torch."""
        described, indices, omitted = self.description.arguments, self._indices, self._omitted
        lists = [at for at, argument in enumerate(described) if isinstance(argument, list)]  # which may hold tensors
        scalars = [
            None if at in (*indices, *omitted, *lists) else _decoded(x, (), sizes) for at, x in enumerate(described)
        ]
        call = kernel and kernel.call
        forms = {p.position: self._prepared[p.position, p.layout] for p in preparations_of(call)} if call else {}

        def gather(tensors: Sequence[Tensor], recovered: Sequence[int] = omitted) -> list[Any]:
            arguments = scalars.copy()
            for position, index in indices.items():
                arguments[position] = tensors[index]
            for position in lists:
                arguments[position] = _decoded(described[position], tensors, sizes)
            for position in recovered:
                arguments[position] = weights.original(tensors[self.description.prepared[0][2]], position)
            return arguments

        def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            if kernel:
                kernel.tally.calls.value += 1
            if not (kernel and call) or any(tensor.data_ptr() & kernel.misalignment for tensor in tensors):
                return self._run_baseline(through_torch, gather(tensors), tensors)

            def run_kernel(*plain: Any) -> Sequence[Tensor]:
                return call(*(tensors[forms[at]] if at in forms else argument for at, argument in enumerate(plain)))

            if kernel.verifier:
                return kernel.verifier(run_kernel, tuple(gather(tensors)))
            return run_kernel(*gather(tensors, ()))

        return run

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
        """For a graph that is interpreted rather than lowered."""
        kernel = self.choose(tuple(map(Layout.of, tensors)), tuple(sizes), tensors[0].device)
        return self.runner(kernel, sizes, lambda *given: dispatch.as_declared(self.operator, given))(tensors)


def new_site(description: Description, policy: Policy, workload: Workload, resolution: Resolution) -> Site:
    """The site of a graph that is being compiled, which has been decided for the workload of its example."""
    with lock:
        made = Site(description, policy)
        known = _sites.setdefault(made.text, made)
        if known._policy != made._policy:  # an earlier graph has the same site, and may have chosen from older records
            known._policy, known._decided, known._final = made._policy, {}, None
            generation.value += 1
        known._packed.clear()  # the weights may have been written since
        known._decided[workload, resolution.device, fingerprint()] = resolution
        return known


def site(text: str) -> Site:
    if text not in _sites:
        description = Description(**json.loads(unquote(text)))
        policy = replace(Policy.from_text(description.policy), counts_host_time=description.counts_host_time)
        _sites.setdefault(text, Site(description, policy))
    return _sites[text]
