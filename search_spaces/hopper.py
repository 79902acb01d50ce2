"""What the Hopper templates share. The declarations import it, so it needs no torch."""

from collections.abc import Iterable, Mapping, Sequence

from search_spaces.common import KERNELS
from tuner.backends.device import Device
from tuner.source import Source

ALIGNMENT_BYTES = 16  # of the addresses and strides that TMA takes
ALIGNED_ELEMENTS = 8
PANEL_BYTES = 128  # a swizzled row of shared memory
PANEL = 64  # 16-bit elements in it
BUFFER_BYTES = 16 * PANEL * 2  # one of a warp's staging buffers
BARRIER_BYTES, STAGE_BARRIER_BYTES = 8, 16
_WGMMA_TYPES = {
    "bfloat16": "k16.f32.bf16.bf16",
    "float16": "k16.f32.f16.f16",
    "float8": "k32.f32.e4m3.e4m3",
    "int8": "k32.s32.s8.s8",
}


def not_hopper(device: Device) -> str | None:
    """Later architectures lack wgmma too."""
    return None if device.capability == 90 else "it needs sm_90"


def tma_strides(sizes: Sequence[int], strides: Sequence[int], element_bytes: int = 2) -> list[int] | None:
    """All but the first of a tensor's strides, innermost first, if TMA can take them."""
    outer = []
    for size, stride in zip(sizes[1:], strides[1:], strict=True):
        legal = stride * element_bytes % ALIGNMENT_BYTES == 0 and stride < 2**39
        if size > 1 and not legal:
            return None
        outer.append(stride if legal else 0)
    return outer if strides[0] == 1 else None


def _wgmma_function(inputs: str, n: int, a_in_registers: bool) -> str:
    """PTX names every register of the accumulator, so each width needs a function of its own."""
    count = n // 2
    acc = ", ".join(f"%{i}" for i in range(count))
    output = '"+r"(reinterpret_cast<u32&>(acc[{}]))' if inputs == "int8" else '"+f"(acc[{}])'
    adds, b, b_transposed, *a = (f"%{count + i}" for i in range(7))
    if a_in_registers:
        head = f"template <bool B_ALONG>\nINLINE void wgmma_from_registers(float (&acc)[{count}], const u32* a,"
        a_operand, transposed = f"{{{', '.join(a)}}}", b_transposed
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        head = f"template <bool A_ALONG, bool B_ALONG>\nINLINE void wgmma(float (&acc)[{count}], u64 a,"
        a_operand, transposed = a[0], f"{a[1]}, {b_transposed}"
        a_inputs = '"l"(a), "n"(int(!A_ALONG))'
    options = {"int8": "", "float8": ", 1, 1"}.get(inputs, f", 1, 1, {transposed}")  # the signs, then the layouts
    return f"""{head} u64 b, bool adds) {{
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0;"
    "wgmma.mma_async.sync.aligned.m64n{n}{_WGMMA_TYPES[inputs]} {{{acc}}}, {a_operand}, {b}, adds{options}; }}"
    : {", ".join(map(output.format, range(count)))}
    : "r"(int(adds)), "l"(b), "n"(int(!B_ALONG)), {a_inputs});
}}
"""


def hopper_source(
    file: str, dtype: str, defines: Mapping[str, object], widths: Iterable[tuple[int, bool]], inputs: str = ""
) -> Source:
    """`widths` are those of the kernel's wgmmas, each with whether its A is in registers.

    `inputs` is the type that they multiply, where it is not the output's `dtype`.
    """
    types = {"ELEMENT": dtype, "WGMMA_INPUT": inputs or dtype}
    wgmma = "".join(_wgmma_function(types["WGMMA_INPUT"], *width) for width in widths)
    return Source.from_file(KERNELS / file, "sm_90a", {**types, **defines}, {"wgmma_ptx.cuh": wgmma})
