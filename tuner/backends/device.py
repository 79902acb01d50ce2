"""A device model, with the limits that constraints read."""

from dataclasses import dataclass

from tuner.backends import backend

_VECTORS = {"avx512": (64, 32), "avx2": (32, 16), "neon": (16, 32), "generic": (16, 16)}  # bytes, registers


@dataclass(frozen=True)
class Device:
    """Cards of one model are equal, and share records under `key`."""

    kind: str  # cpu or cuda
    name: str
    target: str  # avx512, avx2, neon or generic; or sm_80, sm_90 and so on
    cores: int  # threads on a CPU, multiprocessors on a GPU
    l1_bytes: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0
    shared_bytes: int = 0  # the most that one block may ask for
    features: tuple[str, ...] = ()  # instructions beyond the target's, such as avx512_vnni

    @property
    def key(self) -> str:
        return backend(self.kind).device_key(self)

    @property
    def last_cache_bytes(self) -> int:
        return self.l3_bytes or self.l2_bytes

    @property
    def capability(self) -> int:
        """90 for sm_90."""
        return int(self.target.removeprefix("sm_"))

    @property
    def vector_bytes(self) -> int:
        return _VECTORS[self.target][0]

    @property
    def vector_registers(self) -> int:
        return _VECTORS[self.target][1]
