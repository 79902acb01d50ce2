"""The half of an operator that needs torch: its arguments, its right answer and its baselines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tuner.definitions import Arguments, Call
from tuner.workloads.workload import Workload


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    """The type that a field names. float8 is e4m3, the format of inference."""
    return torch.float8_e4m3fn if name == "float8" else getattr(torch, name)


def type_name(dtype: torch.dtype) -> str:
    """The inverse of `torch_dtype`."""
    return "float8" if dtype == torch.float8_e4m3fn else dtype_name(dtype)


def random_values(name: str, generator: torch.Generator, *shape: int) -> Tensor:
    """Normal values of a floating-point type, or any values of an integer type, on the generator's device."""
    dtype = torch_dtype(name)
    options: dict[str, Any] = {"generator": generator, "device": generator.device}
    if not dtype.is_floating_point:
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype, **options)
    # Torch draws no float8, and on a CPU it draws 16-bit types several times more slowly than it rounds to them.
    return torch.randn(shape, dtype=torch.float64 if dtype == torch.float64 else torch.float32, **options).to(dtype)


def random_tensor(workload: Workload, generator: torch.Generator, *shape: int) -> Tensor:
    """Normal values of the workload's dtype, on the generator's device."""
    return random_values(workload["dtype"], generator, *shape)


def alike(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the tensors are non-empty, and share a dtype and a device."""
    present = [tensor for tensor in (first, *others) if tensor is not None]
    return all(t.dtype == first.dtype and t.device == first.device and 0 not in t.shape for t in present)


def widened(argument: Any) -> Any:
    """A floating-point tensor in the precision of references. Any other argument stays as it is."""
    if not (isinstance(argument, Tensor) and argument.is_floating_point()):
        return argument
    return argument.to(torch.float32 if argument.is_cuda and argument.itemsize < 4 else torch.float64)


class Problem(ABC):
    """One call of an operator is a tuple of arguments that follows `schema`. Every method takes that same tuple."""

    schema: str  # as for torch.library, returning Tensor[]
    baseline_name = "torch"  # what a record says where the baseline wins
    returns_mutated = True
    row_axis = -1  # along which an output's typical size is taken, to scale its tolerance

    @abstractmethod
    def describe(self, *arguments: Any) -> Mapping[str, Any] | None:
        """The workload's fields, or None if no workload expresses the call. The one source of look-up keys."""

    @abstractmethod
    def make_arguments(self, workload: Workload, generator: torch.Generator) -> Arguments:
        """Random arguments on the generator's device."""

    @abstractmethod
    def allocate(self, *arguments: Any) -> Sequence[Tensor]:
        """Empty outputs, with the strides that every template must give them."""

    @abstractmethod
    def compute(self, *arguments: Any) -> Sequence[Tensor]:
        """What eager torch does."""

    def reference(self, *arguments: Any) -> Sequence[Tensor]:
        """The outputs in higher precision."""
        return self.compute(*map(widened, arguments))

    def tolerance(self) -> tuple[float, float] | None:
        """A fixed (rtol, atol). By default it is scaled from the error of `compute`."""
        return None

    def least_error(self, dtype: torch.dtype) -> float:
        """A floor under the scaled relative tolerance, for when `compute` is no fair sample of rounding error."""
        return 0.0

    def mutated(self) -> Sequence[int]:
        """Positions of the arguments that a call may write. Such a call returns them among its outputs.

        Where `returns_mutated` is false it does not, and they are compared with what `reference` writes in place.
        """
        return ()

    def constants(self) -> Sequence[int]:
        """Positions of the arguments that `frozen=true` promises never to change, such as a layer's weights.

        `describe` cannot see that promise, so whoever knows these arguments to be constant sets the field.
        """
        return ()

    def settled(self) -> Sequence[int]:
        """Positions of the arguments that, in a model, no earlier kernel of the same run writes."""
        return self.constants()

    def baselines(self, workload: Workload) -> Mapping[str, Call]:
        """What to beat. With none, the default schedule is the baseline. A baseline may have `preparations` too."""
        return {"eager": self.compute}

    def inductors_cpu_baseline(self, workload: Workload) -> Call | None:
        """The baseline that Inductor itself would call on a CPU, if not `compute`. A site with no kernel runs it."""
        return None

    def gains_from_inductor(self, workload: Workload) -> bool:
        """Whether a compiled `compute` joins the baselines in the final race."""
        return False

    def inductor_options(self, workload: Workload) -> Mapping[str, Any]:
        """Settings under which Inductor is at its best on a GPU, such as max-autotune. With any, it is raced there."""
        return {}

    def torch_settings(self, workload: Workload) -> AbstractContextManager[Any]:
        """Global switches under which torch runs this workload at its best."""
        return nullcontext()

    def probes(self, workload: Workload, generator: torch.Generator) -> Iterator[Arguments]:
        """Arguments on which a dropped tile cannot hide in rounding error. Finalists must pass them."""
        return iter(())

    def ragged(self, workload: Workload) -> Iterator[Workload]:
        """Nearby workloads that tiles do not divide. Finalists must pass the first that they accept.

        With none, no size borrows another's schedule.
        """
        return iter(())

    def notes(self) -> Sequence[str]:
        """What a reader of the record should know about how it was checked."""
        return ()
