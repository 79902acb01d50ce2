"""The declarations of every operator's GPU templates."""

from search_spaces import hopper, portable
from search_spaces.common import built_in_template
from tuner.definitions import Template

_16_BIT = ("bfloat16", "float16")

TEMPLATES = (
    built_in_template(
        "hopper_matmul",
        "matmul",
        "cuda",
        _16_BIT,
        "matmul.hopper",
        "TMA and wgmma, persistent, with multicast and split-k; operands with 16-byte rows; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
    ),
    built_in_template(
        "portable_matmul",
        "matmul",
        "cuda",
        (*_16_BIT, "float32"),
        "matmul.portable",
        "mma.sync and cp.async; any size and alignment, split-k, float32 as TF32; sm_80 and newer",
    ),
    built_in_template(
        "hopper_conv2d",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.hopper",
        "implicit matmul with im2col TMA and wgmma; channels in eights; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
    ),
    built_in_template(
        "portable_conv2d",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.portable",
        "implicit matmul with mma.sync and cp.async; any channel count, stems too; sm_80 and newer",
    ),
    built_in_template(
        "hopper_attention",
        "attention",
        "cuda",
        _16_BIT,
        "attention.hopper",
        "flash attention with TMA and wgmma; head size 64 or 128; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
    ),
    built_in_template(
        "portable_attention",
        "attention",
        "cuda",
        _16_BIT,
        "attention.portable",
        "flash attention with mma.sync, and split-KV decoding; sm_80 and newer",
        alignment_bytes=portable.VECTOR_BYTES,
    ),
    *(
        built_in_template(
            "cuda_rows",
            operator,
            "cuda",
            (*_16_BIT, "float32"),
            "rows.cuda",
            "one pass in registers, by part of a warp, a block or a cluster; sm_80 and newer",
        )
        for operator in ("softmax", "layer_norm", "rms_norm")
    ),
)


def gpu_templates(operator: str) -> tuple[Template, ...]:
    return tuple(template for template in TEMPLATES if template.operator == operator)
