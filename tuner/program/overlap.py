"""How far the GPU programs that a thread calls from Python may overlap the kernels before them."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor


class _Overlap(threading.local):
    next_waits = False
    settled_addresses: frozenset[int] = frozenset()


overlap = _Overlap()


@contextmanager
def first_launch_waits() -> Iterator[None]:
    """The first kernel that this thread launches in the block does not overlap the kernel before it."""
    overlap.next_waits = True
    try:
        yield
    finally:
        overlap.next_waits = False


@contextmanager
def settled(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Promises that nothing writes these tensors while the kernels that this thread launches in the block run."""
    before = overlap.settled_addresses
    overlap.settled_addresses = before | {tensor.data_ptr() for tensor in tensors}
    try:
        yield
    finally:
        overlap.settled_addresses = before
