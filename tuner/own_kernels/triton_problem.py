"""A Triton kernel as a problem. The kernel does not say what it writes, so the worker finds that out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import Config

from tuner.checking.check import copy_arguments
from tuner.checking.guards import is_checking
from tuner.checking.regions import span
from tuner.definitions import Arguments, Call
from tuner.own_kernels.adapter import OwnProblem, UserCode
from tuner.own_kernels.examples import distinct_tensors
from tuner.own_kernels.probing import poison_outputs
from tuner.own_kernels.triton_configs import ListedConfigs, SpaceConfigs
from tuner.space import Schedule
from tuner.torch_internals.core import tree_leaves
from tuner.workloads.workload import Workload

Hook = Callable[..., Any]


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel during tuning, with Triton's hooks in Triton's order."""

    kernel: Any
    configs: ListedConfigs | SpaceConfigs
    order: Sequence[Config]  # the first of these that runs is the reference, unless the user gives one
    grid: Any
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Hook | None
    post_hook: Hook | None
    compare: Hook | None

    def named(self, names: Sequence[str], arguments: Mapping[str, Any]) -> list[Tensor]:
        return distinct_tensors([arguments.get(name) for name in names])

    def __call__(self, config: Config, read: Hook | None, arguments: Mapping[str, Any]) -> Any:
        """Returns what `read` takes from the arguments, after the kernel and before anything is restored."""
        everything = {**arguments, "grid": self.grid, "warmup": False, **config.all_kwargs()}
        if config.pre_hook:
            config.pre_hook(everything)
        if self.pre_hook:
            self.pre_hook(everything)
        for tensor in self.named(self.reset_to_zero, arguments) if self.reset_to_zero else ():
            tensor.zero_()
        kept = self.named(self.restore_value, arguments) if self.restore_value and not read else []
        before = [span(tensor).clone() for tensor in kept]
        try:
            self.kernel.run(**arguments, grid=self.grid, warmup=False, **config.all_kwargs())
        except Exception as error:
            if self.post_hook:
                self.post_hook(everything, exception=error)
            raise
        result = read(everything) if read else None
        if self.post_hook:
            self.post_hook(everything, exception=None)
        for tensor, saved in zip(kept, before, strict=True):
            span(tensor).copy_(saved)
        return result


def _tensors(result: Any) -> list[Tensor]:
    return [torch.as_tensor(leaf).clone() for leaf in tree_leaves(result)]


class TritonProblem(OwnProblem):
    """The outputs are the arguments that the kernel writes, or else what the user's `compare` makes of them."""

    _first: Config | None = None  # the first config that runs, once the worker has probed

    @property
    def _launch(self) -> Launch:
        launch = self._code.contents.function
        assert isinstance(launch, Launch)
        return launch

    def _run(self, config: Config, read: Hook | None, tensors: Sequence[Tensor]) -> Any:
        assert self._code.contents.caller
        return self._code.contents.caller(partial(self._launch, config, read), tuple(tensors))

    def _probe(self, tensors: Arguments) -> None:
        launch, caller = self._launch, self._code.contents.caller
        assert caller
        named = launch.named((*launch.reset_to_zero, *launch.restore_value), caller(dict, tensors))
        declared = [position for position, tensor in enumerate(tensors) if any(tensor is other for other in named)]
        errors = []
        for config in launch.order:
            run = partial(self._probing_run, config)
            try:
                written = poison_outputs(run, tensors, declared, poison=not launch.compare)
            except Exception as error:
                errors.append(error)
            else:
                self._first, self._example = config, self._example.with_values_of(tensors, written)
                return
        raise errors[0]

    def _probing_run(self, config: Config, tensors: Sequence[Tensor]) -> None:
        """Leaves the tensors as the kernel left them, though the user's `post_hook` may restore them."""
        left = self._run(config, lambda _: [span(tensor).clone() for tensor in tensors], tensors)
        for tensor, memory in zip(tensors, left, strict=True):
            span(tensor).copy_(memory)

    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        if self._first is None:
            self._probe(super().make_arguments(workload, generator))
        return super().make_arguments(workload, generator)

    def _outputs(self, tensors: Arguments, arguments: Mapping[str, Any]) -> list[Tensor]:
        compare = self._launch.compare
        return _tensors(compare(arguments) if compare else [tensors[position] for position in self._example.written])

    def _bound(self, code: UserCode, schedule: Schedule) -> Call:
        config = self._launch.configs.config(schedule)

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            """A timed call reads no outputs, which would cost more than many a kernel."""
            return self._run(config, partial(self._outputs, tensors) if is_checking() else None, tensors) or ()

        return call

    def _of_first_config(self, arguments: Arguments) -> list[Tensor]:
        assert self._first
        copies = copy_arguments(arguments)
        if not (outputs := self._run(self._first, partial(self._outputs, copies), copies)):
            raise ValueError("there is nothing to check: the kernel writes none of its tensors")
        return outputs

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """The user's reference returns the outputs, or writes the arguments as the kernel does."""
        code = self._code.contents
        if not code.reference:
            return self._of_first_config(arguments)
        assert code.caller
        copies = copy_arguments(arguments)
        named = code.caller(dict, copies)
        result = code.reference(named)
        return self._outputs(copies, named) if result is None else _tensors(result)

    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        """The reference, in the types that the kernel gives."""
        own = self._of_first_config(arguments)
        expected = self.reference(*arguments) if self._code.contents.reference else own
        if len(expected) != len(own):
            raise ValueError(f"the reference gives {len(expected)} outputs, and the kernel {len(own)}")
        return [right.to(output.dtype) for right, output in zip(expected, own, strict=True)]
