"""Private names of torch's tensors, dispatcher and devices."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import _disable_dynamo as disable_dynamo
from torch import _grouped_mm as grouped_mm
from torch import _int_mm as int_mm
from torch import _neg_view as neg_view
from torch import _scaled_mm as scaled_mm
from torch import _weight_int4pack_mm as weight_int4pack_mm
from torch import _weight_int4pack_mm_for_cpu as weight_int4pack_mm_for_cpu
from torch._C import _any_requires_grad as any_requires_grad
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, parse_schema
from torch._C import _AutoDispatchBelowAutograd as below_autograd
from torch._C import _DisableAutocast as without_autocast
from torch._C import _get_fp32_precision_getter as fp32_precision
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C._aoti import alloc_tensors_by_stealing_from_void_ptrs as tensors_from_capsules
from torch._C._dynamo import guards as _guards
from torch._guards import detect_fake_mode
from torch._library.utils import get_layout_constraint_tag
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    is_fake,
)
from torch._subclasses.functional_tensor import disable_functional_mode
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule
from torch.fx.experimental import _config as shapes_config
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

empty_strided_cpu = vars(_guards)["_empty_strided_cpu"]
reinterpret_tensor = vars(_guards)["_reinterpret_tensor"]
DATA_POINTER_FUNCTION: int = vars(_guards)["_torchinductor_pyobject_tensor_data_ptr"]  # of `void* (PyObject*)`
# Attributes of a module: its children, and what `model.compile()` sets.
CHILDREN, COMPILED_CALL = "_modules", "_compiled_call_impl"


def intercepted() -> bool:
    """Whether something is tracing or transforming torch's operators, and would not see a kernel of ours."""
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def name_of(target: Any) -> str:
    """An operator's name without its namespace and overload. Any other target of a node has an empty name."""
    return getattr(target, "_opname", "")


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_nested


as_array = torch._C.TensorBase.numpy  # for reading: unlike `tensor.numpy()`, it never counts as lending a frozen weight


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def view_of(tensor: torch.Tensor) -> Hashable:
    """Equal for dense tensors that are the same elements of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def module_of(graph: Graph) -> GraphModule:
    return vars(graph)["_owning_module"]


def marked_ranges(tensor: torch.Tensor) -> Any:
    """The ranges that `mark_dynamic` has put on the tensor's dimensions."""
    return getattr(tensor, "_dynamo_dynamic_range", ())


def mark_result_constant(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True


def nonstrict_trace(function: Callable[..., Any]) -> Callable[..., Any]:
    """For code that Dynamo is tracing, so Dynamo has been imported by then."""
    return torch._dynamo.nonstrict_trace(function)


# A build of torch for CPUs lacks these three, so they are looked up when they are called.
def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def has_primary_context(device_index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(device_index)  # type: ignore[attr-defined]


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# How the names begin that Dynamo adds to a module whose function it compiles.
DYNAMOS_GLOBALS = ("__compiled_fn", "__resume_at", "__builtins", "__import_", "___")
