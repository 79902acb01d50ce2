"""Makes Dynamo's guards of a frozen graph quick, and makes them notice a change of its weights too.

Dynamo checks each setting of each module on every call. That is thousands of scattered reads, and for a small model a
fifth of the call.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from inspect import getattr_static
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tuner.compiler import watching
from tuner.compiler.module_facts import MISSING, Fact, FactCheck, Path, item_of
from tuner.runtime import versions
from tuner.torch_internals.core import is_traceable_wrapper_subclass, without_dispatch_modes
from tuner.torch_internals.dynamo import (
    ChainedSource,
    Guard,
    GuardBuilder,
    Source,
    TracingContext,
    current_tracer,
    install_guard,
    sources,
)
from tuner.torch_internals.writes import Witness

_ATTRIBUTES = (sources.AttrSource, sources.UnspecializedParamBufferSource)
_ITEMS = (sources.DictGetItemSource, sources.GetItemSource)
_VALUE_GUARDS = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH")
_dropped_while_running: list[object] = []  # guards that are kept until the next compile


def _is_within(source: Source, owners: Collection[Source]) -> bool:
    return source in owners or (isinstance(source, ChainedSource) and _is_within(source.base, owners))


def require_builder() -> None:
    """Raises now if our guards could not be built. Dynamo builds them too late for plain Inductor to take over."""
    attrgetter("get", "arg_ref", "add_python_lambda_leaf_guard_to_root")(GuardBuilder)
    with without_dispatch_modes():
        Witness([torch.ones(1, device="cpu")])


@contextmanager
def restored_on_failure() -> Iterator[None]:
    """Leaves Dynamo's own guards for whatever compiles the graph in our place."""
    guards = TracingContext.get().guards_context.dynamo_guards.inner if current_tracer() else set()
    before = dict.fromkeys(guards).keys()
    try:
        yield
    except Exception:
        guards.clear()
        guards |= before
        raise


def _add_check(builder: GuardBuilder, name: str, check: Callable[..., bool], argument: str = "") -> None:
    """`name` is what TORCH_LOGS=recompiles shows when the check fails."""
    code, manager_of = f"{name}({argument})", weakref.ref(builder.guard_manager)

    def run(*values: Any) -> bool:
        """Dynamo frees a graph's guards when one of its weights is freed, which may happen while they run."""
        manager: Any = manager_of()
        was_in_use = manager.cache_entry is not None
        holds = check(*values)
        if was_in_use and manager.cache_entry is None:
            _dropped_while_running.append(manager)
        return holds

    _dropped_while_running.clear()
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars={name: run})


def _with_counters(builder: GuardBuilder, source: Any) -> list[Tensor]:
    """A batch norm that trains does not count its writes to the running statistics, but it does count its batches."""
    is_statistic = getattr(source, "index", None) in ("running_mean", "running_var")
    batches = builder.get(source.base).get("num_batches_tracked") if is_statistic else None
    return [tensor for tensor in (builder.get(source), batches) if tensor is not None]


def _unchanged_weights(builder: GuardBuilder, _: Guard, weights: Sequence[Source]) -> None:
    whole, parts = watching.watch([_with_counters(builder, source) for source in weights])
    for part in parts:
        builder.id_ref(part, "a frozen weight's value")  # so that Dynamo frees the graph, with its packed weights
    _add_check(builder, "frozen_weights_are_unchanged", whole)


def guard_value(name: str, read: Callable[[], object]) -> None:
    """Has the frame that Dynamo is compiling, if there is one, compiled again whenever `read` gives another value."""

    def add(builder: GuardBuilder, _: Guard) -> None:
        _add_check(builder, name, lambda: read() == expected)

    if current_tracer():
        expected = read()
        install_guard(sources.GlobalStateSource().make_guard(add))


def guard_geometry(tensors: Iterable[Source]) -> None:
    """For tensors that Dynamo checks only by their identity, which a conversion does not change."""
    guards = TracingContext.get().guards_context.dynamo_guards
    checked = {guard.originating_source for guard in guards if guard.inner_create_fn() is GuardBuilder.TENSOR_MATCH}
    for source in set(tensors) - checked:
        install_guard(source.make_guard(GuardBuilder.TENSOR_MATCH))


def guard_weights(weights: Mapping[Source, Tensor]) -> None:
    """Checks each weight's identity, since another instance has others, and that none has been written.

    Its sizes then need no check, which is far slower: a quantised weight would be taken apart in Python on every call.
    """
    guards = TracingContext.get().guards_context.dynamo_guards
    wrappers = {source for source, weight in weights.items() if is_traceable_wrapper_subclass(weight)}
    for guard in list(guards):
        checks_sizes = guard.originating_source in weights and guard.inner_create_fn() is GuardBuilder.TENSOR_MATCH
        if checks_sizes or _is_within(guard.originating_source, wrappers):
            guards.inner.discard(guard)
    for source in weights:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    install_guard(sources.GlobalStateSource().make_guard(partial(_unchanged_weights, weights=list(weights))))


class _Place(NamedTuple):
    root: Source  # the outermost module
    path: Path
    value: Any


def _is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether `getattr` only reads the module's own dictionary."""
    is_plain = isinstance(owner, Module) and type(owner).__getattribute__ is object.__getattribute__
    return is_plain and name in vars(owner) and getattr_static(owner, name) is vars(owner)[name]


def _place_of(source: Source, scope: dict[str, Any]) -> _Place | None:
    """None unless the source leads from a module through plain attributes and items alone."""
    if not isinstance(source, ChainedSource):
        return None
    base = _place_of(source.base, scope)
    if isinstance(source, sources.UnspecializedNNModuleSource):
        return base or _root_at(source.base, scope)
    if base and isinstance(source, _ATTRIBUTES) and _is_plain_attribute(base.value, source.member):
        key = source.member
    elif base and type(source) in _ITEMS and type(base.value) in (dict, tuple):
        key = vars(source)["index"]
    else:
        return None
    value = item_of(base.value, key) if type(key) in (str, int) else MISSING
    return None if value is MISSING else _Place(base.root, (*base.path, key), value)


def _root_at(source: Source, scope: dict[str, Any]) -> _Place | None:
    """A source's name is the expression that Dynamo evaluates for it. A few call helpers that only Dynamo has."""
    try:
        value = eval(source.name, scope)
    except NameError:
        return None
    return _Place(source, (), value) if isinstance(value, Module) else None


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))


def _text_of_constant(value: Any) -> str | None:
    """Unlike the values, the texts tell 1 from 1.0 and True, and find a NaN equal to itself."""
    return repr(value) if _is_constant(value) else None


def _length_of_tuple(value: Any) -> int | None:
    return len(value) if type(value) is tuple else None


def _fact_of(guard: Guard, place: _Place, scope: dict[str, Any], fixed: Collection[str]) -> Fact | None:
    """What the guard checks. None if that could change without a write to a module's dictionaries.

    `fixed` names the sources whose values are guarded.
    """
    kind, path, value = guard.inner_create_fn().__name__, place.path, place.value
    keywords = guard.create_fn.keywords if isinstance(guard.create_fn, partial) else {}
    functions: dict[str, Callable[[Any], object]] = {"ID_MATCH": id}
    # A number that has no other guard may change at every call, and each change would cost a walk through all facts.
    if isinstance(value, Module) or type(value) in (dict, tuple, bool) or (_is_constant(value) and guard.name in fixed):
        functions["TYPE_MATCH"] = type
    if _is_constant(value):
        functions |= dict.fromkeys(_VALUE_GUARDS, _text_of_constant)
    if type(value) is tuple:
        functions["SEQUENCE_LENGTH"] = _length_of_tuple
    if kind in functions and path:
        return Fact(functions[kind], [path])
    if kind == "HASATTR" and "attr" not in keywords:  # torch 2.11 puts this guard on the attribute, not on its owner
        return Fact(partial(is_, MISSING), [path]) if path else None
    if (kind == "NOT_PRESENT_IN_GENERIC_DICT" and isinstance(value, Module)) or (
        kind == "HASATTR" and _is_plain_attribute(value, keywords["attr"])
    ):
        return Fact(partial(is_, MISSING), [(*path, keywords["attr"])])
    if kind == "DUPLICATE_INPUT" and (other := _place_of(keywords["source_b"], scope)) and other.root == place.root:
        return Fact(is_, [path, other.path])
    return None


def _module_facts(builder: GuardBuilder, guard: Guard, facts: Sequence[Fact]) -> None:
    """Dynamo calls this when it builds its guards, by which time Inductor may have replaced discarded weights."""
    root = builder.get(guard)
    for (path,) in (fact.paths for fact in facts if fact.function is id):
        # Dynamo then drops the graph when the object is freed, before another can get its address.
        builder.id_ref(reduce(item_of, path, root), f"{guard.name} at {path}")
    _add_check(builder, "modules_and_weights_are_unchanged", FactCheck(root, facts), builder.arg_ref(guard))


def join_module_guards() -> None:
    """Replaces the guards under each outermost module by one, if Dynamo is compiling a frame."""
    if not ((tracer := current_tracer()) and versions.extension()):
        return
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    guards, facts = TracingContext.get().guards_context.dynamo_guards, defaultdict(list)
    fixed = {guard.name for guard in guards if guard.inner_create_fn().__name__ in _VALUE_GUARDS}
    for guard in list(guards):
        if (place := _place_of(guard.originating_source, scope)) and (fact := _fact_of(guard, place, scope, fixed)):
            facts[place.root].append(fact)
            guards.inner.discard(guard)
    for root, found in facts.items():
        found.sort(key=lambda fact: fact.function is not id)  # another instance then fails at its first weight
        install_guard(root.make_guard(partial(_module_facts, facts=found)))
