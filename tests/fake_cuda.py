"""The graph that the matcher would see on a GPU, traced on fake CUDA tensors."""

import math
from itertools import compress
from unittest.mock import patch

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.nn import functional as F

from tuner.compiler.compiling import compile_through
from tuner.compiler.freezing import mark_constants
from tuner.compiler.sites import prepared_graphs

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)


class _TracedError(Exception):
    pass


def _added(mask, q, hidden):
    return torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=q.dtype, device=q.device))


def cudnn_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """What torch 2.11 calls on an H100. Its own choice of a back end asks the device."""
    bias = None if attn_mask is None else _added(attn_mask, q, -65504.0)
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, False, dropout_p, is_causal, scale=scale)[0]


def efficient_attention(q, k, v, attn_mask, dropout_p=0.0, is_causal=False, scale=None):
    """What torch calls on an A100, for a mask whose rows it must align."""
    keys = k.shape[2]
    bias = F.pad(_added(attn_mask, q, -math.inf), (0, 8 - keys % 8))[..., :keys].expand(*q.shape[:3], keys)
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, dropout_p, is_causal, scale=scale)[0]


def _dynamo_graph(function, arguments, keywords):
    """Nothing is run, since the function may call what only a GPU has."""

    def capture(module, inputs):
        def stop(*_):
            raise _TracedError(module, inputs)

        return stop

    torch.compiler.reset()
    with pytest.raises(_TracedError) as stopped:
        torch.compile(function, backend=capture, fullgraph=True, dynamic=False)(*arguments, **keywords)
    return stopped.value.args


def _attach(module, inputs, are_weights):
    """Makes the weights attributes of the module, as freezing does, and returns the other inputs."""
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    for node, weight in compress(zip(placeholders, inputs, strict=True), are_weights):
        module.register_buffer(node.name, weight)
        with graph.inserting_before(min(node.users, default=graph.output_node())):
            node.replace_all_uses_with(graph.get_attr(node.name))
        graph.erase_node(node)
    module.recompile()
    return [x for x, is_weight in zip(inputs, are_weights, strict=True) if not is_weight]


def on_fake_cuda(inspect, function, *arguments, attention=cudnn_attention, config=(), frozen=False, **keywords):
    """Traces the function on a CPU, and returns `inspect(graph)` for that trace with every tensor on a GPU."""

    def moved(value):
        return CUDA if isinstance(value, torch.device) else value

    def compile_graph(module, inputs, **_):
        if frozen:
            mark_constants(module)
        found.append(inspect(prepared_graphs(module, inputs)[0]))
        return make_boxed_func(module)

    found = []
    with torch.no_grad():
        module, inputs = _dynamo_graph(function, arguments, keywords)
        for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            node.target = attention
        module.recompile()
        # Python's indexing and `copy_` need a build with CUDA, but aten's operators do not.
        module = make_fx(module, tracing_mode="fake")(*inputs)
        for node in module.graph.nodes:
            node.meta.clear()
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        module.recompile()
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA) for x in inputs]
        if frozen:
            weights = {*function.parameters(), *function.buffers()}
            fakes = _attach(module, fakes, [x in weights for x in inputs])
        copying = patch.object(torch.Tensor, "copy_", lambda *pair: aten.copy_(*pair))
        with tracing(TracingContext(mode)), copying, patch("torch._inductor.fx_passes.joint_graph.lazy_init"):
            compile_through(compile_graph, module, fakes, {**dict(config), "joint_graph_constant_folding": False})
    return found[0]
