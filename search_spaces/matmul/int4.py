"""Torch's packings of int4 weights. A weight is (code - 8) * scale + zero, with a code from 0 to 15.

On a CPU the tensor is uint8 [n, k / 2]. It holds blocks of columns, each of them k after k, and the width of a block
depends on the instruction set. On a GPU it is int32 [n / 8, k / (16 * tiles), 32, tiles / 2], in the order in which the
lanes of a warp feed tensor cores.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tuner.torch_internals.core import weight_int4pack_mm, weight_int4pack_mm_for_cpu

CPU_COLUMN_MULTIPLE = 16  # torch packs no other n
_GPU_INNER_TILES = (8, 4, 2)  # torchao takes the first


def cpu_block(target: str) -> tuple[int, bool]:
    """A block's columns, and whether a whole block's bytes pair its two halves. Otherwise they pair neighbours."""
    return (64 if target == "avx512" else 32), target in ("avx512", "avx2")


def why_not_packed_on_cpu(widths: Sequence[int]) -> str | None:
    is_ragged = any(n % CPU_COLUMN_MULTIPLE for n in widths)
    return f"torch packs int4 weights on a CPU in {CPU_COLUMN_MULTIPLE}s of columns" if is_ragged else None


def is_packed(packed: Tensor, n: int, k: int) -> bool:
    if packed.dtype == torch.uint8:
        return not packed.is_cuda and packed.shape == (n, k // 2) and n % CPU_COLUMN_MULTIPLE == 0
    shapes = [(n // 8, k // (16 * tiles), 32, tiles // 2) for tiles in _GPU_INNER_TILES if k % (16 * tiles) == 0]
    return packed.dtype == torch.int32 and n % 8 == 0 and tuple(packed.shape) in shapes


def gpu_inner_tiles(k: int) -> int:
    """The most that fit, which is the only packing that our kernels read."""
    return next(tiles for tiles in _GPU_INNER_TILES if k % (16 * tiles) == 0)


def random_packed(n: int, k: int, generator: torch.Generator) -> Tensor:
    """Any bits are a valid packing."""
    packed = torch.randint(256, (n, k // 2), generator=generator, device=generator.device, dtype=torch.uint8)
    if not packed.is_cuda:
        return packed
    tiles = gpu_inner_tiles(k)
    return packed.view(torch.int32).view(n // 8, k // (16 * tiles), 32, tiles // 2)


def cpu_codes(packed: Tensor, target: str) -> Tensor:
    """The codes as [k, n]."""
    n, k = packed.shape[0], 2 * packed.shape[1]
    width, pairs_halves = cpu_block(target)
    whole = n // width * width
    blocks, rest = packed[:whole].view(-1, k, width // 2), packed[whole:].view(k, (n - whole) // 2)
    in_blocks = torch.stack([blocks & 15, blocks >> 4], -2 if pairs_halves else -1).transpose(0, 1).reshape(k, whole)
    return torch.cat([in_blocks, torch.stack([rest & 15, rest >> 4], -1).view(k, n - whole)], 1)


def gpu_codes(packed: Tensor) -> Tensor:
    """The codes as [k, n]. Lane 4 * column + pair holds, in nibble 4 * odd + octet, k = 8 * octet + 2 * pair + odd."""
    tiles, outer, _, words = packed.shape
    nibbles = torch.stack([(packed >> shift & 15).to(torch.uint8) for shift in range(0, 32, 4)], -1)
    nibbles = nibbles.view(tiles, outer, 8, 4, words, 2, 4)  # tile, outer, column, pair, word, odd, octet
    return nibbles.permute(1, 4, 6, 3, 5, 0, 2).reshape(outer * words * 32, tiles * 8)


def dequantised(packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
    """The weights as [k, n], in the type of the scales."""
    target = torch.backends.cpu.get_cpu_capability().lower()
    codes = cpu_codes(packed, target) if packed.dtype == torch.uint8 else gpu_codes(packed)
    groups, n, _ = scales_and_zeros.shape
    scales, zeros = scales_and_zeros.unsqueeze(1).unbind(-1)
    return codes.view(groups, -1, n).to(scales.dtype).sub_(8).mul_(scales).add_(zeros).view(-1, n)


def multiply(a: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
    group = a.shape[1] // scales_and_zeros.shape[0]
    if a.is_cuda and a.dtype == torch.bfloat16:
        return weight_int4pack_mm(a.contiguous(), packed, group, scales_and_zeros)
    if packed.dtype == torch.uint8 and a.dtype != torch.float64:
        return weight_int4pack_mm_for_cpu(a.contiguous(), packed, group, scales_and_zeros)
    return a @ dequantised(packed, scales_and_zeros)
