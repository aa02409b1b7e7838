"""The cases for DeepSeek-V4's hyper-connections, prologue and output."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats.cache import V4_ROPE
from mlafuse.hosts.vllm.cases import window_attention
from mlafuse.hosts.vllm.cases.batch import PAGE_SIZE, Batch, batches
from mlafuse.plan import Plan
from mlafuse.prove import windowed
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results, activations, kept
from mlafuse.runtime.readback import empty_v4_cache, read_v4_cache


def cases(decoders: Sequence[Any], plan: Plan, config: Any, device: torch.device) -> Iterator[Case]:
    """The cases of each such layer."""
    steps = windowed.Steps(
        boundaries=_boundaries,
        input_projection=_input_projection,
        prologue=_prologue,
        attention=window_attention.decode,
        output=_output,
    )
    kinds = Kinds()
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        if (layer := planned.layer).windowed:
            kind = layer.inputs, layer.windowed, layer.draft
            sizes = batches(kinds, kind, config, device)
            allowed = tolerance([layer.inputs[0].quant])
            yield from windowed.of_layer(steps, decoder, layer, sizes, input_tolerance=allowed)


def _around_sublayers(decoder: Any, batch: Batch, read: Callable[[Tensor], Tensor]) -> Results:
    """The layer's forward pass, with made-up results of attention and of the experts."""
    tokens, streams, like = batch.tokens, decoder.hc_mult, batch.like()
    rows = partial(activations, width=decoder.hidden_size, like=like)
    mixes = activations(tokens, streams * (1 + streams), like.float(), seed=0).sigmoid()
    results = {}

    def attend(positions: Tensor, x: Tensor, *_: Any) -> Tensor:
        results["input to attention"] = read(x)
        return rows(tokens, seed=1)

    def through_experts(x: Tensor, *_: Any) -> Tensor:
        results["input to the experts"] = x
        return x

    with batch.running([decoder]) as scratch:
        scratch.set(decoder, use_sequence_parallel=False)
        scratch.set(decoder.attn, forward=attend)
        scratch.set(decoder.ffn, forward=through_experts)
        _, residual, post_mix, res_mix = decoder(
            rows(tokens, seed=2),
            positions=None,
            input_ids=None,
            post_mix=mixes[:, :streams, None].contiguous(),
            res_mix=mixes[:, streams:].unflatten(1, (streams, streams)).contiguous(),
            residual=rows(tokens * streams, seed=3).view(tokens, streams, -1),
            reuse_residual=tokens > 1,
        )
    return kept(results | {"residual": residual, "post mix": post_mix, "residual mix": res_mix})


def _boundaries(decoder: Any, batch: Batch) -> Results:
    return _around_sublayers(decoder, batch, read=torch.clone)


def _input_projection(decoder: Any, batch: Batch) -> Results:
    results = _around_sublayers(decoder, batch, read=decoder.attn._fused_wqa_wkv_gemm)
    return {"latents": results["input to attention"]}


def _prologue(decoder: Any, batch: Batch) -> Results:
    """What attention, the scoring and the compressors are given, and the window's new rows."""
    attention, indexer, results = decoder.attn, decoder.attn.indexer, {}
    window = attention.swa_cache_layer
    cache = empty_v4_cache(pages=batch.pages, page_size=PAGE_SIZE, device=batch.device)
    metadata = {
        window.prefix: SimpleNamespace(
            slot_mapping=batch.slots(), block_size=PAGE_SIZE, num_prefills=0
        )
    }

    def compress(name: str, scores: Tensor, *_: Any) -> None:
        results[f"{name}'s input"] = scores.clone()

    def attend(x: Tensor, index_query: Any, _: Any, weights: Any, query: Tensor, *__: Any) -> None:
        own = query[:, : attention.n_local_heads]
        results.update({"query": own[..., :-V4_ROPE], "query's RoPE part": own[..., -V4_ROPE:]})
        if indexer:  # Either may carry a power of two, as scoring takes their product.
            results["indexer's query"] = index_query.float() * weights.abs()[..., None]
            results["indexer's head weights"] = weights * index_query.float().norm(dim=-1)

    with batch.running([attention], metadata) as scratch:
        scratch.set(window, kv_cache=cache)
        scratch.set(attention, _sparse_indexer_and_attn=attend, _o_proj=lambda *_: None)
        if attention.compressor:
            scratch.set(attention.compressor, forward=partial(compress, "compressor"))
        if indexer:
            scratch.set(indexer.compressor, forward=partial(compress, "indexer's compressor"))
            selecting = (indexer.topk_tokens + 1) * indexer.compress_ratio
            metadata[indexer.k_cache.prefix] = SimpleNamespace(max_seq_len=selecting)
        x = activations(batch.tokens, attention.hidden_size, batch.like(), seed=0)
        attention(batch.positions(attention.rotary_emb), x)
    latent, rope = read_v4_cache(cache)
    return kept(results | {"cached latent": latent, "cached RoPE key": rope})


def _output(decoder: Any, batch: Batch) -> Results:
    """From attention's padded result to the unreduced output."""
    attention = decoder.attn
    width = attention.padded_heads * attention.head_dim
    padded = activations(batch.tokens, width, batch.like(), seed=0)
    heads = padded.unflatten(1, (-1, attention.head_dim))[:, : attention.n_local_heads]
    heads[..., -V4_ROPE:] *= 3  # An eighth of a head would not show a wrong rotation.
    with batch.running([attention.wo_a, attention.wo_b]) as scratch:
        scratch.set(attention.wo_b, reduce_results=False)
        return {"output": attention._o_proj(heads, batch.positions(attention.rotary_emb))}
