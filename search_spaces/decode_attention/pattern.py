"""An attention of one rotated query over a cache, into which the graph has just put the rotated key and the value."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from search_spaces.attention.pattern import attention_at, before_repeating, boolean_form
from search_spaces.decode_attention.operands import Operands
from search_spaces.decode_attention.pattern_rotation import rotation_before
from search_spaces.nodes import aten, has_shape, parts, prims, sizes_of
from search_spaces.rows.pattern_norms import RmsNorm, rms_norm_before
from tuner.compiler.matching import Computed, Match, Output, Term, value_of


class _Append(NamedTuple):
    cache: Node
    position: Node
    entry: Node
    write: Node


def _write_of(tensor: Node, new: Node) -> Node | None:
    """A functional graph ends with a `copy_` into each input that the model changed."""
    writes = (user for user in new.users if parts(user)[:3] == (aten.copy_.default, tensor, new))
    return next(writes, None) if tensor.op == "placeholder" else None


def _append(attended: Node) -> _Append | None:
    updated = before_repeating(attended) or attended
    match parts(updated):
        case (aten.index_put.default, cache, [None, None, Node() as index], entry, False):
            if has_shape(index, (1,)) and (write := _write_of(cache, updated)):
                return _Append(cache, index, entry, write)
    return None


def _counter(index: Node) -> tuple[Term, Node] | None:
    """The input that the index equals and that the graph advances by one, with the write that does so."""
    match parts(index):
        case (aten.add.Tensor, first, Node() as counter, 1) if parts(first)[:4] == (prims.iota.default, 1, 0, 1):
            advanced = (user for user in counter.users if parts(user) == (aten.add.Tensor, counter, 1, 1))
            return next(((counter, write) for new in advanced if (write := _write_of(counter, new))), None)
    return None


def _from_the_start(index: Node, cache: Node) -> Term:
    """A negative index counts from the end."""
    wrapped = Computed(aten.add.Tensor, index, sizes_of(cache)[2])
    return Computed(aten.where.self, Computed(aten.lt.Scalar, index, 0), wrapped, index)


def _only_token(heads: Term) -> Term:
    return Computed(aten.select.int, heads, 2, 0)


def _by_sequence(table: Node, q: Node) -> Term:
    """[batch, length], as a view, of a mask or a rotary table that is the same for every head. Else None."""
    value = value_of(table)
    if value.ndim != 4 or not all(type(size) is int and size == 1 for size in value.shape[1:3]):
        return None
    return Computed(aten.expand.default, Computed(aten.select.int, _only_token(table), 1, 0), [sizes_of(q)[0], -1])


def _norm_before(heads: Node) -> RmsNorm | None:
    """A model may normalise before it puts the heads' axis ahead of the tokens'."""
    match parts(heads):
        case (aten.permute.default, source, [0, 2, 1, 3] as order) if found := rms_norm_before(source):
            return found._replace(source=Computed(aten.permute.default, found.source, order))
    return rms_norm_before(heads)


def _inputs(q: Node, k: Node) -> Iterator[dict[str, Any]]:
    """Q and K before their norms, if those are alike, and then as they enter the rotation."""
    plain = RmsNorm(q, "none", None, 0.0), RmsNorm(k, "none", None, 0.0)
    for of_q, of_k in ((_norm_before(q), _norm_before(k)), plain):
        if of_q and of_k and (of_q.norm, of_q.eps) == (of_k.norm, of_k.eps):
            heads = {"q": _only_token(of_q.source), "k": _only_token(of_k.source)}
            yield heads | {"norm": of_q.norm, "q_gain": of_q.gain, "k_gain": of_k.gain, "eps": of_q.eps}


def matches(node: Node) -> Iterator[Match]:
    call = attention_at(node)
    if not call or call.causal or not (visible := boolean_form(node, call.mask)):
        return
    keys, values = _append(call.k), _append(call.v)
    if not (keys and values and keys.position is values.position):
        return
    q, k = rotation_before(call.q), rotation_before(keys.entry)
    if not (q and k and q[1:] == k[1:]):
        return
    tokens = [value_of(heads).shape[2:-1] for heads in (q.source, k.source, values.entry)]
    mask, cos, sin = tables = [_by_sequence(table, call.q) for table in (visible, q.cos, q.sin)]
    if tokens != [(1,)] * 3 or not all(tables):
        return
    scale = value_of(call.q).shape[3] ** -0.5 if call.scale is None else float(call.scale)
    common = {"v": _only_token(values.entry), "keys": keys.cache, "values": values.cache, "mask": mask}
    common |= {"cos": cos, "sin": sin, "interleaved": q.interleaved, "scale": scale}
    replacements, writes = (
        dict.fromkeys(node.users, Computed(aten.unsqueeze.default, Output(), 2)),
        (keys.write, values.write),
    )
    for inputs in _inputs(q.source, k.source):
        if found := _counter(keys.position):
            counter, write = found
            yield Match(Operands(position=counter, length=counter, **inputs, **common), replacements, (*writes, write))
        position = _from_the_start(keys.position, keys.cache)
        yield Match(Operands(position=position, length=None, **inputs, **common), replacements, writes)
