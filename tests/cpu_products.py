from cpu_kernels import *  # noqa: F403
