"""What `mlafuse bench` times of `decode_prologue`."""

import torch
from torch import Tensor

from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions.projections import op
from mlafuse.fusions.rope_store import bench as rope_store_bench
from mlafuse.runtime.workload import EPS, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["prologue"]


class Steps(rope_store_bench.Steps):
    """A peer fills in the kernels that it has."""

    def prologue(self, given: Inputs) -> object:
        """From the input norm to attention. The GEMMs are torch's."""

        def project(x: Tensor, weight: Tensor) -> Tensor:
            if x.dtype == torch.bfloat16:
                return x @ weight.T
            return torch._scaled_mm(x, weight.T, given.one, given.one, out_dtype=torch.bfloat16)

        source = self.norm_quant(*given.hidden)
        q_latent, latent, rope = project(source, given.projections[0]).split(given.widths, 1)
        if self.work.shape.q_lora_rank:
            source = self.norm_quant(q_latent, given.norm_weights[0])
        query = project(source, given.projections[1]).view(given.query.shape)
        return self.keys_and_query(given, query, latent, rope)


class Ours(Steps, rope_store_bench.Ours):
    """mlafuse."""

    def prologue(self, given: Inputs) -> object:
        if not self.work.projects or given.tokens > MAX_TOKENS:
            return super().prologue(given)
        (x, norm_weight, residual), options = given.hidden, self._options(given)
        pairs = zip(given.projections, given.weight_scales, strict=True)
        a, q_b = ((weight, scales, self.work.quant) for weight, scales in pairs)
        q_norm, kv_norm = ((weight, EPS) for weight in given.norm_weights)
        op.decode_prologue(
            x, a, q_norm, q_b, kv_norm, input_norm=(norm_weight, EPS), residual=residual, **options
        )
        return options
