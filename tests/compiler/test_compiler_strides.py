"""Our convolution gives channels-last strides where eager torch does not. Nothing in a model may notice."""

import pytest
import torch
from graph_support import compiled_with_code, tensors
from support import plant
from torch import nn
from torch.nn import functional as F

import tuner
from tuner.compiler import strides

pytestmark = pytest.mark.slow
IMAGE, FILTERS = tensors((2, 16, 10, 10), (16, 16, 3, 3))
LIBRARY = torch.library.Library("strides", "FRAGMENT")
for name, tag in (("ordered", torch.Tag.needs_fixed_stride_order), ("exact", torch.Tag.needs_exact_strides)):
    LIBRARY.define(f"{name}(Tensor x) -> Tensor", tags=[tag])
    LIBRARY.impl(name, lambda x: x.as_strided([x.numel()], [1]).clone(), "CPU")  # as C code reads a pointer
    torch.library.register_fake(f"strides::{name}", lambda x: x.new_empty(x.numel()), lib=LIBRARY)


@torch.library.custom_op("strides::clear_", mutates_args=["x"])
def clear_(x: torch.Tensor) -> None:
    x.zero_()


def after_convolution(db, step, dynamic=False):
    """Compares with eager, and returns the compiled function's result."""

    def function(image):
        return step(F.conv2d(image, FILTERS))

    image = IMAGE.clone()
    if dynamic:
        torch._dynamo.mark_dynamic(image, 2)
    plant(db, "conv2d:batch=2,channels=16,height=10,width=10,filters=16,window=3")
    fast, code = compiled_with_code(function, image, db=db)
    assert "# tuner: conv2d" in code
    return fast(image)


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_that_share_memory_in_eager_still_do(db, dynamic):
    whole, *views = after_convolution(db, lambda y: (y, y[:, :2], y.flatten(), y.chunk(2, 1)[1]), dynamic)
    whole.zero_()
    assert not any(view.any() for view in views)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_strided_convolution_of_any_height_and_width_may_be_an_output(db, memory_format):
    image = tensors((2, 16, 9, 12))[0].contiguous(memory_format=memory_format)
    torch._dynamo.mark_dynamic(image, [2, 3])
    plant(db, "conv2d:batch=2,channels=16,height=9,width=12,filters=16,window=3,stride=2")
    _, code = compiled_with_code(lambda x: F.conv2d(x, FILTERS, stride=2), image, db=db)
    assert "# tuner: conv2d" in code


def written_through_a_view(y):
    clear_(y[0, 0])
    return y + 1


READERS = {
    "a custom op that writes": written_through_a_view,
    "custom ops that read": lambda y: (torch.ops.strides.ordered(y), torch.ops.strides.exact(y.sin())),
    "as_strided": lambda y: (y[1, 2:].as_strided((4, 4), (4, 1)) + 1, y.sin().flatten().as_strided((4,), (3,), 5)),
    "resize_as_": lambda y: (y + 1).resize_as_(FILTERS[:2]) * 2,
    "complex": lambda y: torch.view_as_complex(y.contiguous().unflatten(3, (4, 2))).abs(),
    "another type": lambda y: y.view(torch.int16)[..., 1::2] < 0,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_whatever_reads_strides_gets_eagers(db, reader, dynamic):
    after_convolution(db, READERS[reader], dynamic)


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_an_operator_that_is_not_known_to_read_strides_may_refuse_ours(db, monkeypatch):
    monkeypatch.setattr(strides, "_READS_STRIDES", ())
    after_convolution(db, READERS["complex"])


@pytest.mark.parametrize("rows", [1, 4])
@torch.no_grad()
def test_a_slice_of_a_joined_matmul_starts_where_eagers_output_does(db, rows):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.q(x).sum() + self.k(x).as_strided((4,), (2,), 3)

    model, (x,) = Joined().eval(), tensors((1, rows, 32))
    plant(db, f"matmul:m={rows},n=64,k=32,bias=true,frozen=true")
    compiled_with_code(model, x, db=db, freezing=True)
    assert [site.swapped for site in tuner.explain_compile()] == [True]
