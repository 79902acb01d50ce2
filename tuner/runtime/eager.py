"""What the functions of `tuner.ops` share: deciding whether a call in torch's terms may run a kernel of ours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from tuner.definitions import Arguments, Call
from tuner.runtime import settings
from tuner.runtime.dispatch import Kernel, choose_kernel, find
from tuner.runtime.policy import Policy
from tuner.torch_internals.core import any_requires_grad, intercepted, is_any_autocast_enabled
from tuner.workloads import registry


class Route(NamedTuple):
    """How calls of one geometry become calls of the operator. It must keep no tensor."""

    arrange: Callable[..., Arguments] | None = None  # gives views that start where the caller's tensors start
    shape: tuple[int, ...] | None = None  # of the caller's outputs, where they are the operator's, reshaped


@dataclass(frozen=True, eq=False)
class EagerEntry:
    """`route` sees each geometry once. It returns None for whatever torch must run, and that includes every mistake."""

    operator: str
    route: Callable[..., Route | None]
    narrows: bool  # whether autocast runs the operator in 16 bits, rather than in 32
    with_gradients: Callable[[Call, Arguments], Sequence[Tensor] | None] | None = None

    def run(self, *given: Any) -> Sequence[Tensor] | None:
        """The outputs of the record's kernel, or None if torch must run."""
        # A compiler is shown torch's operators, among which it finds ours by itself.
        if is_compiling() or intercepted():
            return None
        call = find(self, given, EagerEntry._choose)
        if call is None or (is_any_autocast_enabled() and self._autocast_converts(given[0])):
            return None
        return call(*given)

    def _autocast_converts(self, first: Tensor) -> bool:
        kind = first.device.type
        wanted = torch.get_autocast_dtype(kind) if self.narrows else torch.float32
        return torch.is_autocast_enabled(kind) and first.dtype != wanted

    def _choose(self, given: Arguments) -> Kernel | None:
        operator = registry.operator(self.operator)
        try:
            if not (route := self.route(*given)):
                return None
            arguments = route.arrange(*given) if route.arrange else given
            if operator.problem().describe(*arguments) is None:
                return None
        except (RuntimeError, TypeError, AttributeError, IndexError):  # strides that no view has, or a wrong type
            return None
        policy = Policy(settings.served_database(), counts_host_time=True)
        kernel = choose_kernel(operator, policy, arguments)
        return kernel._replace(call=self._routed(kernel.call, route)) if kernel and kernel.call else kernel

    def _routed(self, call: Call, route: Route) -> Callable[..., Any]:
        (arrange, shape), with_gradients = route, self.with_gradients

        def run(*given: Any) -> Sequence[Tensor] | None:
            arguments = arrange(*given) if arrange else given
            if is_grad_enabled() and any_requires_grad(*given):
                outputs = with_gradients and with_gradients(call, arguments)
                return [output.view(shape) for output in outputs] if outputs and shape else outputs
            outputs = call(*arguments)
            if shape:
                for output in outputs:
                    output.resize_(*shape)  # as in torch, the result is no view
            return outputs

        return run
