"""A GPU worker in which mlafuse finds no group quantiser to match, as in some ROCm builds."""

from vllm.v1.worker.gpu_worker import Worker

from mlafuse.hosts.vllm.passes import quantisers
from mlafuse.plan.facts import Pattern

__all__ = ["Worker"]

_available = quantisers.available
quantisers.available = lambda: _available() - {Pattern.GROUP}
