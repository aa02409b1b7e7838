"""vLLM's worker on the CPU, with the fault that a test can switch on."""

import switched_fault
from cpu_worker import Worker

__all__ = ["Worker"]

switched_fault.plant()
