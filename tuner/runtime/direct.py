"""What Inductor's generated code calls at a site. Here the geometry of each tensor is known, up to a few sizes.

A site whose kernels are native has a table in C, from those sizes to a kernel. Python runs only the first time that
it meets a size, or where torch must run. Any other site calls its bound kernel through one dictionary.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_long, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.backends.cpu.launch import Layout, NativeCall, longs
from tuner.runtime import kernels
from tuner.runtime.catalog import choices, lock, remember
from tuner.runtime.dispatch import Kernel
from tuner.runtime.policy import Resolution
from tuner.runtime.settings import fingerprint
from tuner.runtime.site import from_text, site
from tuner.source import Source
from tuner.torch_internals.core import DATA_POINTER_FUNCTION, fp32_precision, reinterpret_tensor, storage_at_address

Sizes = tuple[int, ...]
MOST_SIZES = 2048  # of one site; a full table starts afresh
_FAST_CALL = 0x80  # METH_FASTCALL
_SWITCHES = ("direct calls",)  # a key in `choices`, which is emptied whenever the records are read again
_sites: dict[tuple[type, str, str], "BoundSite"] = {}  # never freed, since generated code holds their addresses


def table_source() -> Source:
    return Source.from_file(Path(__file__).with_name("direct.c"), "generic", {})


def follow_switches() -> None:
    """Runs once in each call of a graph. Sites choose again after a change of switches, threads, TF32 or records."""
    state = torch.get_num_threads(), fp32_precision("cuda", "matmul"), fingerprint()
    if choices.get(_SWITCHES) != state:
        with lock:
            for each in _sites.values():
                each.forget()
            remember(_SWITCHES, state)


class BoundSite:
    """Its `call` takes the site's tensors and then its sizes, and returns the outputs."""

    def __init__(self, text: str, geometry: str) -> None:
        self.site = site(text)
        # A layout is [dtype, shape, strides, offset]. Each of its numbers is an int, or [index] for a dynamic size.
        described = from_text(geometry)
        self._inputs, self._outputs, self._scalars = described["inputs"], described["outputs"], described["scalars"]
        self._runners: dict[Sizes, Callable[[Sequence[Tensor]], Sequence[Tensor]]] = {}
        self._kept: Kernel | None = None

    def forget(self) -> None:
        self._runners.clear()

    def _choose(self, tensors: Sequence[Tensor], sizes: Sizes) -> Kernel | None:
        if len(self._runners) >= MOST_SIZES:
            self.forget()
        scalars = _at(sizes, self._scalars)
        kernel = self.site.choose(self.site.arguments(tensors, scalars))
        if self.site.description.final:
            is_runnable = kernel and kernel.call and not self.site.lacks_weights(kernel.call)
            kernel = self._kept = kernel if is_runnable else self._kept
        self._runners[sizes] = self.site.runner(kernel, scalars)
        return kernel

    def call(self, *values: Any) -> Sequence[Tensor]:
        tensors, sizes = values[: len(self._inputs)], values[len(self._inputs) :]
        if runner := self._runners.get(sizes):
            return runner(tensors)
        with lock:
            try:
                self._choose(tensors, sizes)
                runner = self._runners[sizes]
            except kernels.NotLoadedError:
                runner = self.site.runner(None, _at(sizes, self._scalars))
        return runner(tensors)


def _at(sizes: Sizes, numbers: Sequence[Any]) -> Sizes:
    return tuple([number if type(number) is int else sizes[number[0]] for number in numbers])


class _Entry(ctypes.Structure):
    _fields_ = (
        ("sizes", POINTER(c_long)),
        ("run", c_void_p),
        ("plan", c_void_p),
        ("addresses", POINTER(c_long)),
        *longs("address_count scratch_bytes misalignment"),
        ("calls", c_void_p),
    )


_FollowSwitches = ctypes.CFUNCTYPE(c_void_p)
_FallBack = ctypes.CFUNCTYPE(c_void_p, POINTER(c_void_p), POINTER(c_long), POINTER(c_long))


class _Table(ctypes.Structure):
    _fields_ = (
        ("call", c_void_p),
        ("follow_switches", _FollowSwitches),
        ("fall_back", py_object),
        ("fall_back_on_addresses", _FallBack),
        *longs("tensor_count size_count capacity"),
        ("slots", POINTER(c_void_p)),
        ("readers", c_long),
    )


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", ctypes.c_int), ("doc", c_char_p))


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(kernels.load_source(table_source(), torch.device("cpu")).path))
    c_void_p.in_dll(loaded, "data_of").value = DATA_POINTER_FUNCTION
    loaded.clear.restype = c_long
    return loaded


def can_load(resolution: Resolution) -> bool:
    """Whether the table's own code builds and loads. If not, it warns as for the resolution's kernel."""
    return kernels.or_torch(resolution, library) is not None


@cache
def _lasting_text(text: str) -> Any:
    return ctypes.create_string_buffer(text.encode())


def _for_cpp(function: Callable[..., None]) -> Callable[..., int | None]:
    """An exception cannot cross C, so the result returns the address of its text."""

    def run(*arguments: Any) -> int | None:
        try:
            function(*arguments)
        except BaseException as error:
            return ctypes.addressof(_lasting_text(f"{type(error).__name__}: {error}"))
        return None

    return run


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def same_layout(first: Layout, second: Layout) -> bool:
    """The stride of a dimension of size 1 does not count."""
    if (tuple(first.shape), first.dtype) != (tuple(second.shape), second.dtype):
        return False
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.strides, second.strides, strict=True))


class NativeSite(BoundSite):
    """Its `function` takes the buffers that hold the site's tensors, those of its outputs, and then its sizes."""

    def __init__(self, text: str, geometry: str) -> None:
        super().__init__(text, geometry)
        size_count = from_text(geometry)["sizes"]
        capacity = 2 * MOST_SIZES if size_count else 2
        self._layouts = [*self._inputs, *self._outputs]
        self._views: dict[Sizes, list[tuple[Sizes, Sizes, int]]] = {}
        self._entries: list[tuple[_Entry, Kernel]] = []
        self.table = _Table(
            call=ctypes.cast(library().call_from_cpp, c_void_p),
            follow_switches=_FollowSwitches(_for_cpp(follow_switches)),
            fall_back=self._fall_back,
            fall_back_on_addresses=_FallBack(_for_cpp(self._fall_back_on_addresses)),
            tensor_count=len(self._layouts),
            size_count=size_count,
            capacity=capacity,
            slots=(c_void_p * capacity)(),
        )
        entry = ctypes.cast(library().call_from_python, c_void_p)
        self._definition = _MethodDefinition(self.site.operator.name.encode(), entry, _FAST_CALL)
        new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(
            ("PyCFunction_NewEx", ctypes.pythonapi)
        )
        self.function = new_function(ctypes.addressof(self._definition), ctypes.addressof(self.table), None)

    def forget(self) -> None:
        super().forget()
        self._views.clear()
        if not library().clear(ctypes.byref(self.table)):
            self._entries.clear()

    def _views_at(self, sizes: Sizes) -> list[tuple[Sizes, Sizes, int]]:
        return self._views.get(sizes) or [
            (_at(sizes, shape), _at(sizes, strides), _at(sizes, [offset])[0])
            for _, shape, strides, offset in self._layouts
        ]

    def _insert(self, kernel: Kernel | None, tensors: Sequence[Tensor], sizes: Sizes) -> bool:
        """Returns whether the kernel is one that C can call."""
        call, first_output = kernel and kernel.call, len(self._inputs)
        if not (kernel and isinstance(call, NativeCall)) or kernel.verifier or self.site.lacks_weights(call):
            return False
        planned = [Layout(output.shape, output.stride(), output.dtype) for output in tensors[first_output:]]
        if len(planned) != len(call.outputs) or not all(map(same_layout, planned, call.outputs)):
            return False
        offsets = [view[2] * tensor.itemsize for view, tensor in zip(self._views[sizes], tensors, strict=True)]
        indices = self.site.indices(call)
        order = [*(indices.get(position, -1) for position in call.inputs), *range(first_output, len(tensors))]
        entry = _Entry(
            sizes=(c_long * len(sizes))(*sizes),
            run=call.entry_address,
            plan=ctypes.addressof(call.plan),
            addresses=(c_long * (2 * len(order)))(*(number for index in order for number in (index, offsets[index]))),
            address_count=len(order),
            scratch_bytes=call.scratch_bytes,
            misalignment=kernel.misalignment,
            calls=kernel.tally.address,
        )
        self._entries.append((entry, kernel))
        library().insert(ctypes.byref(self.table), ctypes.byref(entry))
        return True

    def _fall_back(self, *values: Any) -> bool | None:
        """Returns True if there is now an entry for C to run, and None once the outputs are written."""
        sizes, first_output = values[len(self._layouts) :], len(self._inputs)
        views = self._views_at(sizes)
        tensors = [reinterpret_tensor(buffer, *view) for buffer, view in zip(values, views, strict=False)]
        if not (runner := self._runners.get(sizes)):
            with lock:
                kernel = self._choose(tensors[:first_output], sizes)
                runner, self._views[sizes] = self._runners[sizes], views
                if self._insert(kernel, tensors, sizes):
                    return True
        with torch.no_grad():
            for output, result in zip(tensors[first_output:], runner(tensors[:first_output]), strict=True):
                output.copy_(result)
        return None

    def _fall_back_on_addresses(self, addresses: Any, size_array: Any, look_again: Any) -> None:
        sizes, buffers = tuple(size_array[: self.table.size_count]), []
        for index, (shape, strides, offset) in enumerate(self._views_at(sizes)):
            dtype = getattr(torch, self._layouts[index][0])
            length = (offset + extent(shape, strides)) * dtype.itemsize
            storage = storage_at_address(addresses[index] or 0, torch.device("cpu"), length)
            buffers.append(torch.empty(0, dtype=dtype, device="cpu").set_(storage))
        look_again[0] = bool(self._fall_back(*buffers, *sizes))


def _site_of(kind: type[BoundSite], text: str, geometry: str) -> Any:
    """A model's repeated layers share one object, and so choose once for each size."""
    with lock:
        site(text).keep_current_records()
        if (key := (kind, text, geometry)) not in _sites:
            _sites[key] = kind(text, geometry)
        return _sites[key]


def bound_function(text: str, geometry: str) -> Callable[..., Sequence[Tensor]]:
    return _site_of(BoundSite, text, geometry).call


def native_function(text: str, geometry: str) -> Callable[..., None]:
    return _site_of(NativeSite, text, geometry).function


def table_address(text: str, geometry: str) -> int:
    return ctypes.addressof(_site_of(NativeSite, text, geometry).table)
