"""Once a worker has loaded its model: describe it, decide, and apply the decisions."""

import logging
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu_worker import Worker

from mlafuse.check import startup
from mlafuse.formats import CacheLayout
from mlafuse.hosts import patching
from mlafuse.hosts.patching import Function, Patch
from mlafuse.hosts.vllm import attention, compilation, describe, moe, norms, switch
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import shares_input
from mlafuse.plan.summary import summary
from mlafuse.settings import Fusion, Settings

_LOG = logging.getLogger("vllm.mlafuse")


def install(settings: Settings) -> None:
    """Hook vLLM in this process, wholly or not at all."""
    loading = Patch(Worker, "load_model", ("self",), _fusing_after)
    patching.install([loading, compilation.PATCH, *moe.patches(settings)])


def _fusing_after(load_model: Function) -> Function:
    def load_and_fuse(self: Any, *args: Any, **kwargs: Any) -> None:
        load_model(self, *args, **kwargs)
        # A later engine in the same process may not have asked for us.
        if settings := switch.settings_if_enabled(self.vllm_config):
            with set_current_vllm_config(self.vllm_config):
                plan = fuse(self.get_model(), self.vllm_config, self.device, settings)
            if get_tp_group().is_first_rank:
                _LOG.info("%s", summary(plan))

    return load_and_fuse


def fuse(model: torch.nn.Module, config: Any, device: torch.device, settings: Settings) -> Plan:
    """Plan for a loaded model, and change it accordingly."""
    launch, decoders = describe.describe_launch(config, model), list(describe.decoder_layers(model))
    compiled = launch.compiled
    plan = startup.proven_plan(
        [describe.describe_layer(decoder, index, config, compiled) for index, decoder in decoders],
        launch,
        settings,
        device,
        moe.chosen(model),
        _LOG,
    )
    for (_, decoder), layer in zip(decoders, plan.layers, strict=True):
        if not compiled:
            _hook_norms(decoder, layer)
        _hook_attention(decoder, layer, config)
    compilation.record(config, plan, settings)
    return plan


def _hook_norms(decoder: Any, plan: LayerPlan) -> None:
    if form := plan.fusions[Fusion.INPUT_NORM_QUANT].emits:
        linears, (lead, *rest) = describe.input_linears(decoder), plan.layer.inputs
        takers = [lead, *(each for each in rest if shares_input(lead, each))]
        others = [linears[each.name] for each in rest if each not in takers]
        norms.fuse_norm(
            decoder.input_layernorm, form, [linears[each.name] for each in takers], others
        )
    if form := plan.fusions[Fusion.Q_NORM_QUANT].emits:
        wrapper = describe.wrapper_of(decoder)
        norms.fuse_norm(wrapper.q_a_layernorm, form, [wrapper.q_b_proj], [])


def _hook_attention(decoder: Any, plan: LayerPlan, config: Any) -> None:
    wrapper, mla = describe.wrapper_of(decoder), plan.layer.mla
    if mla and plan.fusions[Fusion.ROPE_STORE].enabled:
        decode_query = plan.fusions[Fusion.DECODE_QUERY].enabled
        attention.fuse_rope_store(wrapper, CacheLayout(mla.cache.layout), decode_query, config)
    if plan.fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(wrapper)
