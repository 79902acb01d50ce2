"""Private names of Inductor."""

from torch._inductor import CompiledArtifact, decomposition, ir, lowering, standalone_compile
from torch._inductor import compile as compile_graph
from torch._inductor import config as inductor_config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.freezing_utils import enter_freezing, maybe_set_is_frozen_param
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import convert_shape_to_inductor, convert_shape_to_symint
from torch._inductor.virtualized import V

FROZEN_MARK = "_is_frozen_param"  # an attribute of a tensor whose values are left out of the cache key
