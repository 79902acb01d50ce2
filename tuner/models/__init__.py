"""Whole models: tracing them, listing their workloads, and timing and tuning them as one."""
