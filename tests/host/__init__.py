"""Runs CUDA kernels on a CPU, through their real launch code. See docs/cuda-testing.md."""
