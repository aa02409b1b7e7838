"""A layer from its input norm up to attention, whose kernels are replaced by recorders.

The results are what scoring and attention would have been given, and what the caches then hold.
"""

import sys
from enum import StrEnum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout
from mlafuse.formats.indexer import TOKEN_BYTES
from mlafuse.fusions import Fusion
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import sparse as sparse_hooks
from mlafuse.hosts.vllm.blocks.norms import is_plain
from mlafuse.hosts.vllm.blocks.projections import deferred
from mlafuse.hosts.vllm.cases.batch import PAGE_SIZE, Batch, cached, query_parts
from mlafuse.hosts.vllm.rules.launch import SCALED_QUERY
from mlafuse.plan import LayerPlan
from mlafuse.prove.proof import Results, activations, kept
from mlafuse.runtime.readback import index_keys


class Step(StrEnum):
    """The ways through a sparse layer."""

    SELECTED = "attention over a selection"
    SHORT = "a short prompt"
    REUSED = "an earlier selection"
    EXCHANGED = "the path on which ranks exchange queries"


def dense(decoder: Any, plan: LayerPlan, batch: Batch) -> Results:
    """A layer with vLLM's MLA wrapper."""
    wrapper, layout, seen = describe.wrapper_of(decoder), _layout(plan), {}
    layer, decodes = wrapper.mla_attn, batch.decodes
    latent, nope = wrapper.kv_lora_rank, wrapper.qk_nope_head_dim

    def attend(
        query: Tensor, normed: Tensor, rope: Tensor, *_: Any, output: Tensor, **given: Any
    ) -> None:
        seen.update(query_parts("prefill query", query[decodes:], nope))
        seen.update({"prefill latent": normed[decodes:], "prefill RoPE key": rope[decodes:]})
        if not plan.fusions[Fusion.DECODE_QUERY].enabled:
            replicated = given["q_dcp_replicated"]
            whole = query if replicated is None else replicated
            seen.update(query_parts("decode query", whole[:decodes], nope))
            return
        if (ready := given["mqa_q_prepared"]) is None:
            ready = layer._prepare_mqa_query(query[:decodes], False, gather_query=False)
        seen.update(query_parts("decode query", ready, latent))

    metadata = SimpleNamespace(num_decode_tokens=decodes, num_actual_tokens=batch.tokens)
    cache, name = batch.cache(layout, latent, wrapper.qk_rope_head_dim), layer.layer_name
    modules = decoder.input_layernorm, wrapper
    with batch.running(modules, {name: metadata}, {name: batch.slots()}) as scratch:
        scratch.set(layer, kv_cache=cache, forward_impl=attend, mlafuse_attends=None)
        for child, linear in wrapper.named_children():
            if hasattr(linear, "base_layer"):  # LoRA has no adapter yet, nor a batch to map.
                scratch.set(wrapper, **{child: linear.base_layer})
        hidden, residual = _normed(decoder, plan, batch, getattr(wrapper, "mlafuse_folds", False))
        scaling = None
        if SCALED_QUERY in plan.layer.obstacles:
            scaling = torch.linspace(1, 2, batch.tokens, device=batch.device)[:, None, None]
        wrapper(batch.positions(wrapper.rotary_emb), hidden, scaling, skip_o_proj=True)
    return kept(seen | residual) | cached(cache, layout, latent)


def sparse(decoder: Any, plan: LayerPlan, batch: Batch, step: Step) -> Results:
    """A layer of DeepSeek-V3.2 or GLM-5, as on a rank that is alone."""
    layer, layout, seen = decoder.self_attn, _layout(plan), {}
    heads, latent, indexer = layer.num_heads, layer.kv_lora_rank, layer.indexer

    def score(*arguments: Any, **given: Any) -> None:
        query = given["q_quant"] if "q_quant" in given else arguments[3]
        weights = given["weights"] if "weights" in given else arguments[6]
        seen["weighted index query"] = query.float() * weights.view(*query.shape[:2], 1)

    def attend_absorbed(query: Any, *_: Any) -> tuple[Tensor, None]:
        parts = query_parts("absorbed query", query, latent)
        seen.update({name: part[:, :heads] for name, part in parts.items()})
        return parts["absorbed query"].contiguous(), None  # so that W_UV has something to read

    def attend_by_head(
        query: Tensor, normed: Tensor, rope: Tensor, *_: Any, output: Tensor, **__: Any
    ) -> None:
        seen.update(query_parts("prefill query", query, layer.qk_nope_head_dim))
        seen.update({"prefill latent": normed, "prefill RoPE key": rope})
        output.zero_()

    cache, slots = batch.cache(layout, latent, layer.qk_rope_head_dim), batch.slots()
    selection = layer.topk_indices_buffer.new_zeros(
        batch.tokens, layer.topk_indices_buffer.shape[1]
    )
    index_cache = cache.new_zeros(batch.pages, PAGE_SIZE, TOKEN_BYTES, dtype=torch.uint8)
    all_slots = {layer.layer_name: slots}
    if indexer is not None:
        all_slots[indexer.k_cache.prefix] = batch.slots(offset=1)
    metadata = {layer.layer_name: _sparse_metadata(batch, step, layout)}
    alone = SimpleNamespace(group=SimpleNamespace(rank_in_group=0))
    with batch.running((decoder.input_layernorm, layer), metadata, all_slots) as scratch:
        scratch.set(
            layer,
            kv_cache=cache,
            topk_indices_buffer=selection,
            skip_topk=step == Step.REUSED,
            sequence_parallel_moe=False,
            dcp_manager=alone if step == Step.EXCHANGED else None,
            W_UV_dcp=None,
            mlafuse_attends=None,
            mlafuse_prefills=None,
            o_proj=lambda attended: (attended, None),
        )
        scratch.set(
            layer.impl,
            dcp_world_size=1,
            forward_mqa=attend_absorbed,
            forward_mha=attend_by_head,
            prepare_for_batch=lambda metadata: None,
            record_logical_topk_ready=lambda: None,
        )
        for module in sys.modules[type(layer).__module__], sparse_hooks.scoring:
            scratch.set(module, sparse_attn_indexer=score)
        if indexer is not None:
            scratch.set(indexer.k_cache, kv_cache=index_cache)
        hidden, residual = _normed(decoder, plan, batch, folds=False)
        output = layer(positions=batch.positions(layer.rotary_emb), hidden_states=hidden)
    results = kept(seen | residual | {"output": output, "cleared selection": selection})
    if indexer is not None:
        keys, scales = index_keys(index_cache)
        results["cached index key"] = keys.view(torch.float8_e4m3fn).float() * scales[:, None]
    return results | cached(cache, layout, latent)


def _sparse_metadata(batch: Batch, step: Step, layout: CacheLayout) -> SimpleNamespace:
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute as Route

    prefills = batch.decodes < batch.tokens
    route = Route.DENSE_MHA if step == Step.SHORT else Route.SPARSE_MQA
    return SimpleNamespace(
        num_actual_tokens=batch.tokens,
        num_decodes=batch.decodes,
        num_decode_tokens=batch.decodes,
        num_prefills=int(prefills),
        prefill=SimpleNamespace(route=route) if prefills else None,
        fp8_use_mixed_batch=layout == CacheLayout.DS_MLA,
        shardq=None,
    )


def _layout(plan: LayerPlan) -> CacheLayout:
    assert plan.layer.mla
    return CacheLayout(plan.layer.mla.cache.layout)


def _normed(
    decoder: Any, plan: LayerPlan, batch: Batch, folds: bool
) -> tuple[Any, dict[str, Tensor]]:
    """The attention's input, and the residual, which holds the sum once attention has returned.

    With `folds`, the norm is left to the projections' op, as the FX pass would leave it.
    """
    norm, (reader, *_) = decoder.input_layernorm, describe.input_linears(decoder).values()
    width = getattr(reader, "base_layer", reader).input_size
    x = activations(batch.tokens, width, batch.like(), seed=0)
    if not is_plain(norm) or len(norm.weight) != width:
        return x, {}
    if folds and "forward" not in vars(norm):
        residual = activations(batch.tokens, width, x, seed=1) if plan.layer.index else None
        hidden = deferred(x, norm.weight, norm.variance_epsilon, residual)
    elif plan.layer.index:
        hidden, residual = norm(x, activations(batch.tokens, width, x, seed=1))
    else:
        hidden, residual = norm(x), None
    return hidden, {} if residual is None else {"residual": residual}
