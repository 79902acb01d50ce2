"""Times variants of a whole model against each other."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from tuner.backends import Sampler
from tuner.compiler.example import Example, Model
from tuner.compiler.vetoes import Comparison
from tuner.measuring import race
from tuner.workers.locks import device_lock

_WARM_UP_CALLS = 3  # CUDA graphs are recorded on the second call, and replayed from the third
_LEAST_SAMPLE_US = 2000
_LEAST_GAIN = 1.002
_LEAST_BUDGET_S, _BUDGET_IN_CALLS, _MOST_BUDGET_S = 1.0, 100, 10.0


class ModelTimer:
    def __init__(self, example: Example, torch_devices: set[torch.device]) -> None:
        self._example = example
        self._cards = sorted(torch_device.index for torch_device in torch_devices if torch_device.type == "cuda")

    def _finish(self) -> None:
        for index in self._cards:
            torch.cuda.synchronize(index)

    def _call_us(self, variant: Model) -> float:
        call = self._example.prepare(variant)
        torch.compiler.cudagraph_mark_step_begin()
        self._finish()
        start = time.perf_counter()
        call()
        self._finish()
        return 1e6 * (time.perf_counter() - start)

    def _sample_us(self, variant: Model) -> float:
        times = [self._call_us(variant)]
        while sum(times) < _LEAST_SAMPLE_US:
            times.append(self._call_us(variant))
        return sum(times) / len(times)

    def sampler(self, variant: Model) -> Sampler:
        """Compiles the variant, if it is one that compiles."""
        for _ in range(_WARM_UP_CALLS):
            self._call_us(variant)
        return partial(self._sample_us, variant)

    @contextmanager
    def _alone(self, sample: Sampler) -> Iterator[float]:
        """Takes turns with the tuning jobs of this host, and yields the seconds to spend."""
        names = [f"gpu-{torch.cuda.get_device_properties(index).uuid}" for index in self._cards] or ["cpu"]
        with ExitStack() as locks:
            for name in names:
                locks.enter_context(device_lock(name))
            yield min(max(_LEAST_BUDGET_S, _BUDGET_IN_CALLS * sample() / 1e6), _MOST_BUDGET_S)

    def compare(self, challenger: Sampler, holder: Sampler) -> Comparison:
        with self._alone(holder) as budget_s:
            final = race.final(challenger, holder, budget_s, _LEAST_GAIN, lambda: None)
        return Comparison(final.baseline_us / final.own_us, final.speedup_low > _LEAST_GAIN)

    def medians_us(self, samplers: Mapping[str, Sampler]) -> dict[str, float]:
        with self._alone(next(iter(samplers.values()))) as budget_s:
            return race.heats(samplers, budget_s)
