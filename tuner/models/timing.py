"""Times variants of a whole model against each other."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from tuner.backends import Sampler, backend, hardware
from tuner.measuring import race
from tuner.models.example import Example, Model
from tuner.workers.locks import device_lock

_WARM_UP_CALLS = 3  # CUDA graphs are recorded on the second call, and replayed from the third
_LEAST_SAMPLE_US = 2000
_LEAST_GAIN = 1.002
_LEAST_BUDGET_S, _BUDGET_IN_CALLS, _MOST_BUDGET_S = 0.6, 40, 4.0


class ModelTimer:
    def __init__(self, example: Example, torch_devices: set[torch.device]) -> None:
        self._example = example
        accelerators = [each for each in torch_devices if not backend(each.type).USES_HOST_CORES]
        self._torch_devices = accelerators or [torch.device("cpu")]

    def _finish(self) -> None:
        for each in self._torch_devices:
            hardware(each.type).synchronize(each)

    def call_us(self, variant: Model) -> float:
        """The time of one call on each of the example's inputs."""
        return sum(self._time_us(self._example.prepare(variant, index)) for index in range(len(self._example.calls)))

    def _time_us(self, call: Callable[[], object]) -> float:
        torch.compiler.cudagraph_mark_step_begin()
        self._finish()
        start = time.perf_counter()
        call()
        self._finish()
        return 1e6 * (time.perf_counter() - start)

    def sample_us(self, variant: Model) -> float:
        times = [self.call_us(variant)]
        while sum(times) < _LEAST_SAMPLE_US:
            times.append(self.call_us(variant))
        return sum(times) / len(times)

    def warm_up(self, variant: Model) -> None:
        """Compiles the variant, if it is one that compiles."""
        for _ in range(_WARM_UP_CALLS):
            self.call_us(variant)

    @contextmanager
    def _alone(self, sample: Sampler) -> Iterator[float]:
        """Takes turns with the tuning jobs of this host, and yields the seconds to spend."""
        names = sorted(hardware(each.type).lock_name(each) for each in self._torch_devices)
        with ExitStack() as locks:
            for name in names:
                locks.enter_context(device_lock(name))
            yield min(max(_LEAST_BUDGET_S, _BUDGET_IN_CALLS * sample() / 1e6), _MOST_BUDGET_S)

    def clear_winner(self, challengers: Sequence[Sampler], holder: Sampler) -> tuple[Sampler, float] | None:
        """The fastest challenger and its speed-up, if that is beyond the noise. A few rounds dismiss slower ones."""
        with self._alone(holder) as budget_s:
            fastest = next(iter(race.find_fastest({each: each for each in (holder, *challengers)}, budget_s / 4)))
            if fastest is holder:
                return None
            final = race.compare(fastest, holder, budget_s)
        return (fastest, final.baseline_us / final.own_us) if final.speedup_low > _LEAST_GAIN else None

    def medians_us(self, samplers: Mapping[str, Sampler]) -> dict[str, float]:
        with self._alone(next(iter(samplers.values()))) as budget_s:
            return race.screen(samplers, budget_s)
