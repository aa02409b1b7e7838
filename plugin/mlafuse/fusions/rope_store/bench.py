"""What `mlafuse bench` times of `rope_store`."""

from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.fusions.norm_quant import bench as norm_quant_bench
from mlafuse.fusions.rope_store import op
from mlafuse.runtime.workload import EPS, Inputs, Workload


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    return ["rope_store"]


class Steps(norm_quant_bench.Steps):
    """A peer fills in the kernels that it has."""

    def rotate(self, given: Inputs, query: Tensor, key: Tensor) -> None:
        """RoPE in place, on [tokens, heads, rope] and [tokens, 1, rope]."""
        raise NotImplementedError

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        """Write the cache."""
        raise NotImplementedError

    def join_query(self, given: Inputs, absorbed: Tensor, rope: Tensor) -> Tensor:
        """Decode's query in one piece, in FP8 for an fp8 cache."""
        raise NotImplementedError

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        """Everything between the projections and attention."""
        nope, rotated = query.tensor_split([self.work.shape.qk_nope_head_dim], -1)
        latent = self.norm(latent, given.norm_weights[1])
        self.rotate_and_store(given, rotated, latent, rope)
        if not given.decodes:
            return latent
        absorbed = torch.bmm(nope.transpose(0, 1), given.w_uk).transpose(0, 1)
        return self.join_query(given, absorbed, rotated)

    def rotate_and_store(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> None:
        """`rotate`, then `store`."""
        self.rotate(given, query, rope[:, None])
        self.store(given, latent, rope)

    def rope_store(self, given: Inputs) -> object:
        """`keys_and_query` alone."""
        return self.keys_and_query(given, given.query, *given.latents.split(given.widths, 1)[1:])


class Ours(Steps, norm_quant_bench.Ours):
    """mlafuse."""

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        options = self._options(given)
        op.rope_store(query, latent, rope, given.norm_weights[1], EPS, **options)
        return options

    def _options(self, given: Inputs) -> dict[str, Any]:
        """What `rope_store` and `decode_prologue` share, with fresh outputs."""
        work, (_, latent, rope), new = self.work, given.widths, given.query.new_empty
        quantises, absorbed = work.layout == CacheLayout.FP8, None
        if given.decodes:
            size = given.tokens, work.shape.num_heads, latent + rope
            absorbed = new(size, dtype=work.fp8) if quantises else new(size)
        return {
            "positions": given.rotary[0],
            "cos_sin": given.rotary[1],
            "cache": given.cache,
            "slots": given.slots,
            "layout": work.layout,
            "scale": given.one,
            "latent_out": new(given.tokens, latent),
            "rope_out": new(given.tokens, rope),
            "w_uk": given.w_uk if given.decodes else None,
            "decode_query": absorbed,
            "query_scale": given.one if quantises else None,
        }
