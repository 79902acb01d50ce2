"""Where Inductor turns compiled code into a CUDA graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch._inductor import compile_fx

Run = Callable[..., Any]


def wrapping_cudagraphify(wrap: Callable[[Callable[[], Run]], Run]) -> AbstractContextManager[Any]:
    """For each graph compiled meanwhile, `wrap` gets a function that starts another recording of it."""
    original = compile_fx.cudagraphify
    return patch.object(compile_fx, "cudagraphify", lambda *args, **kwargs: wrap(partial(original, *args, **kwargs)))
