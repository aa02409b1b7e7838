"""The cases for DeepSeek-V4's hyper-connections, prologue and output."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.models import deepseek_v4_boundary as boundary
from torch import Tensor

from mlafuse.formats import PageLayout
from mlafuse.formats.cache import V4_ROPE
from mlafuse.hosts.sglang.cases import window_attention
from mlafuse.hosts.sglang.cases.batch import Batch, batches
from mlafuse.plan import Plan
from mlafuse.prove import windowed
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Kinds, Results, kept
from mlafuse.runtime.readback import read_v4_cache, v4_cache_in


def cases(runner: Any, decoders: Sequence[Any], plan: Plan) -> Iterator[Case]:
    """The cases of each such layer."""
    steps = windowed.Steps(
        boundaries=_boundaries,
        input_projection=_input_projection,
        prologue=_prologue,
        attention=window_attention.decode,
        output=_output,
    )
    kinds, allowed = Kinds(), tolerance([], fp8_cache=True)
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        if (layer := planned.layer).windowed:
            sizes = batches(kinds, (layer.inputs, layer.windowed), runner)
            own = steps if decoder.self_attn.fuse_wqa_wkv else steps._replace(input_projection=None)
            yield from windowed.of_layer(own, decoder, layer, sizes, input_tolerance=allowed)


def _boundary(decoder: Any, batch: Batch, *, before_attention: bool) -> tuple[Tensor, Any]:
    """The normed input and the state after a boundary, from a made-up sublayer before it."""
    tokens, streams, hidden = batch.tokens, decoder.hc_mult, decoder.hidden_size
    call = boundary.LayerCall()
    state = boundary.ReadState(
        streams=batch.rows(streams * hidden, seed=0).view(tokens, streams, hidden),
        post=batch.rows(streams, seed=1).float().sigmoid(),
        comb=batch.rows(streams**2, seed=2).float().sigmoid().view(tokens, streams, streams),
        call=call,
    )
    read = boundary.HcRead(decoder, before_attention).bind(batch.for_host(), call)
    update = boundary.HcUpdate(decoder, not before_attention)
    norm = decoder.input_layernorm if before_attention else decoder.post_attention_layernorm
    return read.update_and_read(update, batch.rows(hidden, seed=3), state, norm)


def _boundaries(decoder: Any, batch: Batch) -> Results:
    results: dict[str, Tensor] = {}
    with batch.running([decoder]):
        for reader, before_attention in ("attention", True), ("the experts", False):
            normed, state = _boundary(decoder, batch, before_attention=before_attention)
            made = {"input": normed, "residual": state.streams, "post mix": state.post}
            made["residual mix"] = state.comb
            results |= {f"{name} for {reader}": tensor for name, tensor in made.items()}
    return kept(results)


def _input_projection(decoder: Any, batch: Batch) -> Results:
    """A prompt, as its input is quantised for SGLang's GEMM at any size."""
    prompt = Batch(batch.tokens, batch.runner, is_prompt=True)
    with prompt.running([decoder]):
        normed, state = _boundary(decoder, prompt, before_attention=True)
        return {"latents": decoder.self_attn.wqkv_a(state.quantized or normed)[0]}


def _prologue(decoder: Any, batch: Batch) -> Results:
    """What attention, the scoring and the compressors are given, and the window's new rows."""
    attention, backend, pool = decoder.self_attn, batch.backend, batch.runner.token_to_kv_pool
    step, page_size, results = batch.for_host(), pool.swa_page_size, {}
    size = batch.tokens // page_size + 1, PageLayout.DS_V4.page_stride_bytes(page_size)
    pages = torch.zeros(size, dtype=torch.uint8, device=batch.device)
    metadata = window_attention.metadata_of(batch)

    def compress(x: Tensor, forward_batch: Any, layer_id: int, compressor: Any) -> None:
        name = "indexer's compressor" if compressor.is_in_indexer else "compressor"
        results[f"{name}'s input"] = compressor.compute_kv_score(x, forward_batch)

    def select(x: Tensor, q_lora: Tensor, c4_indexer: Any, forward_batch: Any, **_: Any) -> None:
        positions = metadata.core_metadata.positions
        query, weights = backend._forward_prepare_normal(
            x, q_lora, c4_indexer, positions, forward_batch
        )
        # Either may carry a factor, as scoring takes their product.
        results["indexer's query"] = query.float() * weights.abs()
        results["indexer's head weights"] = weights[..., 0] * query.float().norm(dim=-1)

    def attend(q: Tensor, **_: Any) -> Tensor:
        own = q[:, : attention.n_local_heads]
        results.update({"query": own[..., :-V4_ROPE], "query's RoPE part": own[..., -V4_ROPE:]})
        return q

    with batch.running([attention]) as scratch:
        scratch.set(pool, get_swa_raw_buffer=lambda _: pages)
        scratch.set(backend, forward_metadata=metadata, forward=attend, forward_c4_indexer=select)
        scratch.set(backend, forward_core_compressor=compress, forward_indexer_compressor=compress)
        scratch.set(attention, _project_wo_a=lambda *_, **__: None, _project_wo_b=lambda *_: None)
        x = batch.rows(attention.hidden_size, seed=0)
        attention(x=x, positions=step.positions, forward_batch=step)
    latent, rope = (
        rows[: batch.tokens + 1] for rows in read_v4_cache(v4_cache_in(pages, page_size))
    )
    return kept(results | {"cached latent": latent, "cached RoPE key": rope})


def _output(decoder: Any, batch: Batch) -> Results:
    """From attention's padded result to the unreduced output."""
    attention, step = decoder.self_attn, batch.for_host()
    padded_heads = attention._kernel_num_heads(batch.tokens)
    padded = batch.rows(padded_heads * attention.head_dim, seed=0)
    heads = padded.unflatten(1, (padded_heads, -1))[:, : attention.n_local_heads]
    heads[..., -V4_ROPE:] *= 3  # An eighth of a head would not show a wrong rotation.
    with batch.running([attention.wo_a, attention.wo_b]):
        grouped = attention._project_wo_a(
            heads,
            positions=step.positions,
            forward_batch=step,
            inv_rope=None,
            wo_a_quant_freqs=None,
        )
        return {"output": attention.wo_b(grouped.flatten(1), skip_all_reduce=True)[0]}
