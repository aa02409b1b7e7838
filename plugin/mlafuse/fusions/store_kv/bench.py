"""What `mlafuse bench` times of `store_kv`."""

from torch import Tensor

from mlafuse.fusions.rope_store import bench as rope_store_bench
from mlafuse.fusions.store_kv import op
from mlafuse.runtime.workload import Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["store_kv"]


class Steps(rope_store_bench.Steps):
    """A peer fills in the kernels that it has."""

    def store_kv(self, given: Inputs) -> object:
        """`store` alone."""
        self.store(given, *given.latents.split(given.widths, 1)[1:])
        return None


class Ours(Steps, rope_store_bench.Ours):
    """mlafuse."""

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        op.store_kv(given.cache, given.slots, latent, rope, self.work.layout, given.one)
