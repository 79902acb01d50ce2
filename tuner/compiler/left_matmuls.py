"""What Inductor would have done to matmuls before the matcher ran, for those that stay with torch."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tuner.compiler.matching import value_of
from tuner.compiler.sites import add_call, aten, prims
from tuner.torch_internals.core import detect_fake_mode
from tuner.torch_internals.inductor import V, inductor_config, joint_graph, pad_mm, stable_topological_sort

_PRODUCTS = (aten.mm.default, aten.bmm.default)


def pad_matmuls(graph: Graph) -> None:
    outputs = [value_of(node) for node in graph.nodes if node.target in (*_PRODUCTS, aten.addmm.default)]
    if inductor_config.pattern_matcher and any(pad_mm.check_device(output, output) for output in outputs):
        with inductor_config.patch(shape_padding=True), V.set_fake_mode(detect_fake_mode(outputs)):
            joint_graph.patterns.apply(graph)
        stable_topological_sort(graph)


def _as_product_and_sum(graph: Graph, node: Node) -> Node:
    def converted(source: Node, dtype: torch.dtype) -> Node:
        is_same = value_of(source).dtype == dtype
        return source if is_same else add_call(graph, prims.convert_element_type.default, source, dtype)

    dtype = value_of(node).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    a, b = (
        add_call(graph, aten.unsqueeze.default, converted(operand, wide), axis)  # type: ignore[arg-type]
        for operand, axis in zip(node.args, (-1, -3), strict=True)
    )
    return converted(add_call(graph, aten.sum.dim_IntList, add_call(graph, aten.mul.Tensor, a, b), [-2]), dtype)


def reduce_vector_products(graph: Graph) -> None:
    """With `coordinate_descent_tuning`, Inductor's own reductions beat cuBLAS on one row or one column."""
    for node in [node for node in graph.nodes if node.target in _PRODUCTS]:
        output = value_of(node)
        if output.is_cuda and any(statically_known_true(size == 1) for size in output.shape[-2:]):
            with graph.inserting_before(node), V.set_fake_mode(detect_fake_mode([output])):
                node.replace_all_uses_with(_as_product_and_sum(graph, node))
            graph.erase_node(node)
