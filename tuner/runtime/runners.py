"""Runs a site by way of Python: with torch, or with a kernel that C cannot call.

A runner must cost no more than the lines that Inductor would have written in its place. So all that depends only on
sizes is worked out when it is made, and a call only views its buffers.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from tuner.definitions import Call, Preparation, preparations_of
from tuner.program import first_launch_waits
from tuner.runtime import weights
from tuner.runtime.dispatch import Kernel
from tuner.runtime.stages import Link, View
from tuner.torch_internals.core import reinterpret_tensor

Buffers = Mapping[int, Tensor]  # by the numbers that views give them
Runner = Callable[[Buffers], Sequence[Tensor]]  # gives a site's outputs


def _gatherer(arguments: list[Any]) -> Callable[[Buffers], list[Any]]:
    """Gives the arguments, with a tensor for each view, and for each function what it makes of the buffers."""
    views = [(at, x.buffer, *x.layout[1:], x.offset) for at, x in enumerate(arguments) if isinstance(x, View)]
    functions = {at: x for at, x in enumerate(arguments) if callable(x)}
    for at, x in enumerate(arguments):
        if isinstance(x, list) and any(isinstance(item, View) for item in x):
            functions[at] = _gatherer(x)

    def gather(buffers: Buffers) -> list[Any]:
        given = arguments.copy()
        for at, buffer, shape, strides, offset in views:
            given[at] = reinterpret_tensor(buffers[buffer], shape, strides, offset)
        for at, function in functions.items():
            given[at] = function(buffers)
        return given

    return gather


def _address(view: View, buffers: Buffers) -> int:
    return buffers[view.buffer].data_ptr() + view.offset_bytes


def _plain_arguments(link: Link) -> list[Any]:
    """For `_gatherer`, as the operator's schema has them. Weights that the graph omits are computed again."""

    def original(position: int, buffers: Buffers) -> Tensor:
        return weights.original(_address(link.inputs[link.site.holder(position)], buffers), position)

    return link.site.placed(link.inputs, link.sizes, lambda position: partial(original, position))


def _packer(link: Link, preparation: Preparation) -> Callable[[Buffers], Tensor]:
    """Packs a frozen weight for a baseline at the first call, and keeps it as long as the graph holds its own form."""
    held, packed = link.inputs[link.site.holder(preparation.position)], link.site.packed
    form = f"{preparation.position} {preparation.layout} {held.layout}"

    def weight(buffers: Buffers) -> Tensor:
        if (known := packed.get(key := (form, _address(held, buffers)))) is None:
            known = packed[key] = preparation.pack(*_gatherer(_plain_arguments(link))(buffers))
            weakref.finalize(buffers[held.buffer].untyped_storage(), packed.pop, key, None)
        return known

    return weight


def _with_torch(link: Link, baseline: Call | None) -> Runner:
    call, arguments = baseline or link.site.operator.problem().compute, _plain_arguments(link)
    for preparation in preparations_of(call):
        arguments[preparation.position] = _packer(link, preparation)
    gather = _gatherer(arguments)

    def run(buffers: Buffers) -> Sequence[Tensor]:
        try:
            return call(*gather(buffers))
        except RuntimeError:  # a library may refuse a type on this processor, or a tensor's strides
            if not baseline or link.site.written:  # a call that writes cannot be tried twice
                raise
            return _with_torch(link, None)(buffers)

    return run


def _with_kernel(link: Link, kernel: Kernel, call: Call, baseline: Call | None) -> Runner:
    arguments = link.site.placed(link.inputs, link.sizes, lambda _: None)
    for position, index in link.site.indices(call).items():
        arguments[position] = link.inputs[index]
    gather, prepared = _gatherer(arguments), {preparation.position for preparation in preparations_of(call)}

    def run(buffers: Buffers) -> Sequence[Tensor]:
        if kernel.misalignment and any(_address(view, buffers) & kernel.misalignment for view in link.inputs):
            return _with_torch(link, baseline)(buffers)
        given = gather(buffers)

        def run_kernel(*plain: Any) -> Sequence[Tensor]:
            return call(*(given[at] if at in prepared else argument for at, argument in enumerate(plain)))

        with first_launch_waits() if link.waits else nullcontext():
            if kernel.verifier:
                return kernel.verifier(run_kernel, tuple(_gatherer(_plain_arguments(link))(buffers)))
            return call(*given)

    return run


def runner(link: Link, kernel: Kernel | None, baseline: Call | None = None) -> Runner:
    """Runs the kernel if it can, and otherwise the baseline or eager torch. It counts no call."""
    return _with_kernel(link, kernel, kernel.call, baseline) if kernel and kernel.call else _with_torch(link, baseline)
