import pytest
import torch

from tuner.compiler import attaching


@pytest.fixture
def folded():
    """Stands in for Inductor, at a hundredth of its time: the graph keeps copies of its attributes, as they were."""

    def compile_copy(module, inputs):
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            delattr(module, name)
            module.register_buffer(name, tensor.clone())
        return module.forward

    return lambda model: torch.compile(
        model, backend=lambda *graph: attaching.with_weights_attached(compile_copy, *graph)
    )
