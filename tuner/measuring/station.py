"""The old name, until its callers have moved."""

from tuner.measuring.buffers import WorkloadBuffers

Station = WorkloadBuffers
