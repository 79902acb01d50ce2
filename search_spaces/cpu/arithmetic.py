"""The instructions that can multiply a workload's types, as kernels/cpu/words.h implements them, and its epilogue."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from search_spaces.common import ALL_ACTIVATIONS, NORMS, ceil_div
from search_spaces.cpu.common import element_define
from tuner.backends.cpu.launch import Plan, longs
from tuner.backends.device import Device
from tuner.workloads.workload import Workload


@dataclass(frozen=True)
class Instruction:
    word: str  # as words.h names it
    values: int  # along k, in each 32-bit word
    inputs: str = (
        ""  # the type that it takes, with weights of that type or integers; by default, any floating-point type
    )
    needs: Mapping[str, str] | None = None  # the targets that have it, each with the feature that it needs, if any
    spare_registers: int = 0


# The fastest come first.
INSTRUCTIONS = {
    "vpdpbusd": Instruction("FOUR_BIASED_BYTES", 4, "int8", {"avx512": "avx512_vnni", "avx2": "avx_vnni"}),
    "sdot": Instruction("FOUR_BYTES", 4, "int8", {"neon": "asimddp"}),
    "pmaddwd": Instruction("TWO_SHORTS", 2, "int8", {"avx512": "", "avx2": ""}, spare_registers=1),
    "integer": Instruction("ONE_INTEGER", 1, "int8", spare_registers=1),
    "vdpbf16ps": Instruction("TWO_BFLOAT16S", 2, "bfloat16", {"avx512": "avx512_bf16"}),
    "bfdot": Instruction("TWO_BFLOAT16S", 2, "bfloat16", {"neon": "bf16"}),
    "fma": Instruction("ONE_FLOAT", 1),
}
_MOST_INT8_PRODUCTS = 2**17 - 1  # one more of -128 * -128 would overflow an int32


def operand_types(workload: Workload) -> tuple[str, str]:
    """The types of the inputs and of the weights."""
    inputs, weights = (workload.values.get(name, workload["dtype"]) for name in ("inputs", "weights"))
    return inputs, weights


def why_no_instruction(workload: Workload) -> str | None:
    inputs, weights = operand_types(workload)
    if weights == "float8":
        return "no CPU template takes float8"
    return "the sums could overflow int32" if inputs == "int8" and workload["k"] > _MOST_INT8_PRODUCTS else None


def instructions(workload: Workload, device: Device, whole_words: bool) -> Sequence[str]:
    """`whole_words` says that neighbouring values along k lie side by side in both operands."""
    inputs, weights = operand_types(workload)

    def usable(one: Instruction) -> bool:
        takes_types = inputs == one.inputs and weights in (inputs, "int8", "int4") if one.inputs else inputs != "int8"
        present = one.needs is None or one.needs.get(device.target) in ("", *device.features)
        return takes_types and present and (whole_words or one.values == 1)

    names = [name for name, one in INSTRUCTIONS.items() if usable(one)]
    return [name for name in names if name != "integer"] or names  # that one is only for want of another


def words(k: int, instruction: str) -> int:
    return ceil_div(k, INSTRUCTIONS[instruction].values)


def type_defines(workload: Workload, instruction: str = "fma") -> dict[str, str]:
    inputs, weights = operand_types(workload)
    types = {"INPUTS": inputs.upper(), "WEIGHTS": weights.upper(), "WORD": INSTRUCTIONS[instruction].word}
    scales = {"SCALES": "FLOAT32"} if workload.values.get("float32_scales") else {}
    return element_define(workload["dtype"]) | types | scales


class Norm(Plan):
    _fields_ = (*longs("kind"), ("eps", ctypes.c_double))

    @classmethod
    def of(cls, norm: str, eps: float) -> "Norm":
        return cls(kind=NORMS.index(norm), eps=eps)


class EpiloguePlan(Plan):
    _fields_ = longs("activation output_stride residual_stride row_scale_stride column_scale_stride")

    @classmethod
    def of(
        cls, workload: Workload, columns: int, residual_stride: int = 0, scale_strides: tuple[int, int] = (1, 1)
    ) -> "EpiloguePlan":
        return cls(
            activation=ALL_ACTIVATIONS.index(workload.values.get("activation", "none")),
            output_stride=columns,
            residual_stride=residual_stride,
            row_scale_stride=scale_strides[0],
            column_scale_stride=scale_strides[1],
        )
