"""Where Inductor turns compiled code into a CUDA graph."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch._inductor import compile_fx, cudagraph_trees

Run = Callable[..., Any]


def wrapping_cudagraphify(wrap: Callable[[Callable[[], Run]], Run]) -> AbstractContextManager[Any]:
    """For each graph compiled meanwhile, `wrap` gets a function that starts another recording of it."""
    original = compile_fx.cudagraphify
    return patch.object(compile_fx, "cudagraphify", lambda *args, **kwargs: wrap(partial(original, *args, **kwargs)))


def allow_cuda_graphs_on_this_thread() -> None:
    """Torch 2.11 sets them up only for the thread that first imports them. Later releases do this for every other."""
    state = vars(cudagraph_trees.local)
    if not state:
        state.update(tree_manager_containers={}, tree_manager_locks=defaultdict(threading.Lock))
