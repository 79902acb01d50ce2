"""Decides which of a model's tensors stay frozen, by how they have changed since they last were.

A graph is dropped when one of its frozen tensors changes, and the next call compiles it again.
"""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from tuner.runtime import settings
from tuner.torch_internals.core import is_fake, without_dispatch_modes
from tuner.torch_internals.dynamo import on_reset
from tuner.torch_internals.writes import Witness, follow, is_lent

_MOST_RELOADS = 2  # each costs a compile, and Dynamo allows a function only eight


@dataclass
class _History:
    witness: Witness | None = None  # of the value that graphs have frozen
    reloads: int = 0
    is_state: bool = False


_histories: dict[int, _History] = {}  # by the id of a tensor


def _history(tensor: Tensor) -> _History:
    if id(tensor) not in _histories:
        _histories[id(tensor)] = _History()
        weakref.finalize(tensor, _histories.pop, id(tensor), None)
    return _histories[id(tensor)]


def _is_real(tensor: Tensor) -> bool:
    """The tensors of a model that has no weights, or whose weights Inductor has discarded, are not."""
    return not (tensor.is_meta or is_fake(tensor))


def _note_changes(weights: Sequence[Tensor]) -> None:
    """Buffers that changed while no parameter did are state. Any other change is a reload of the model."""
    changed = [weight for weight in weights if (witness := _history(weight).witness) and not witness()]
    reloads = max((_history(weight).reloads + 1 for weight in changed if isinstance(weight, nn.Parameter)), default=0)
    for history in map(_history, changed):
        history.witness, history.is_state = None, not reloads
    for history in map(_history, weights):
        history.reloads = max(history.reloads, reloads)


def _obstacle(weight: Tensor) -> str | None:
    if not _is_real(weight):
        return None
    if weight.is_inference():
        cause = "torch does not count the writes to weights that were made under torch.inference_mode()"
        return f"{cause}, so they are not frozen: load the model outside it"
    if is_lent(weight):
        cause = "an array or another library shares the memory of some weights, and could write them"
        return f"{cause}, so they are not frozen: give it copies, or free it and call torch.compiler.reset()"
    return None


def can_freeze(weights: Sequence[Tensor]) -> list[bool]:
    """For each parameter or buffer of a graph that is about to be compiled. The others are read on each call."""
    on_reset(_histories, _histories.clear)
    _note_changes(weights)
    if any(_history(weight).reloads > _MOST_RELOADS for weight in weights):
        advice = "call torch.compiler.reset() after a change to freeze them again"
        settings.warn_once("reloads", f"a frozen model's weights keep changing, so they are no longer frozen: {advice}")
        return [False] * len(weights)
    with without_dispatch_modes():
        follow(list(filter(_is_real, weights)))
        obstacles = [_obstacle(weight) for weight in weights]
    for weight, obstacle in zip(weights, obstacles, strict=True):
        # A buffer that was made under inference mode is usually a cache, which the model builds for itself.
        if obstacle and (isinstance(weight, nn.Parameter) or not weight.is_inference()):
            settings.warn_once(obstacle, obstacle)
    return [not (obstacle or _history(weight).is_state) for weight, obstacle in zip(weights, obstacles, strict=True)]


def watch(groups: Collection[Sequence[Tensor]]) -> tuple[Witness, list[Witness]]:
    """Each group is a frozen tensor, followed by any whose change implies that it has changed too.

    Returns a witness of them all, and one of each group, which is freed once a later compile finds the group changed.
    """
    groups = [group for group in groups if all(map(_is_real, group))]
    with without_dispatch_modes():
        for group in groups:
            _history(group[0]).witness = _history(group[0]).witness or Witness(group)
        whole = Witness(tensor for group in groups for tensor in group)
    return whole, [witness for group in groups if (witness := _history(group[0]).witness)]
