"""GPUs as frozen values."""

from mlafuse.hardware.gpus import CPU, GPUS, Gpu, by_architecture, by_name

__all__ = ["CPU", "GPUS", "Gpu", "by_architecture", "by_name"]
