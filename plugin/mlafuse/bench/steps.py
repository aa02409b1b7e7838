"""The timed ops, made of a contender's kernels, and mlafuse as one contender."""

from typing import Any

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.bench.workload import EPS, Inputs, Workload
from mlafuse.formats import CacheLayout, Quant
from mlafuse.formats.indexer import WIDTH
from mlafuse.formats.projections import MAX_TOKENS


def ops_of(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    wanted = {
        "input_norm": True,
        "q_norm": work.shape.q_lora_rank,
        "rope_store": True,
        "store_kv": True,
        "concat_k": work.shape.qk_rope_head_dim,
        "gather_kv": work.layout == CacheLayout.FP8,
        "indexer": work.index_heads,
        "prologue": True,
    }
    return [name for name in wanted if wanted[name]]


class Steps:
    """A peer fills in the kernels that it has. The rest raise NotImplementedError."""

    def __init__(self, work: Workload) -> None:
        self.work = work

    def norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        """RMSNorm, after an add that also updates `residual`."""
        raise NotImplementedError

    def quantise(self, x: Tensor) -> Tensor:
        """The FP8 values in the workload's format. The scales are made and dropped."""
        raise NotImplementedError

    def rotate(self, given: Inputs, query: Tensor, key: Tensor) -> None:
        """RoPE in place, on [tokens, heads, rope] and [tokens, 1, rope]."""
        raise NotImplementedError

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        """Write the cache."""
        raise NotImplementedError

    def join_query(self, given: Inputs, absorbed: Tensor, rope: Tensor) -> Tensor:
        """Decode's query in one piece, in FP8 for an fp8 cache."""
        raise NotImplementedError

    def concat_k(self, given: Inputs) -> Tensor:
        """Prefill's keys."""
        raise NotImplementedError

    def gather_kv(self, given: Inputs) -> object:
        """The live rows of the cache, in 16 bits."""
        raise NotImplementedError

    def indexer(self, given: Inputs) -> object:
        """All that the `indexer` op does."""
        raise NotImplementedError

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        """A projection's input."""
        normed = self.norm(x, weight, residual)
        return normed if self.work.quant == Quant.NONE else self.quantise(normed)

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        """Everything between the projections and attention."""
        nope, rotated = query.tensor_split([self.work.shape.qk_nope_head_dim], -1)
        latent = self.norm(latent, given.gains[1])
        self.rotate_and_store(given, rotated, latent, rope)
        if not given.decodes:
            return latent
        absorbed = torch.bmm(nope.transpose(0, 1), given.w_uk).transpose(0, 1)
        return self.join_query(given, absorbed, rotated)

    def rotate_and_store(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> None:
        """`rotate`, then `store`."""
        self.rotate(given, query, rope[:, None])
        self.store(given, latent, rope)

    def input_norm(self, given: Inputs) -> object:
        """Add, norm and quantiser."""
        return self.norm_quant(*given.hidden)

    def q_norm(self, given: Inputs) -> object:
        """Norm and quantiser of the query's latent."""
        return self.norm_quant(given.latents[:, : given.widths[0]], given.gains[0])

    def rope_store(self, given: Inputs) -> object:
        """`keys_and_query` alone."""
        return self.keys_and_query(given, given.query, *given.latents.split(given.widths, 1)[1:])

    def store_kv(self, given: Inputs) -> object:
        """`store` alone."""
        self.store(given, *given.latents.split(given.widths, 1)[1:])
        return None

    def prologue(self, given: Inputs) -> object:
        """From the input norm to attention. The GEMMs are torch's."""

        def project(x: Tensor, weight: Tensor) -> Tensor:
            if x.dtype == torch.bfloat16:
                return x @ weight.T
            return torch._scaled_mm(x, weight.T, given.one, given.one, out_dtype=torch.bfloat16)

        source = self.norm_quant(*given.hidden)
        q_latent, latent, rope = project(source, given.projections[0]).split(given.widths, 1)
        if self.work.shape.q_lora_rank:
            source = self.norm_quant(q_latent, given.gains[0])
        query = project(source, given.projections[1]).view(given.query.shape)
        return self.keys_and_query(given, query, latent, rope)


class Ours(Steps):
    """mlafuse."""

    def norm_quant(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.norm_quant(x, weight, EPS, self.work.quant, residual)[0]

    def store(self, given: Inputs, latent: Tensor, rope: Tensor) -> None:
        ops.store_kv(given.cache, given.slots, latent, rope, self.work.layout, given.one)

    def keys_and_query(self, given: Inputs, query: Tensor, latent: Tensor, rope: Tensor) -> object:
        options = self._options(given)
        ops.rope_store(query, latent, rope, given.gains[1], EPS, **options)
        return options

    def prologue(self, given: Inputs) -> object:
        if not self.work.projects or given.tokens > MAX_TOKENS:
            return super().prologue(given)
        (x, gain, residual), options = given.hidden, self._options(given)
        pairs = zip(given.projections, given.weight_scales, strict=True)
        a, q_b = ((weight, scales, self.work.quant) for weight, scales in pairs)
        q_norm, kv_norm = ((each, EPS) for each in given.gains)
        ops.decode_prologue(
            x, a, q_norm, q_b, kv_norm, input_norm=(gain, EPS), residual=residual, **options
        )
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

    def concat_k(self, given: Inputs) -> Tensor:
        return ops.concat_k(given.own_keys, given.latents[:, -given.widths[2] :])

    def gather_kv(self, given: Inputs) -> object:
        table, starts, out = given.live
        rows = -1, 1, out.shape[-1]
        ops.gather_kv(given.cache.view(rows), table, starts, out.view(rows))
        return None

    def indexer(self, given: Inputs) -> object:
        query, key, weights, gain, bias, table, cache = given.index
        return ops.indexer(
            *(query, key, weights, gain, bias, EPS),
            softmax_scale=WIDTH**-0.5,
            positions=given.rotary[0],
            cos_sin=table,
            cache=cache,
            slots=given.slots,
        )
