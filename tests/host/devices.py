"""One card of each architecture, with its published limits."""

from tuner.backends.device import Device


def _card(name, target, multiprocessors, l2_mib, shared_kib):
    return Device("cuda", name, target, multiprocessors, l2_bytes=l2_mib << 20, shared_bytes=shared_kib << 10)


A100 = _card("NVIDIA A100-SXM4-80GB", "sm_80", 108, 40, 163)
A10 = _card("NVIDIA A10", "sm_86", 72, 6, 99)
RTX_4090 = _card("NVIDIA GeForce RTX 4090", "sm_89", 128, 72, 99)
H100 = _card("NVIDIA H100 80GB HBM3", "sm_90", 132, 50, 227)
B200 = _card("NVIDIA B200", "sm_100", 148, 126, 227)
RTX_5090 = _card("NVIDIA GeForce RTX 5090", "sm_120", 170, 96, 99)
DEVICES = {device.target: device for device in (A100, A10, RTX_4090, H100, B200, RTX_5090)}
