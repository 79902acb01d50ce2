"""Runs a caller's model, and leaves its tensors, attributes and random state as they were."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tuner.models import containers
from tuner.torch_internals.core import (
    OpOverload,
    TorchDispatchMode,
    schema_of,
    storage_id,
    tree_leaves,
    without_dispatch_modes,
)

_Copies = dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]]  # each storage and its copy


def _storages(value: Any) -> list[torch.UntypedStorage]:
    plain = [leaf for leaf in tree_leaves(value) if type(leaf) in (Tensor, nn.Parameter)]
    return [tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided and not tensor.is_meta]


def _copy_into(copies: _Copies, storage: torch.UntypedStorage) -> None:
    if storage_id(storage) not in copies:
        with without_dispatch_modes():
            copies[storage_id(storage)] = storage, storage.clone()


def _restore(copies: _Copies) -> None:
    """Writes only to storages that changed, since the others may be mapped read-only."""
    with without_dispatch_modes():
        for pair in copies.values():
            # A tensor's own `set_` would count as a write to a frozen buffer, which would then be taken for state.
            now, before = (Tensor.set_(torch.empty(0, dtype=torch.uint8, device=part.device), part) for part in pair)
            if not torch.equal(now[: len(before)], before):
                now[: len(before)] = before


class Journal(TorchDispatchMode):
    """Copies buffers, and whatever a watched run is about to change. Parameters that are only read are not copied."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.advances = False  # whether each call leaves something in the model's attributes, as a growing cache does
        self._born: set[int] = set()
        self._written: _Copies = {}
        self._buffers: _Copies = {}  # a run that is not watched may write any of them
        self._modules: set[nn.Module] = set()
        self._holders: list[Any] = []  # the modules' dictionaries, and the objects that a function refers to
        self._before: containers.Snapshot = {}
        self._start: containers.Snapshot = {}  # of each call
        self._gradients: list[tuple[nn.Parameter, Tensor | None]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        given = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False)) | dict(kwargs)
        for argument in schema_of(func).arguments:
            # Batch norm writes its running statistics without declaring it.
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                self._keep(given.get(argument.name))
        result = func(*args, **kwargs)
        read = {storage_id(storage) for storage in _storages(given)}
        self._born.update(storage_id(storage) for storage in _storages(result) if storage_id(storage) not in read)
        return result

    def _keep(self, tensors: Any) -> None:
        for storage in _storages(tensors):
            if storage_id(storage) not in self._born:
                _copy_into(self._written, storage)

    def _note(self, holder: Any) -> None:
        self._holders.append(holder)
        for key, taken in containers.snapshot([holder]).items():
            self._before.setdefault(key, taken)
        for storage in _storages([value for value in containers.within([holder]) if type(value) is Tensor]):
            if storage_id(storage) not in self._written:
                _copy_into(self._buffers, storage)

    def _note_modules(self, root: nn.Module, _: Any) -> None:
        for module in root.modules() if root not in self._modules else ():
            if isinstance(module, LazyModuleMixin) or module in self._modules:  # a lazy one stays initialised
                continue
            self._modules.add(module)
            self._note(vars(module))
            self._gradients += [(weight, weight.grad) for weight in module.parameters(recurse=False) if weight.is_leaf]

    def watch(self, run: Callable[[], object]) -> None:
        """Notes what the run changes. The hook finds the modules that a plain function calls.

        torch.cond and flex_attention compile themselves. Dynamo would refuse to under this mode, and ever afterwards.
        """
        self._born.clear()
        hook = nn.modules.module.register_module_forward_pre_hook(self._note_modules)
        with hook, torch.compiler.set_stance("force_eager"), self:
            run()

    def learn(self, prepare: Callable[[], Callable[[], object]], model: object) -> None:
        """Runs the model to tell what it sets up once, which `rewind` keeps, from the state that each call advances."""
        if isinstance(model, nn.Module):
            self._note_modules(model, None)
        for holder in containers.objects_used_by(model):
            self._note(holder)
        self._start = self._before
        self.watch(prepare())
        self._start = after_one_call = containers.snapshot(self._holders)
        try:
            self.watch(prepare())
            if containers.changed(after_one_call):
                self.advances = True
                self._start = containers.rewound(self._before, after_one_call)
                self.watch(prepare())
        except Exception:  # it takes these inputs only as its first call, such as those that fill its cache
            self._start, self.advances = self._before, True

    def rewind(self) -> None:
        _restore(self._written)
        containers.restore(self._start)

    def undo(self) -> None:
        _restore(self._written)
        _restore(self._buffers)
        containers.restore(self._before)
        for weight, gradient in self._gradients:
            weight.grad = gradient


@contextmanager
def journal() -> Iterator[Journal]:
    with ExitStack() as stack:
        cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(devices=cards))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        changes = Journal()
        stack.callback(changes.undo)
        yield changes
