"""What the Hopper templates share. The declarations import it, so it needs no torch."""

from collections.abc import Iterable, Mapping, Sequence

from search_spaces.common import KERNELS
from tuner.backends.device import Device
from tuner.source import Source

ALIGNMENT_BYTES = 16  # of the addresses and strides that TMA takes
ALIGNED_ELEMENTS = 8
PANEL = 64  # elements in a swizzled row of shared memory
BUFFER_BYTES = 16 * PANEL * 2  # one of a warp's staging buffers
STAGE_BARRIER_BYTES = 16


def not_hopper(device: Device) -> str | None:
    """Later architectures lack wgmma too."""
    return None if device.capability == 90 else "it needs sm_90"


def tma_strides(sizes: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """All but the first of a tensor's strides, innermost first, if TMA can take them."""
    outer = []
    for size, stride in zip(sizes[1:], strides[1:], strict=True):
        legal = stride % ALIGNED_ELEMENTS == 0 and stride < 2**39
        if size > 1 and not legal:
            return None
        outer.append(stride if legal else 0)
    return outer if strides[0] == 1 else None


def _wgmma_function(dtype: str, n: int, a_in_registers: bool) -> str:
    """PTX names every register of the accumulator, so each width needs a function of its own."""
    count = n // 2
    kind = {"bfloat16": "bf16", "float16": "f16"}[dtype]
    acc = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    adds, b, b_transposed, *a = (f"%{count + i}" for i in range(7))
    if a_in_registers:
        head = f"template <bool B_ALONG>\nINLINE void wgmma_from_registers(float (&acc)[{count}], const u32* a,"
        operands = f"{{{', '.join(a)}}}, {b}, adds, 1, 1, {b_transposed}"
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        head = f"template <bool A_ALONG, bool B_ALONG>\nINLINE void wgmma(float (&acc)[{count}], u64 a,"
        operands = f"{a[0]}, {b}, adds, 1, 1, {a[1]}, {b_transposed}"
        a_inputs = '"l"(a), "n"(int(!A_ALONG))'
    return f"""{head} u64 b, bool adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} {{{acc}}}, {operands}; }}"
    : {outputs}
    : "r"(int(adds)), "l"(b), "n"(int(!B_ALONG)), {a_inputs});
}}
"""


def hopper_source(file: str, dtype: str, defines: Mapping[str, object], widths: Iterable[tuple[int, bool]]) -> Source:
    """`widths` are those of the kernel's wgmmas, each with whether its A is in registers."""
    wgmma = "".join(_wgmma_function(dtype, *width) for width in widths)
    return Source.from_file(KERNELS / file, "sm_90a", {"ELEMENT": dtype, **defines}, {"wgmma_ptx.cuh": wgmma})
