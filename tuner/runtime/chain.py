"""What Inductor's generated code calls for a chain: sites that follow one another with nothing in between.

A chain has a table from its dynamic sizes to a stage, which C runs in one entry. Python runs only the first time that
the chain meets a size, and where some site has no program. The programs around such a site are then stages again.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.definitions import Call
from tuner.program import executor
from tuner.runtime import kernels
from tuner.runtime.dispatch import Kernel
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Outcome
from tuner.runtime.runners import runner
from tuner.runtime.settings import fingerprint, warn_once
from tuner.runtime.site import generation, site
from tuner.runtime.stages import Link, NativeLink, View, last_uses, native, stage_words
from tuner.source import Source
from tuner.torch_internals.core import (
    DATA_POINTER_FUNCTION,
    reinterpret_tensor,
    tensors_from_capsules,
    without_autocast,
)
from tuner.workloads.applicability import races_inductor

MOST_SIZES = 2048  # of one chain; a full table starts afresh
Key = tuple[int, ...]  # a number that changes with the switches, and then the sizes


def extension_source() -> Source:
    headers = {"executor.h": executor.header("executor.h")}
    return executor.host_source(Path(__file__).with_name("chain.c"), headers)


@cache
def _load_extension() -> Any:
    module = executor.load_extension("tuner_chain", extension_source())
    module.connect(DATA_POINTER_FUNCTION, ctypes.addressof(generation))
    return module


def extension() -> Any:
    """The module of chain.c. None, after a warning, if it does not build or load."""
    return kernels.or_torch("compiled graphs", _load_extension)


def evaluated(source: str) -> Any:
    """The value of an expression that the compiler wrote."""
    return eval(source, {each.__name__: each for each in (math, torch, site, Chain, Layout, Link, View)})


class _Step(NamedTuple):
    """Either a stage, which C runs, or one link that Python runs."""

    words: bytes  # of the stage; chain.c reads them from here
    run: Callable[[dict[int, Tensor]], None]  # adds its outputs to the buffers, and keeps alive what the words point to
    last_used: Sequence[int]  # the chain's own buffers that are not needed afterwards


class Chain:
    """`call` takes the dynamic sizes, and then the buffers of the inputs and of the outputs that others read.

    It returns None, or else buffers that replace those outputs, so that a result of torch needs no copy.
    """

    def __init__(
        self, links: Callable[..., Sequence[Link]], device: str, sizes: int, inputs: int, outputs: int, is_first: bool
    ) -> None:
        """The first chain of a graph reads the switches, for all of them."""
        self._links, self._device = links, torch.device(device)
        self._outputs = range(inputs, inputs + outputs)
        self._table: dict[Key, _Step] = {}  # where one stage runs the whole chain
        self._steps: dict[Key, list[_Step]] = {}
        self._extension = extension()
        call = partial(self._extension.call if self._extension else _call_in_python, self._table, is_first, sizes)
        self.call = partial(call, self._run)
        # The C++ wrapper gives bytes of addresses in place of the buffers. If it gets a key, it calls `run_handles`.
        self.call_on_addresses = partial(call, lambda key, _: key)

    def _choose(self, link: Link) -> tuple[Kernel | None, NativeLink | None]:
        kernel = link.site.choose(tuple([view.layout for view in link.inputs]), link.sizes, self._device)
        if not (kernel and self._extension) or kernel.verifier:
            return kernel, None
        return kernel, native(link, kernel.call, kernel.misalignment, kernel.tally.address)

    def _baseline(self, link: Link, index: int, sizes: Sequence[int], kernel: Kernel | None) -> Call | None:
        """What the graph would have run for a site that has no kernel, if that is not eager torch.

        A switch or a fault that sends a site to torch must not also make it compile or pack anything.
        """
        if not (sizes and kernel) or kernel.call or kernel.resolution.outcome == Outcome.DISABLED:
            return None
        operator, found = link.site.operator, kernel.resolution
        if self._device.type == "cpu" and (baseline := operator.problem().inductors_cpu_baseline(found.workload)):
            return baseline
        if not races_inductor(found.workload, found.device) or kernels.capturing(self._device):
            return None
        from tuner.runtime.fused import fused_call  # importing Inductor is slow, and few processes need it here

        try:
            return fused_call(link, lambda *sizes: self._links(*sizes)[index], sizes, self._device)
        except Exception as error:  # eager torch is right too, and needs no compiler
            cause = f"Inductor could not compile {operator.name} for the sizes that have no record"
            warn_once(("fused", operator), f"{cause}, so they run eager torch: {error}")
            return None

    def _stage(self, chosen: Sequence[Any], last_used: Sequence[int], is_whole: bool) -> _Step:
        """`chosen` has what `_choose` gave for each link. The whole chain's stage takes all the chain's buffers."""
        natives, given = [each for _, each in chosen], range(self._outputs.stop)
        own = [view for each in natives for view in each.link.outputs if view.buffer not in given]
        made = [view for view in own if view.buffer not in last_used]  # for a later step to read
        inside = {view.buffer for view in own if view.buffer in last_used}
        tensors = given if is_whole else sorted(last_uses([each.link for each in natives]).keys() - inside)
        programs = [each.program.handle(self._device.index or 0) for each in natives]
        words = stage_words(natives, programs, tensors, self._device)

        def run(buffers: dict[int, Tensor]) -> None:
            for buffer, layout, _ in made:
                buffers[buffer] = torch.empty(layout.extent, dtype=layout.dtype, device=self._device)
            if not self._extension.run(words, *[buffers[each] for each in tensors]):  # an address is misaligned
                for kernel, each in chosen:
                    _in_python(each.link, kernel)(buffers)

        return _Step(words, run, last_used)

    def _split(self, sizes: Sequence[int]) -> Iterator[_Step]:
        links = self._links(*sizes)
        chosen, last_used = list(map(self._choose, links)), [list[int]() for _ in links]
        for buffer, index in last_uses(links).items():
            if buffer >= self._outputs.stop:
                last_used[index].append(buffer)
        for is_native, group in groupby(range(len(links)), lambda index: bool(chosen[index][1])):
            indices = list(group)
            if is_native:
                ending = [buffer for index in indices for buffer in last_used[index]]
                yield self._stage([chosen[index] for index in indices], ending, len(indices) == len(links))
            else:
                for index in indices:
                    link, kernel = links[index], chosen[index][0]
                    run = _in_python(link, kernel, self._baseline(link, index, sizes, kernel))
                    yield _Step(b"", run, last_used[index])

    def _new_steps(self, key: Key) -> list[_Step]:
        steps = list(self._split(key[1:]))
        if kernels.capturing(self._device):  # nothing was built or loaded, so a later call may do better
            return steps
        if len(self._steps) >= MOST_SIZES:
            self._steps.clear()
            self._table.clear()
        if len(steps) == 1 and steps[0].words:
            self._table[key] = steps[0]
        return self._steps.setdefault(key, steps)

    def _run(self, key: Key, tensors: Sequence[Tensor]) -> list[Tensor]:
        buffers, steps = dict(enumerate(tensors)), self._steps.get(key) or self._new_steps(key)
        with without_autocast():
            for _, run, last_used in steps:
                run(buffers)
                for buffer in last_used:
                    buffers.pop(buffer, None)
        return [buffers[each] for each in self._outputs]

    def run_handles(self, key: Key, capsules: list[Any]) -> None:
        """For the C++ wrapper, whose tensors cannot be replaced, but can be given other memory."""
        tensors = tensors_from_capsules(capsules)
        for index, result in zip(self._outputs, self._run(key, tensors), strict=True):
            tensors[index].set_(result.untyped_storage(), result.storage_offset(), result.shape, result.stride())


def _call_in_python(table: object, is_first: bool, size_count: int, otherwise: Callable[..., Any], *values: Any) -> Any:
    """Stands in for the extension's `call`, where a cached graph runs on a machine that cannot build it."""
    return otherwise((hash((generation.value, fingerprint())), *values[:size_count]), values[size_count:])


def _in_python(link: Link, kernel: Kernel | None, baseline: Call | None = None) -> Callable[[dict[int, Tensor]], None]:
    """Each result becomes the buffer of its output, with no copy if it is laid out as the graph expects."""
    run, outputs = runner(link, kernel, baseline), [(at, layout, (layout.extent,)) for at, layout, _ in link.outputs]

    def run_in_python(buffers: dict[int, Tensor]) -> None:
        if kernel:
            kernel.tally.calls.value += 1
        for (buffer, layout, flat), result in zip(outputs, run(buffers), strict=True):
            buffers[buffer] = reinterpret_tensor(layout.holding(result), flat, (1,), 0)

    return run_in_python
