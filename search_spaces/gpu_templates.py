"""The declarations of every operator's GPU templates."""

from search_spaces import hopper, portable
from search_spaces.common import NORM_EXTENSIONS, built_in_template
from tuner.backends.cuda.triton_source import ALIGNMENT_BYTES
from tuner.definitions import Template

_16_BIT = ("bfloat16", "float16")
_MATMUL_EXTENSIONS = ("residual", "gated", "weights", "inputs", "scaling")


def _triton_template(name: str, operator: str, module: str, summary: str, extensions: tuple[str, ...] = ()) -> Template:
    options = {"alignment_bytes": ALIGNMENT_BYTES, "extensions": extensions}
    return built_in_template(name, operator, "cuda", (*_16_BIT, "float32"), module, summary, **options)


TEMPLATES = (
    built_in_template(
        "hopper_matmul",
        "matmul",
        "cuda",
        _16_BIT,
        "matmul.hopper.template",
        "TMA and wgmma, persistent, with multicast and split-k; every epilogue, float8 and int8; 16-byte rows; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
        extensions=(*_MATMUL_EXTENSIONS, "n2", "n3"),
    ),
    built_in_template(
        "portable_matmul",
        "matmul",
        "cuda",
        (*_16_BIT, "float32"),
        "matmul.portable.template",
        "mma.sync and cp.async; any size and alignment, split-k, float32 as TF32; sm_80 and newer",
        extensions=("residual",),
    ),
    built_in_template(
        "streaming_matmul",
        "matmul",
        "cuda",
        _16_BIT,
        "matmul.streaming.template",
        "up to 16 rows; streams 16-bit, int8, float8 or int4 weights; a norm, and every epilogue; sm_80 and newer",
        alignment_bytes=portable.VECTOR_BYTES,
        extensions=("residual", "gated", "weights", "norm", "n2", "n3", "float32_scales"),
    ),
    built_in_template(
        "streaming_attention",
        "decode_attention",
        "cuda",
        _16_BIT,
        "decode_attention.streaming.template",
        "rotation, cache append and attention in one kernel; head sizes up to 256 in eights; sm_80 and newer",
    ),
    built_in_template(
        "hopper_conv2d",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.hopper.template",
        "implicit matmul with im2col TMA and wgmma; channels in eights; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
        extensions=("residual", "end_padding"),
    ),
    built_in_template(
        "hopper_conv3x3",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.hopper.three_by_three",
        "3x3 windows of stride 1, whose taps share one copy of each line; channels in eights; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
        extensions=("residual",),
    ),
    built_in_template(
        "hopper_stem",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.hopper.stem",
        "a first layer: up to 8 channels and 128 filters, with windows read in place from shared memory; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
        extensions=("end_padding",),
    ),
    built_in_template(
        "hopper_patches",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.hopper.patches",
        "a patch embedding: windows that do not overlap are copied into rows for the Hopper matmul; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
    ),
    built_in_template(
        "portable_conv2d",
        "conv2d",
        "cuda",
        _16_BIT,
        "conv2d.portable.template",
        "implicit matmul with mma.sync and cp.async; any channel count, stems too; sm_80 and newer",
        extensions=("residual", "end_padding"),
    ),
    built_in_template(
        "hopper_attention",
        "attention",
        "cuda",
        _16_BIT,
        "attention.hopper.template",
        "flash attention with TMA and wgmma; head size 64 or 128; sm_90",
        alignment_bytes=hopper.ALIGNMENT_BYTES,
    ),
    built_in_template(
        "portable_attention",
        "attention",
        "cuda",
        _16_BIT,
        "attention.portable.template",
        "flash attention with mma.sync, and split-KV decoding; sm_80 and newer",
        alignment_bytes=portable.VECTOR_BYTES,
    ),
    _triton_template(
        "triton_matmul",
        "matmul",
        "matmul.triton.tiled",
        "Triton; any size, every epilogue, split-k, plain float32, float8, int8 and int4; sm_80 and newer",
        extensions=_MATMUL_EXTENSIONS,
    ),
    _triton_template(
        "triton_persistent_matmul",
        "matmul",
        "matmul.triton.persistent",
        "Triton, persistent with TMA; every epilogue, TF32, float8 and int8; 16-byte rows; sm_90 and sm_100",
        extensions=_MATMUL_EXTENSIONS,
    ),
    _triton_template(
        "triton_grouped_matmul",
        "grouped_matmul",
        "grouped_matmul.triton.template",
        "Triton; the offsets stay on the device, so a graph can capture it; sm_80 and newer",
    ),
    _triton_template(
        "triton_attention",
        "attention",
        "attention.triton.template",
        "Triton flash attention, with split-KV decoding; head sizes 16 to 256 in eights; sm_80 and newer",
    ),
    *(
        built_in_template(
            "cuda_rows",
            operator,
            "cuda",
            (*_16_BIT, "float32"),
            "rows.portable.template",
            "one pass in registers, by part of a warp, a block or a cluster; sm_80 and newer",
            extensions=NORM_EXTENSIONS,
        )
        for operator in ("softmax", "layer_norm", "rms_norm")
    ),
)


def gpu_templates(operator: str) -> tuple[Template, ...]:
    return tuple(template for template in TEMPLATES if template.operator == operator)
