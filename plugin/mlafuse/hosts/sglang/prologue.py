"""For one model runner: describe it, decide, and apply the decisions."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from mlafuse.check import startup
from mlafuse.formats import Activation, CacheLayout, MlaShape
from mlafuse.hosts import patching
from mlafuse.hosts.sglang import attention, describe, moe, norms, pool, sparse
from mlafuse.hosts.sglang.backends import module_of
from mlafuse.hosts.sglang.linears import describe_projection
from mlafuse.ops import backends, library
from mlafuse.plan import Cache, Layer, LayerPlan, MoeChoice, Obstacle, Plan, decide
from mlafuse.plan import sglang as rules
from mlafuse.plan.summary import summary
from mlafuse.settings import Fusion, Settings

logger = logging.getLogger("mlafuse")


def check() -> None:
    """Raise StartupError unless every method that we override or call is as we know it."""
    hooks = module_of(describe.backend_name())
    modules = filter(None, [attention, pool, sparse, hooks])
    patching.check(
        patching.Patch(owner, name, parameters, wrap=lambda original: original)
        for module in modules
        for owner, methods in module.SEAMS.items()
        for name, parameters in methods.items()
    )


def staging_bytes(configurator: Any, settings: Settings) -> int:
    """Bytes a token that `gather_kv` will need. The pool does not exist yet."""
    config, gpu = configurator.model_config, library.gpu_of(_device(configurator))

    def cache(shape: MlaShape) -> Cache:
        stored, own = pool.name_of(configurator.kv_cache_dtype), pool.name_of(config.dtype)
        return rules.cache_of(stored, shape.kv_lora_rank + shape.qk_rope_head_dim, shape, own, gpu)

    launch = describe.describe_launch(gpu, configurator.post_capture_kv_active)
    layers = _layers(configurator.model, config, cache)
    if not _everywhere(
        decide(layers, gpu, launch, settings, backends.installed_kernels()), Fusion.GATHER_KV
    ):
        return 0
    return (config.kv_lora_rank + config.qk_rope_head_dim) * config.dtype.itemsize


def fuse(runner: Any, settings: Settings) -> Plan:
    """Plan for a runner that has its pool and back end but no graphs, and change it accordingly."""
    config, device, kv_pool = runner.model_config, _device(runner), runner.token_to_kv_pool
    gpu, backend = library.gpu_of(device), runner.attn_backend
    launch = describe.describe_launch(gpu, getattr(kv_pool, "post_capture_active", False))
    hooks = module_of(describe.backend_name())
    if hooks and type(backend) not in (hooks.Host, hooks.Fused):
        reason = f"{type(backend).__name__} is not an attention back end that mlafuse hooks"
        launch = replace(
            launch, obstacles=(*launch.obstacles, Obstacle(reason, rules.ALL_BUT_STORE))
        )
    cache = partial(pool.describe_cache, kv_pool, dtype=config.dtype, gpu=gpu)
    experts = moe.chosen(runner.model)
    plan = startup.proven_plan(
        _layers(runner.model, config, cache),
        *(launch, settings, device, MoeChoice(experts, {}) if experts else None, logger),
    )
    decoders = [decoder for _, decoder in describe.decoder_layers(runner.model)]
    for decoder, layer in zip(decoders, plan.layers, strict=True):
        _hook_layer(decoder, layer, config.dtype)
    if _everywhere(plan, Fusion.STORE_KV):
        pool.fuse_store(kv_pool, CacheLayout(plan.kv_cache()["layout"]))
    gathers = _everywhere(plan, Fusion.GATHER_KV)
    queries = any(layer.fusions[Fusion.DECODE_QUERY].enabled for layer in plan.layers)
    if hooks and (gathers or queries) and type(backend) is hooks.Host:
        backend.__class__ = hooks.Fused
        backend.allocate(config.dtype if gathers else None)
    if get_parallel().tp_rank == 0:
        _report(plan, decoders)
    return plan


def _hook_layer(decoder: Any, plan: LayerPlan, dtype: torch.dtype) -> None:
    layer, mla, fusions = decoder.self_attn, plan.layer.mla, plan.fusions
    if form := fusions[Fusion.INPUT_NORM_QUANT].emits:
        readers = [*describe.input_linears(layer).values(), getattr(layer.indexer, "wk", None)]
        _hook_norm(decoder.input_layernorm, form, readers, layer.use_dsa, dtype)
    if form := fusions[Fusion.Q_NORM_QUANT].emits:
        readers = [layer.q_b_proj, getattr(layer.indexer, "wq_b", None)]
        _hook_norm(layer.q_a_layernorm, form, readers, layer.use_dsa, dtype)
    if mla and fusions[Fusion.ROPE_STORE].enabled:
        layout, query = CacheLayout(mla.cache.layout), fusions[Fusion.DECODE_QUERY].enabled
        if not layer.use_dsa:
            attention.fuse_rope_store(layer, layout, query)
        elif query:
            sparse.fuse_rope_store(layer, layout)
    if fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(layer)


def _hook_norm(
    norm: Any, form: Activation, readers: list[Any], is_sparse: bool, dtype: torch.dtype
) -> None:
    """An indexer also reads 16 bits. `readers` may hold None for linear layers that it lacks."""
    linears = list(filter(None, readers))
    takers = [each for each in linears if describe_projection("", each, dtype).accepts == form]
    norms.fuse_norm(norm, form, takers, is_sparse or takers != linears)


def _device(holder: Any) -> torch.device:
    return (
        torch.device("cpu")
        if holder.device == "cpu"
        else torch.device(holder.device, holder.gpu_id)
    )


def _layers(model: Any, config: Any, cache: Callable[[MlaShape], Cache]) -> list[Layer]:
    """The model's layers. They share a back end, so one that cannot gather stops them all."""
    backend, decoders = describe.backend_name(), describe.decoder_layers(model)
    layers = [describe.describe_layer(each, i, config, backend, cache) for i, each in decoders]
    gather = frozenset({Fusion.GATHER_KV})
    against = (each for layer in layers for each in layer.obstacles if gather <= each.fusions)
    if first := next(against, None):
        shared = Obstacle(first.reason, gather)
        return [replace(layer, obstacles=(*layer.obstacles, shared)) for layer in layers]
    return layers


def _everywhere(plan: Plan, fusion: Fusion) -> bool:
    verdicts = [each.fusions[fusion].enabled for each in plan.layers if each.layer.mla]
    return bool(verdicts) and all(verdicts)


def _report(plan: Plan, decoders: list[Any]) -> None:
    logger.info("%s", summary(plan))
    pairs = zip(decoders, plan.layers, strict=True)
    layers = {each.layer: decoder.self_attn.attn_mqa for decoder, each in pairs if each.layer.mla}
    scaled = any(each.k_scale is not None and float(each.k_scale) != 1 for each in layers.values())
    for layer in list(layers)[:1]:
        if note := rules.advice(layer, plan.gpu, plan.launch, describe.backend_name(), scaled):
            logger.log(logging.WARNING if scaled else logging.INFO, "mlafuse: %s", note)
