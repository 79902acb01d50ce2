"""Runs the matcher and the rewriting on Inductor's post-grad graphs, without the cost of generating code."""

from collections import Counter
from contextlib import contextmanager

import torch
from functorch.compile import make_boxed_func
from torch._inductor.utils import run_and_get_code
from torch.fx import Interpreter

from tuner.compiler.compiling import compile_through
from tuner.compiler.lowering import PLANNED
from tuner.compiler.sites import prepared_graphs
from tuner.runtime.site import site
from tuner.runtime.traffic import stats


class AsInductorWould(Interpreter):
    """Gives our sites the strides that they ask for, and notes each call."""

    def __init__(self, module, calls):
        super().__init__(module)
        self.calls = calls

    def run_node(self, node):
        if PLANNED not in node.meta:
            return super().run_node(node)
        (text, given, *rest), _ = self.fetch_args_kwargs_from_env(node)
        self.calls.append(site(text).operator.name)
        return node.target(text, list(map(_with_strides_of, given, node.meta[PLANNED].tensors)), *rest)


def _with_strides_of(value, wanted):
    is_static = isinstance(wanted, torch.Tensor) and all(type(size) is int for size in wanted.shape + wanted.stride())
    if not is_static or value.stride() == wanted.stride():
        return value
    relaid = value.new_empty_strided(wanted.shape, wanted.stride())
    once = tuple(slice(None if stride else 1) for stride in wanted.stride())  # a broadcast axis holds one value
    relaid[once] = value[once]
    return relaid


class Interpreted:
    """A backend that applies a pass and interprets the result. `calls` names our operators as they run."""

    def __init__(self, graph_pass, freezing=False):
        self.graph_pass, self.calls, self.graphs, self.freezing = graph_pass, [], 0, freezing

    def __call__(self, module, inputs):
        return compile_through(self._compile_graph, module, inputs, {"freezing": self.freezing})

    def _compile_graph(self, module, inputs, **_):
        self.graphs += 1
        for graph in prepared_graphs(module, inputs):
            self.graph_pass(graph)
            graph.lint()
        return make_boxed_func(lambda *arguments: AsInductorWould(module, self.calls).run(*arguments))


def tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def small_model(name):
    """With random weights."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=64)).eval()
    if name == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=64, num_key_value_heads=1)
        return transformers.LlamaModel(config).eval()
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    return transformers.ResNetModel(config).eval()


@contextmanager
def calls_counted():
    """Yields a counter that, afterwards, holds the calls that ran meanwhile by workload and outcome."""

    def totals():
        return Counter({(row.workload.removesuffix(",dtype=float32"), row.outcome): row.calls for row in stats()})

    before, counted = totals(), Counter()
    yield counted
    counted.update(totals() - before)


def compiled_with_code(function, *inputs, **options):
    """The function compiled afresh by the real backend, and the code that Inductor generated for these inputs."""
    torch.compiler.reset()
    fast = torch.compile(function, backend="tuner", options=options)
    result, code = run_and_get_code(fast, *inputs)
    torch.testing.assert_close(result, function(*inputs), rtol=1e-4, atol=1e-4, check_stride=True)
    return fast, "".join(code)
