"""Puts a plan's hooks into a model runner, and lists the cases that prove them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mlafuse.formats import Activation, CacheLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.spec import common_form, shares_input
from mlafuse.hosts.sglang import backends, describe
from mlafuse.hosts.sglang.backends import staging
from mlafuse.hosts.sglang.blocks import (
    attention,
    decode,
    indexer,
    mlp,
    norms,
    o_proj,
    pool,
    prefill,
)
from mlafuse.hosts.sglang.blocks.linears import describe_projection
from mlafuse.hosts.sglang.blocks.moe_norm import fuse_moe_norm
from mlafuse.hosts.sglang.cases import layers as layer_cases
from mlafuse.hosts.sglang.cases import pool as pool_cases
from mlafuse.hosts.sglang.cases.batch import most_tokens
from mlafuse.hosts.sglang.cases.decode import Layers
from mlafuse.hosts.sglang.cases.mlp import Blocks
from mlafuse.hosts.sglang.rules.launch import everywhere
from mlafuse.plan import LayerPlan, Plan
from mlafuse.prove import attention as attention_cases
from mlafuse.prove import moe as mlp_cases
from mlafuse.prove import prefill as prefill_cases
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Case


@dataclass(frozen=True)
class Hooks:
    """The hooks of one runner's model, pool and back ends."""

    runner: Any
    described: describe.Description

    def cases(self, plan: Plan) -> Iterator[Case]:
        """The layers' hooks, and then the pool's."""
        runner, decoders = self.runner, list(self.described.layers)
        like = torch.empty(0, dtype=runner.model_config.dtype, device=describe.device_of(runner))
        yield from layer_cases.cases(runner, decoders, plan)
        layers, most = Layers(runner), most_tokens()
        yield from attention_cases.cases(layers, decoders, plan, like=like)
        yield from prefill_cases.cases(layers, decoders, plan, like=like, most_tokens=most)
        yield from mlp_cases.cases(Blocks(runner), decoders, plan, like=like, most_tokens=most)
        yield from pool_cases.cases(runner, decoders, plan)
        if _is_windowed(plan):
            from mlafuse.hosts.sglang.cases import windowed

            yield from windowed.cases(runner, decoders, plan)

    def apply(self, plan: Plan, edits: Edits) -> None:
        """Hook each layer, the pool's writer and the back ends."""
        runner, dtype = self.runner, self.runner.model_config.dtype
        for decoder, layer in zip(self.described.layers, plan.layers, strict=True):
            if layer.layer.mla:
                _hook_norms(decoder, layer, dtype, edits)
                _hook_attention(decoder.self_attn, layer, describe.device_of(runner), edits)
                _hook_mlp(decoder, layer, edits)
        if _is_windowed(plan):
            from mlafuse.hosts.sglang import hooks_windowed

            hooks_windowed.apply(runner, list(self.described.layers), plan, edits)
        if Fusion.SPARSE_ATTENTION in plan.enabled:
            prefill.fuse_backends(backends.instances(runner), edits)
        if everywhere(plan, Fusion.STORE_KV):
            pool.fuse_store(runner.token_to_kv_pool, CacheLayout(plan.kv_cache()["layout"]), edits)
        gathers = everywhere(plan, Fusion.GATHER_KV)
        if (gathers or Fusion.ROPE_STORE in plan.enabled) and (
            module := backends.module_of(self.described.backend)
        ):
            buffer = partial(staging.buffer_for, dtype=dtype) if gathers else None
            backends.fuse_backends(runner, module, buffer, edits)


def _is_windowed(plan: Plan) -> bool:
    """No other model imports SGLang's code for DeepSeek-V4, which a release may have moved."""
    return any(planned.layer.windowed for planned in plan.layers)


def _hook_norms(decoder: Any, plan: LayerPlan, dtype: torch.dtype, edits: Edits) -> None:
    layer, fusions = decoder.self_attn, plan.fusions
    # An indexer reads both norms in 16 bits too, as may a q projection that holds all ranks' heads.
    shared = layer.indexer is not None or layer.w_kc_qrep is not None

    def hook(fusion: Fusion, norm: Any, form: Activation, shared_up_to: int) -> None:
        lead, *others = linears = list(describe.readers(layer, fusion).values())
        described = partial(describe_projection, "", dtype=dtype)
        takers = [
            lead,
            *(linear for linear in others if shares_input(described(lead), described(linear))),
        ]
        norms.fuse_norm(norm, form, takers, edits, shared or takers != linears, shared_up_to)

    if input_form := fusions[Fusion.INPUT_NORM_QUANT].emits:
        limit = MAX_TOKENS if fusions[Fusion.PROJECTIONS].enabled else 0
        hook(Fusion.INPUT_NORM_QUANT, decoder.input_layernorm, input_form, shared_up_to=limit)
        edits.set(decoder, _gfx95_quant_format="")  # or AITER's kernel would run in its place
    if q_form := fusions[Fusion.Q_NORM_QUANT].emits:
        hook(Fusion.Q_NORM_QUANT, layer.q_a_layernorm, q_form, shared_up_to=0)
    indexes = fusions[Fusion.INDEXER].enabled
    if (indexes or input_form or q_form) and describe.is_hosts_indexer(layer.indexer):
        indexer.fuse_indexer(layer.indexer, indexes, edits)


def _hook_mlp(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    mlp.fuse_moe(decoder, plan, edits)
    if plan.has(Fusion.DENSE_MLP):
        mlp.fuse_dense(decoder.mlp, edits)
    if plan.layer.mlp and (form := plan.fusions[Fusion.MOE_NORM_QUANT].emits):
        fuse_moe_norm(decoder, form, with_shared=bool(common_form(plan.layer.mlp)), edits=edits)


def _hook_attention(layer: Any, plan: LayerPlan, device: torch.device, edits: Edits) -> None:
    mla, fusions = plan.layer.mla, plan.fusions
    if mla and fusions[Fusion.ROPE_STORE].enabled:
        absorbs = fusions[Fusion.DECODE_QUERY].enabled
        attention.fuse_rope_store(layer, CacheLayout(mla.cache.layout), absorbs, device, edits)
    if mla and mla.q_b_proj and fusions[Fusion.PROJECTIONS].enabled:
        attention.fuse_projections(layer, plan.layer.inputs[0].form, mla.q_b_proj.form, edits)
    if mla and mla.indexer and plan.has(Fusion.INDEX_PROJECTIONS):
        indexer.fuse_index_projections(layer.indexer, mla.indexer.wq_b.form, edits)
    if fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(layer, edits)
    if plan.has(Fusion.DECODE_ATTENTION):
        decode.fuse_attention(layer, edits)
    if mla and plan.has(Fusion.SPARSE_ATTENTION):
        prefill.fuse_prefill(layer, CacheLayout(mla.cache.layout), edits)
    if mla and mla.o_proj and plan.has(Fusion.O_PROJ):
        o_proj.fuse_o_proj(layer.o_proj, mla.o_proj.form, edits)
