"""Puts a plan's hooks into a loaded model, and lists the cases that prove them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlafuse.formats import Activation, CacheLayout
from mlafuse.fusions import AROUND_EXPERTS, Fusion
from mlafuse.fusions.norm_quant.spec import shares_input
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import (
    attention,
    decode,
    describe_sparse,
    describe_windowed,
    experts,
    hyper,
    mlp,
    norms,
    o_proj,
    prefill,
    sparse,
    window_decode,
    window_prologue,
)
from mlafuse.hosts.vllm.blocks.projections import Projections, deferred
from mlafuse.hosts.vllm.cases import layers as layer_cases
from mlafuse.hosts.vllm.cases import searched, windowed
from mlafuse.hosts.vllm.cases.decode import Layers
from mlafuse.hosts.vllm.cases.mlp import Blocks
from mlafuse.hosts.vllm.passes import compilation
from mlafuse.model.layer import Projection
from mlafuse.plan import Launch, LayerPlan, Plan
from mlafuse.plan.patterns import needs_hook
from mlafuse.prove import attention as attention_cases
from mlafuse.prove import moe as mlp_cases
from mlafuse.prove import prefill as prefill_cases
from mlafuse.prove.edits import Edits
from mlafuse.prove.proof import Case
from mlafuse.settings import Settings


@dataclass(frozen=True)
class Hooks:
    """The hooks of one worker's model and draft."""

    described: describe.Description
    config: Any
    device: torch.device
    settings: Settings

    def cases(self, plan: Plan) -> Iterator[Case]:
        """The layers' hooks, and then the norms that the FX pass may come across."""
        decoders = list(self.described.layers)
        yield from layer_cases.cases(decoders, plan, self.config, self.device)
        yield from windowed.cases(decoders, plan, self.config, self.device)
        like = torch.empty(0, dtype=self.config.model_config.dtype, device=self.device)
        most = self.config.scheduler_config.max_num_batched_tokens
        layers = Layers(self.config)
        yield from attention_cases.cases(layers, decoders, plan, like=like)
        yield from prefill_cases.cases(layers, decoders, plan, like=like, most_tokens=most)
        yield from mlp_cases.cases(Blocks(self.config), decoders, plan, like=like, most_tokens=most)
        yield from searched.cases(self.described, plan, self.config, self.device)

    def apply(self, plan: Plan, edits: Edits) -> None:
        """Hook each layer, and tell the compiler what it may fuse."""
        launch = plan.launch
        # AITER does both latent norms in one kernel.
        norms_latent = Fusion.Q_NORM_QUANT not in launch.left_to_aiter or self.settings.over_aiter
        for decoder, layer in zip(self.described.layers, plan.layers, strict=True):
            if layer.layer.windowed:
                _hook_windowed(decoder, layer, edits)
            else:
                projections = _hook_norms(decoder, layer, launch, edits)
                _hook_attention(decoder, layer, norms_latent, projections, edits)
                _hook_kernel_and_output(decoder, layer, edits)
            _hook_mlp(decoder, layer, edits)
        configs = [self.config, *self.described.compiled_under]
        for config in configs:
            attention.split_graphs_at_our_op(config, edits)
        allowed = {site.norm for site in searched.sites(self.described, plan, self.config)}
        compilation.record(configs, plan, self.settings, allowed, edits)


def _hook_norms(decoder: Any, plan: LayerPlan, launch: Launch, edits: Edits) -> Projections | None:
    """Hook the norms that no FX pattern fuses. Fused projections keep theirs, and are returned."""
    layer, fusions, mla = plan.layer, plan.fusions, plan.layer.mla
    if not mla:
        return None
    owner, linears = describe.owner_of(decoder), describe.norm_readers(decoder)
    sites = [(decoder.input_layernorm, Fusion.INPUT_NORM_QUANT, layer.inputs)]
    if mla.q_b_proj:
        others = [mla.indexer.wq_b] if mla.indexer else []
        sites.append((owner.q_a_layernorm, Fusion.Q_NORM_QUANT, (mla.q_b_proj, *others)))
    if not fusions[Fusion.PROJECTIONS].enabled:
        for norm, fusion, readers in sites:
            if (form := fusions[fusion].emits) and needs_hook(form, launch):
                norms.fuse_norm(norm, _emitter(form, readers, linears, edits), edits)
        return None
    if fusions[Fusion.INPUT_NORM_QUANT].enabled and not launch.compiled:
        norms.fuse_norm(decoder.input_layernorm, deferred, edits)
    a, q_b = (readers[0].form for _, _, readers in sites)
    first, second = (
        _emitter(fusions[fusion].emits, readers, linears, edits) for _, fusion, readers in sites
    )
    index_form = (
        mla.indexer.wq_b.form if mla.indexer and plan.has(Fusion.INDEX_PROJECTIONS) else None
    )
    return Projections(owner, forms=(a, q_b), emitters=(first, second), index_form=index_form)


def _emitter(
    form: Activation | None, readers: Sequence[Projection], linears: Mapping[str, Any], edits: Edits
) -> norms.Emitter:
    if form is None:
        return norms.plain
    lead, *rest = readers
    takers = [lead, *(reader for reader in rest if shares_input(lead, reader))]
    others = [linears[reader.name] for reader in rest if reader not in takers]
    return norms.emitter(form, [linears[reader.name] for reader in takers], others, edits)


def _hook_kernel_and_output(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    mla = plan.layer.mla
    if mla and plan.has(Fusion.DECODE_ATTENTION):
        decode.fuse_attention(describe.attention_of(decoder), CacheLayout(mla.cache.layout), edits)
    if mla and plan.has(Fusion.SPARSE_ATTENTION):
        prefill.fuse_prefill(describe.attention_of(decoder), CacheLayout(mla.cache.layout), edits)
    if mla and mla.o_proj and plan.has(Fusion.O_PROJ):
        linear, named = describe.owner_of(decoder).o_proj, describe.attention_of(decoder)
        o_proj.fuse_o_proj(
            linear, mla.o_proj.form, attention=named, found_by=named.layer_name, edits=edits
        )


def _hook_windowed(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    layer, attention = plan.layer, decoder.attn
    assert layer.windowed
    if plan.has(Fusion.HYPER_CONNECTION):
        hyper.fuse_boundaries(decoder, plan, edits)
    if plan.has(Fusion.WINDOW_PROJECTIONS):
        window_prologue.fuse_projections(attention, layer, edits)
    if form := plan.fusions[Fusion.Q_NORM_QUANT].emits:
        linears = describe_windowed.query_linears(attention)
        emit = _emitter(form, layer.query_readers, linears, edits)
        window_prologue.fuse_q_norm(attention, emit, edits)
    if plan.has(Fusion.WINDOW_ATTENTION):
        window_decode.fuse_attention(attention, edits)
    if plan.has(Fusion.GROUPED_OUTPUT):
        window_decode.fuse_output(attention, layer.windowed.wo_b.form, edits)


def _hook_mlp(decoder: Any, plan: LayerPlan, edits: Edits) -> None:
    is_around = any(map(plan.has, AROUND_EXPERTS))
    around = experts.fuse_around(decoder, plan, edits) if is_around else None
    mlp.fuse_moe(decoder, plan, around, edits)
    if plan.has(Fusion.DENSE_MLP):
        mlp.fuse_dense(decoder.mlp, attention=describe.attention_of(decoder), edits=edits)


def _hook_attention(
    decoder: Any, plan: LayerPlan, norms_latent: bool, projections: Projections | None, edits: Edits
) -> None:
    wrapper, mla, fusions = describe.wrapper_of(decoder), plan.layer.mla, plan.fusions
    sparse_layer = describe_sparse.attention_of(decoder)
    if mla and fusions[Fusion.ROPE_STORE].enabled:
        layout = CacheLayout(mla.cache.layout)
        if sparse_layer:
            quantises = fusions[Fusion.Q_NORM_QUANT].enabled
            sparse.fuse_forward(sparse_layer, layout, quantises, projections, edits)
        else:
            decode_query = fusions[Fusion.DECODE_QUERY].enabled
            attention.fuse_rope_store(wrapper, layout, decode_query, norms_latent, edits)
    if wrapper and projections:
        folds = fusions[Fusion.INPUT_NORM_QUANT].enabled or fusions[Fusion.INPUT_NORM].enabled
        attention.fuse_projections(wrapper, projections, folds, edits)
    if fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(sparse_layer or wrapper.mla_attn, edits)
