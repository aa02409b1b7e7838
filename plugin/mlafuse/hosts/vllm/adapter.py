"""Once a worker has loaded its model: describe it, decide, and apply the decisions."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.worker.gpu_worker import Worker

from mlafuse.check import startup
from mlafuse.explain import Explanation
from mlafuse.explain.saving import save
from mlafuse.formats import Activation, CacheLayout
from mlafuse.hosts import patching
from mlafuse.hosts.faults import Part
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.vllm import (
    attention,
    compilation,
    describe,
    describe_sparse,
    norms,
    sparse,
    switch,
)
from mlafuse.hosts.vllm.projections import Projections, deferred
from mlafuse.plan import Launch, LayerPlan, Plan, Projection
from mlafuse.plan.guards import needs_hook, shares_input
from mlafuse.plan.summary import summary
from mlafuse.settings import Fusion, Settings

_LOG = logging.getLogger("vllm.mlafuse")


def install() -> None:
    """Hook vLLM's prologue in this process, wholly or not at all."""
    loading = Patch(Worker, "load_model", ("self",), _fusing_after)
    patching.install([loading, compilation.PATCH])


def _fusing_after(load_model: Function) -> Function:
    def load_and_fuse(self: Any, *args: Any, **kwargs: Any) -> None:
        load_model(self, *args, **kwargs)
        # A later engine in the same process may not have asked for us.
        if settings := switch.settings_if_enabled(self.vllm_config):
            with set_current_vllm_config(self.vllm_config):
                _fuse_worker(self, settings)

    return load_and_fuse


def _describe(worker: Any) -> describe.Description:
    config = worker.vllm_config
    draft = worker.get_draft_model() if config.speculative_config else None
    return describe.describe(worker.get_model(), draft, config)


def _fuse_worker(worker: Any, settings: Settings) -> None:
    config = worker.vllm_config
    # Describing changes nothing, and on another version it is what meets a missing attribute.
    if not (described := Part("fuses nothing", settings, _LOG).attempt(_describe, worker)):
        return
    plan = _apply(described, config, worker.device, settings)
    if get_tp_group().is_first_rank:
        _LOG.info("%s", summary(plan))
        if settings.plan_file:
            names = config.model_config.architecture, config.model_config.quantization
            explanation = Explanation(*names, described.attention_backend, plan, "", ())
            save(explanation, settings.plan_file, get_pp_group().rank_in_group, _LOG)


def fuse(
    model: torch.nn.Module,
    config: Any,
    device: torch.device,
    settings: Settings,
    draft: torch.nn.Module | None = None,
) -> Plan:
    """Plan for a loaded model and its speculative draft, and change them accordingly."""
    return _apply(describe.describe(model, draft, config), config, device, settings)


def _apply(
    described: describe.Description, config: Any, device: torch.device, settings: Settings
) -> Plan:
    launch, layers = described.launch, described.layers
    plan = startup.proven_plan(
        *(list(layers.values()), launch, settings, device, described.moe, _LOG),
        group=get_tp_group().cpu_group,
    )
    # AITER does both latent norms in one kernel.
    norms_latent = Fusion.Q_NORM_QUANT not in launch.left_to_aiter or settings.over_aiter
    for decoder, layer in zip(layers, plan.layers, strict=True):
        projections = _hook_norms(decoder, layer, launch)
        _hook_attention(decoder, layer, norms_latent, projections)
    configs = [config, *described.compiled_under]
    for each in configs:
        attention.split_graphs_at_our_op(each)
    compilation.record(configs, plan, settings)
    return plan


def _hook_norms(decoder: Any, plan: LayerPlan, launch: Launch) -> Projections | None:
    """Hook the norms that no FX pattern fuses. Fused projections keep theirs, and are returned."""
    layer, fusions, mla = plan.layer, plan.fusions, plan.layer.mla
    if not mla:
        return None
    owner = describe.wrapper_of(decoder) or decoder.self_attn
    sites = [(decoder.input_layernorm, Fusion.INPUT_NORM_QUANT, layer.inputs)]
    linears = describe.input_linears(decoder)
    if mla.q_b_proj:
        others = [mla.indexer.wq_b] if mla.indexer else []
        sites.append((owner.q_a_layernorm, Fusion.Q_NORM_QUANT, (mla.q_b_proj, *others)))
        linears |= {"q_b_proj": owner.q_b_proj, "wq_b": mla.indexer and owner.indexer.wq_b}
    if not fusions[Fusion.PROJECTIONS].enabled:
        for norm, fusion, readers in sites:
            if (form := fusions[fusion].emits) and needs_hook(form, launch):
                norms.fuse_norm(norm, _emitter(form, readers, linears))
        return None
    if fusions[Fusion.INPUT_NORM_QUANT].enabled and not launch.compiled:
        norms.fuse_norm(decoder.input_layernorm, deferred)
    a, q_b = (readers[0].form for _, _, readers in sites)
    first, second = (_emitter(fusions[each].emits, readers, linears) for _, each, readers in sites)
    return Projections(owner, (a, q_b), (first, second))


def _emitter(
    form: Activation | None, readers: Sequence[Projection], linears: Mapping[str, Any]
) -> norms.Emitter:
    if form is None:
        return norms.plain
    lead, *rest = readers
    takers = [lead, *(each for each in rest if shares_input(lead, each))]
    others = [linears[each.name] for each in rest if each not in takers]
    return norms.emitter(form, [linears[each.name] for each in takers], others)


def _hook_attention(
    decoder: Any, plan: LayerPlan, norms_latent: bool, projections: Projections | None
) -> None:
    wrapper, mla, fusions = describe.wrapper_of(decoder), plan.layer.mla, plan.fusions
    sparse_layer = describe_sparse.attention_of(decoder)
    if mla and fusions[Fusion.ROPE_STORE].enabled:
        layout = CacheLayout(mla.cache.layout)
        if sparse_layer:
            quantises = fusions[Fusion.Q_NORM_QUANT].enabled
            sparse.fuse_forward(sparse_layer, layout, quantises, projections)
        else:
            decode_query = fusions[Fusion.DECODE_QUERY].enabled
            attention.fuse_rope_store(wrapper, layout, decode_query, norms_latent)
    if wrapper and projections:
        folds = fusions[Fusion.INPUT_NORM_QUANT].enabled or fusions[Fusion.INPUT_NORM].enabled
        attention.fuse_projections(wrapper, projections, folds)
    if fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(sparse_layer or wrapper.mla_attn)
