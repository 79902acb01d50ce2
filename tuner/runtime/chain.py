"""What Inductor's generated code calls for a chain: sites that follow one another with nothing in between.

A chain has a table from its dynamic sizes to a stage, which C runs in one entry. Python runs only the first time that
the chain meets a size, and where some site has no program. The programs around such a site are then stages again.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.backends.cache import build, store
from tuner.definitions import Call
from tuner.program import executor, first_launch_waits
from tuner.runtime import kernels
from tuner.runtime.dispatch import Kernel
from tuner.runtime.layouts import Layout
from tuner.runtime.policy import Outcome, Resolution
from tuner.runtime.settings import fingerprint, warn_once
from tuner.runtime.site import Runner, generation, site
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
    loader = ExtensionFileLoader("tuner_chain", str(store(build(extension_source()))))
    module: Any = module_from_spec(spec_from_loader(loader.name, loader))  # type: ignore[arg-type]
    module.connect(DATA_POINTER_FUNCTION, ctypes.addressof(generation))
    return module


def extension() -> Any:
    """The module of chain.c. None, after a warning, if it does not build or load."""
    return kernels.or_torch("compiled graphs", _load_extension)


def evaluated(source: str) -> Any:
    """The value of an expression that the compiler wrote."""
    return eval(source, {each.__name__: each for each in (math, torch, site, Chain, Layout, Link, View)})


class _Stage(NamedTuple):
    """Adjacent links that either C or Python runs."""

    words: bytes  # empty if Python runs them
    links: Sequence[Link]
    kernels: Sequence[Kernel | None]  # which keep alive what the words point to
    runners: Sequence[Runner]  # empty if C runs them
    last_used: Sequence[Sequence[int]]  # by each link: the chain's own buffers that are not needed afterwards
    tensors: Sequence[int] = ()  # the buffers that C is given
    made: Sequence[View] = ()  # those of them that are the chain's own, and that a later stage reads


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
        self._table: dict[Key, _Stage] = {}  # where one stage runs the whole chain
        self._stages: dict[Key, list[_Stage]] = {}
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

    def _as_inductor_would(self, link: Link, index: int, sizes: Sequence[int], found: Resolution) -> Call | None:
        """What the graph would have run for the site without us, if that is not eager torch."""
        operator, on_cpu = link.site.operator, self._device.type == "cpu"
        if on_cpu and (baseline := operator.problem().inductors_cpu_baseline(found.workload)):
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

    def _runner(self, link: Link, index: int, sizes: Sequence[int], kernel: Kernel | None) -> Runner:
        """A switch or a fault that sends a site to torch must not also make it compile or pack anything."""
        call = None
        if sizes and kernel and not kernel.call and kernel.resolution.outcome != Outcome.DISABLED:
            call = self._as_inductor_would(link, index, sizes, kernel.resolution)
        return link.site.runner(kernel, link.sizes, call or link.site.operator.problem().compute)

    def _split(self, sizes: Sequence[int]) -> list[_Stage]:
        links, given, stages = self._links(*sizes), range(self._outputs.stop), []
        chosen, last_use, last_used = list(map(self._choose, links)), last_uses(links), [list[int]() for _ in links]
        for buffer in last_use.keys() - given:
            last_used[last_use[buffer]].append(buffer)
        for is_native, group in groupby(range(len(links)), lambda index: bool(chosen[index][1])):
            indices = list(group)
            part = slice(indices[0], indices[-1] + 1)
            found, natives = zip(*chosen[part], strict=True)
            stage = _Stage(b"", links[part], found, (), last_used[part])
            if not is_native:
                stage = stage._replace(runners=[self._runner(links[at], at, sizes, chosen[at][0]) for at in indices])
            else:
                own = [view for link in stage.links for view in link.outputs if view.buffer not in given]
                made = [view for view in own if last_use[view.buffer] >= part.stop]
                inside = {view.buffer for view in own} - {view.buffer for view in made}
                tensors = given if len(indices) == len(links) else sorted(last_uses(stage.links).keys() - inside)
                programs = [each.program.handle(self._device.index or 0) for each in natives]
                words = stage_words(natives, programs, tensors, self._device)
                stage = stage._replace(words=words, tensors=tensors, made=made)
            stages.append(stage)
        return stages

    def _stages_for(self, key: Key) -> list[_Stage]:
        if stages := self._stages.get(key):
            return stages
        stages = self._split(key[1:])
        if kernels.capturing(self._device):  # nothing was built or loaded, so a later call may do better
            return stages
        if len(self._stages) >= MOST_SIZES:
            self._stages.clear()
            self._table.clear()
        if len(stages) == 1 and stages[0].words:
            self._table[key] = stages[0]
        return self._stages.setdefault(key, stages)

    def _run(self, key: Key, tensors: Sequence[Tensor]) -> list[Tensor]:
        buffers = dict(enumerate(tensors))
        for stage in self._stages_for(key):
            for buffer, layout, _ in stage.made:
                buffers[buffer] = torch.empty(layout.extent, dtype=layout.dtype, device=self._device)
            runners = stage.runners
            if stage.words and not self._extension.run(stage.words, *[buffers[each] for each in stage.tensors]):
                pairs = zip(stage.links, stage.kernels, strict=True)  # an address is misaligned
                runners = [self._runner(link, 0, (), kernel) for link, kernel in pairs]
            for link, runner, last_used in zip_longest(stage.links, runners, stage.last_used):
                if runner:
                    _run_in_python(link, runner, buffers)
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


def _run_in_python(link: Link, runner: Runner, buffers: dict[int, Tensor]) -> None:
    """Each result becomes the buffer of its output, with no copy if it is laid out as the graph expects."""
    tensors = [reinterpret_tensor(buffers[at], *layout[1:], offset) for at, layout, offset in link.inputs]
    with first_launch_waits() if link.waits else nullcontext(), without_autocast():
        results = runner(tensors)
    for (buffer, layout, _), result in zip(link.outputs, results, strict=True):
        buffers[buffer] = reinterpret_tensor(layout.holding(result), (layout.extent,), (1,), 0)
