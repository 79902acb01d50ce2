"""A cache that the model holds is put back after the model has been traced or timed."""

import queue
from collections import Counter
from functools import partial

import pytest
import torch
from graph_support import small_model
from torch import nn

import tuner
from tuner.models.example import running

X = torch.ones(2, 8)


class Cache:
    def __init__(self):
        self.rows, self.length, self.total, self.seen = X[:1], 1, torch.zeros(8), Counter()

    def update(self, x):
        self.rows, self.length = torch.cat([self.rows, x]), self.length + len(x)
        self.total += x.sum(0)
        self.seen["calls"] += 1
        return self.rows


class SlottedCache:
    __slots__ = ("length", "rows", "seen", "total")
    __init__, update = Cache.__init__, Cache.update


class Holder(nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.caches, self.events = [cache], queue.Queue()

    def forward(self, x):
        self.events.put(None)
        return self.caches[0].update(x)


@pytest.mark.parametrize("kind", [Cache, SlottedCache])
@pytest.mark.parametrize(
    "model_of",
    [
        Holder,
        lambda cache: lambda x: cache.update(x),
        lambda cache: cache.update,
        lambda cache: partial(Cache.update, cache),
    ],
)
def test_each_call_starts_from_the_cache_as_it_was_and_leaves_it_so(kind, model_of):
    with running(model_of(cache := kind()), X) as example:
        assert [len(example.prepare(example.model)()) for _ in range(3)] == [3] * 3
    assert (len(cache.rows), cache.length, cache.total.sum(), cache.seen) == (1, 1, 0, {})


def test_a_queue_keeps_what_was_put_in_it():
    with running(model := Holder(Cache()), X):
        pass
    assert not model.events.empty()


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_transformers_cache_that_a_module_holds_is_left_as_it_was(earlier):
    from transformers import DynamicCache

    class Chat(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = small_model("llama")
            self.cache = DynamicCache(config=self.model.config)

        def forward(self, tokens):
            return self.model(tokens, past_key_values=self.cache, use_cache=True).last_hidden_state

    chat, twin, tokens = Chat().eval(), Chat().eval(), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        for model in (chat, twin) if earlier else ():
            model(tokens)
        assert tuner.extract(chat, tokens)
        assert chat.cache.get_seq_length() == earlier
        torch.testing.assert_close(chat(tokens), twin(tokens))
