"""Private names of Dynamo and AOTAutograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame, pgo, symbolic_convert
from torch._dynamo import source as sources
from torch._dynamo.convert_frame import compile_lock, register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule, reset_code
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import _get_error_on_graph_break
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import MutationType
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import ChainedSource, CompileContext, Guard, Source, TracingContext, compile_context, tracing

# Attributes that Dynamo puts on a placeholder, and on the module of a graph.
SOURCE = "_dynamo_source"
PARAMETER_SOURCES, USER_STACKS = "_param_name_to_source", "_source_to_user_stacks"


def current_tracer() -> Any:
    """What is tracing a frame on this thread, or None."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def forbids_graph_breaks() -> bool:
    return bool(current_tracer().one_graph or _get_error_on_graph_break())


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given, or else the argument itself."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def never_compile(*functions: Callable[..., Any]) -> None:
    """Dynamo runs them as they are, and whatever they call too, the standard library included."""
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def without_aot_cache() -> AbstractContextManager[Any]:
    """For a compile that has to see its graphs, since a hit in AOTAutograd's cache skips the inner compiler."""
    return aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def on_reset(owner: object, callback: Callable[[], None]) -> None:
    """Has `torch.compiler.reset()` call back, as it does for the backends that Dynamo has seen."""
    vars(eval_frame)["cached_backends"][id(owner)] = SimpleNamespace(reset=callback)
