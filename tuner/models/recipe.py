"""How a model is compiled and called. Tuning and `TunedModel.compile` share one recipe, and so meet the same graphs."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, Self

import torch
from torch import Tensor, nn

from tuner.backends import DEVICE_KINDS
from tuner.models.copying import copy_around_tensors
from tuner.models.generation import Generation
from tuner.models.inputs import Inputs
from tuner.models.parts import StandIn, Survey, in_parts
from tuner.torch_internals.core import COMPILED_CALL, tree_leaves, tree_map, uncompiled_call
from tuner.torch_internals.cudagraphs import allow_cuda_graphs_on_this_thread
from tuner.torch_internals.dynamo import dynamo_config, wrap_inline

Model = Callable[..., Any]
CUDA_GRAPHS = "triton.cudagraphs"  # Inductor's option
_MOST_RECORDINGS = 64  # each set of sizes is recorded as a CUDA graph of its own, while a request waits
_VALUES = (Tensor, int, float, str, type(None))


def _with_own_outputs(run: Model) -> Model:
    """A CUDA graph has one set of inputs and outputs. So calls take turns, and each gets a copy of its outputs."""
    lock = threading.Lock()

    def call(*args: Any, **kwargs: Any) -> Any:
        def copied(leaf: Any) -> Any:
            if isinstance(leaf, _VALUES):
                return leaf.clone() if isinstance(leaf, Tensor) else leaf
            is_given = any(leaf is given for given in tree_leaves((args, kwargs)))
            return leaf if is_given else copy_around_tensors(leaf, Tensor.clone)

        with lock:
            return tree_map(copied, run(*args, **kwargs))

    return call


def _on_any_thread(run: Model) -> Model:
    def call(*args: Any, **kwargs: Any) -> Any:
        allow_cuda_graphs_on_this_thread()
        return run(*args, **kwargs)

    return call


def _can_be_replayed(calls: Sequence[Inputs]) -> bool:
    """Whether the inputs have few sizes, and hold no object, such as a cache, that could keep a graph's outputs."""
    are_values = all(isinstance(leaf, _VALUES) for call in calls for leaf in tree_leaves((call.args, call.kwargs)))
    sizes = max(prod(greatest - least + 1 for least, greatest in call.spans.values()) for call in calls)
    return are_values and sizes <= _MOST_RECORDINGS


@dataclass(frozen=True)
class Recipe:
    """At first, the model as torch.compile would be given it. `fastest` adds a static cache and CUDA graphs."""

    dynamic: bool = False  # whether one graph should serve all sizes
    parts: Sequence[nn.Module] = ()  # compiled one by one, while the Python around them runs as it is
    extents: Mapping[nn.Module, set[Any]] = field(default_factory=dict)  # of the caches of the parts that generate
    uses_gpu: bool = False
    is_replayable: bool = False  # whether CUDA graphs would be safe, and would pay
    trains: bool = False
    grad: bool = False  # the mode that it is called in
    autocast: Mapping[str, torch.dtype] = field(default_factory=dict)
    static_cache: bool = False
    cuda_graphs: bool | None = None  # None leaves them to the backend's options

    @classmethod
    def of(cls, survey: Survey, calls: Sequence[Inputs], dynamic: bool, keeps_state: bool) -> Self:
        """For the gradient and autocast modes that are in force."""
        is_plain = _can_be_replayed(calls) and not (survey.uses_gradients or keeps_state)
        return cls(
            dynamic,
            survey.parts,
            dict(survey.extents),
            uses_gpu=survey.uses_gpu,
            is_replayable=any(survey.extents.values()) if survey.parts else is_plain,
            trains=survey.uses_gradients,
            grad=torch.is_grad_enabled(),
            autocast={kind: torch.get_autocast_dtype(kind) for kind in DEVICE_KINDS if torch.is_autocast_enabled(kind)},
        )

    def fastest(self, cuda_graphs: bool | None) -> Self:
        """With None for `cuda_graphs`, they are used where they pay."""
        chosen = self.is_replayable if cuda_graphs is None else cuda_graphs
        return replace(self, static_cache=True, cuda_graphs=chosen and self.uses_gpu)

    @property
    def _generates(self) -> bool:
        return any(hasattr(part, "generate") for part in self.parts)

    def _compile_part(
        self, backend: Any, options: Mapping[str, Any], run: Model, *, dynamic: bool, may_capture: bool
    ) -> Model:
        captures = bool(self.cuda_graphs and may_capture)
        options = {**options, **({} if self.cuda_graphs is None else {CUDA_GRAPHS: captures})}
        compiled = torch.compile(run, backend=backend, dynamic=dynamic, options=options)
        return _on_any_thread(compiled) if captures else compiled

    def _stand_ins(self, compile_part: Callable[..., Model]) -> Iterator[StandIn]:
        for part in self.parts:
            usual = uncompiled_call(part)
            if self.static_cache and self.extents.get(part):
                from tuner.models.decoding import CacheSize, Decoding  # it imports transformers

                decoding = Decoding(part, CacheSize.holding(self.extents[part]), compile_part)
                yield StandIn(part, "generate", decoding.generate, part.generate)  # type: ignore[arg-type]
                yield StandIn(part, COMPILED_CALL, decoding.step, usual)
            else:  # a growing cache has new sizes at each step, and would keep a CUDA graph's outputs
                is_captured = bool(self.cuda_graphs) and not self._generates
                is_torchs = type(part).forward.__module__.startswith("torch.")  # Dynamo starts no trace in such code
                call = compile_part(wrap_inline(usual) if is_torchs else usual, dynamic=True, may_capture=is_captured)
                yield StandIn(part, COMPILED_CALL, _with_own_outputs(call) if is_captured else call, usual)

    def compile(self, model: Model, backend: Any, options: Mapping[str, Any]) -> Model:
        compile_part = partial(self._compile_part, backend, options)
        if self.parts:
            # A language model's floats are constants. Dynamo would trace it twice to find that out.
            run = dynamo_config.patch(specialize_float=True)(partial(model)) if self._generates else model
            return in_parts(run, list(self._stand_ins(compile_part)))
        compiled = compile_part(model, dynamic=self.dynamic, may_capture=True)
        return _with_own_outputs(compiled) if self.cuda_graphs and not self.trains else compiled

    def served(self, model: Model, options: Mapping[str, Any]) -> Model:
        """The model under our backend, in the gradient and autocast modes that it was tuned in."""
        compiled = self.compile(model.whole if isinstance(model, Generation) else model, "tuner", options)
        was_training = getattr(model, "training", False)

        def run(*args: Any, **kwargs: Any) -> Any:
            wants_grad = self.grad or (getattr(model, "training", False) and not was_training)
            with torch.set_grad_enabled(wants_grad and torch.is_grad_enabled()), ExitStack() as stack:
                for kind, dtype in self.autocast.items():
                    stack.enter_context(torch.autocast(kind, dtype))
                return compiled(*args, **kwargs)

        return run
