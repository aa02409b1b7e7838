"""For one model runner: describe it, decide, and apply the decisions."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import attention_backends, get_parallel

from mlafuse.check import startup
from mlafuse.explain.prediction import Explanation
from mlafuse.explain.saving import save
from mlafuse.formats import Activation, CacheLayout, MlaShape
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.hardware import Gpu
from mlafuse.hosts import patching
from mlafuse.hosts.sglang import attention, backends, describe, indexer, moe, norms, pool
from mlafuse.hosts.sglang.backends import staging
from mlafuse.hosts.sglang.linears import describe_projection
from mlafuse.ops import library
from mlafuse.ops.backends import installed_kernels
from mlafuse.ops.checks import name_of
from mlafuse.plan import Cache, Launch, Layer, LayerPlan, MoeChoice, Obstacle, Plan, decide
from mlafuse.plan import sglang as rules
from mlafuse.plan.facts import only
from mlafuse.plan.guards import shares_input
from mlafuse.plan.summary import summary
from mlafuse.settings import Fusion, Settings

logger = logging.getLogger("mlafuse")


@dataclass(frozen=True)
class Description:
    """What a runner has built."""

    launch: Launch
    layers: list[Layer]
    moe: MoeChoice | None
    backend: str
    ranks: Any  # the process group of those that repeat each other's projections


def check() -> None:
    """Raise StartupError unless every method that we override or call is as we know it."""
    hooks = backends.module_of(_backend_name(attention_backends()))
    for module in filter(None, [attention, pool, indexer, hooks]):
        patching.check_seams(module.SEAMS)


def staging_bytes(configurator: Any, settings: Settings) -> int:
    """Bytes a token that `gather_kv` will need. The pool does not exist yet."""
    config, gpu = configurator.model_config, library.gpu_of(_device(configurator))

    def cache(shape: MlaShape) -> Cache:
        stored, own = name_of(configurator.kv_cache_dtype), name_of(config.dtype)
        return rules.cache_of(stored, shape.kv_lora_rank + shape.qk_rope_head_dim, shape, own, gpu)

    launch = describe.describe_launch(configurator.model, configurator.post_capture_kv_active)
    layers = _layers(configurator, _backend_name(attention_backends()), gpu, cache)
    plan = decide(layers, gpu, launch, settings, installed_kernels())
    if not _everywhere(plan, Fusion.GATHER_KV):
        return 0
    return (config.kv_lora_rank + config.qk_rope_head_dim) * config.dtype.itemsize


def describe_runner(runner: Any) -> Description:
    """A runner that has its pool and back end but no graphs. Nothing is changed."""
    gpu, kv_pool = library.gpu_of(_device(runner)), runner.token_to_kv_pool
    backend = _backend_name(
        [runner.prefill_attention_backend_str, runner.decode_attention_backend_str]
    )
    launch = describe.describe_launch(runner.model, getattr(kv_pool, "post_capture_active", False))
    cache = partial(pool.describe_cache, kv_pool, dtype=runner.model_config.dtype, gpu=gpu)
    layers = _layers(runner, backend, gpu, cache)
    hooks: Any = backends.module_of(backend) if any(each.mla for each in layers) else None
    for kind in map(type, backends.instances(runner) if hooks else ()):
        if kind not in (hooks.Host, hooks.Fused):
            reason = f"{kind.__name__} is not an attention back end that mlafuse hooks"
            launch = replace(launch, obstacles=(*launch.obstacles, Obstacle(reason, rules.BY_SLOT)))
    experts = moe.chosen(runner.model)
    choice = MoeChoice(experts, {}) if experts else None
    return Description(launch, layers, choice, backend, get_parallel().attn_tp_group.cpu_group)


def fuse(runner: Any, described: Description, settings: Settings) -> Plan:
    """Plan for a runner, and change it accordingly."""
    device, dtype, kv_pool = _device(runner), runner.model_config.dtype, runner.token_to_kv_pool
    plan, name = _plan(runner, described, settings), described.backend
    decoders = [decoder for _, decoder in describe.decoders(runner.model)]
    for decoder, layer in zip(decoders, plan.layers, strict=True):
        _hook_layer(decoder, layer, dtype, device)
    if _everywhere(plan, Fusion.STORE_KV):
        pool.fuse_store(kv_pool, CacheLayout(plan.kv_cache()["layout"]))
    gathers = _everywhere(plan, Fusion.GATHER_KV)
    rotates = any(layer.fusions[Fusion.ROPE_STORE].enabled for layer in plan.layers)
    if (gathers or rotates) and (hooks := backends.module_of(name)):
        buffer = partial(staging.buffer_for, dtype=dtype) if gathers else None
        backends.fuse_backends(runner, hooks, buffer)
    if get_parallel().tp_rank == 0:
        logger.info("%s%s", "For the draft model, " * runner.is_draft_worker, summary(plan))
        if not runner.is_draft_worker:
            _advise(plan, decoders, name)
            _save(plan, runner.model_config, name, settings)
    return plan


def _plan(runner: Any, described: Description, settings: Settings) -> Plan:
    device, layers, launch = _device(runner), described.layers, described.launch
    if runner.is_draft_worker:  # It may be of another family, with nothing to fuse.
        plan = decide(layers, library.gpu_of(device), launch, settings, installed_kernels())
        settings = replace(settings, strict=settings.strict and plan.fuses_anything)
    return startup.proven_plan(
        layers, launch, settings, device, described.moe, logger, group=described.ranks
    )


def _hook_layer(decoder: Any, plan: LayerPlan, dtype: torch.dtype, device: torch.device) -> None:
    layer, mla, fusions = decoder.self_attn, plan.layer.mla, plan.fusions
    if mla is None:
        return
    # An indexer reads both norms in 16 bits too, as may a q projection that holds all ranks' heads.
    shared = layer.indexer is not None or layer.w_kc_qrep is not None
    limit = MAX_TOKENS if fusions[Fusion.PROJECTIONS].enabled else 0
    if input_form := fusions[Fusion.INPUT_NORM_QUANT].emits:
        readers = [*describe.input_linears(layer).values(), getattr(layer.indexer, "wk", None)]
        _hook_norm(decoder.input_layernorm, input_form, readers, shared, dtype, limit)
        decoder._gfx95_quant_format = ""  # or AITER's kernel would run in the norm's place
    if q_form := fusions[Fusion.Q_NORM_QUANT].emits:
        readers = [layer.q_b_proj, getattr(layer.indexer, "wq_b", None)]
        _hook_norm(layer.q_a_layernorm, q_form, readers, shared, dtype)
    indexes = fusions[Fusion.INDEXER].enabled
    if (indexes or input_form or q_form) and describe.is_hosts_indexer(layer.indexer):
        indexer.fuse_indexer(layer.indexer, indexes)
    if fusions[Fusion.ROPE_STORE].enabled:
        absorbs = fusions[Fusion.DECODE_QUERY].enabled
        attention.fuse_rope_store(layer, CacheLayout(mla.cache.layout), absorbs, device)
    if limit and mla.q_b_proj:
        attention.fuse_projections(layer, plan.layer.inputs[0].form, mla.q_b_proj.form)
    if fusions[Fusion.CONCAT_K].enabled:
        attention.fuse_concat_k(layer)


def _hook_norm(
    norm: Any,
    form: Activation,
    readers: list[Any],
    shared: bool,
    dtype: torch.dtype,
    limit: int = 0,
) -> None:
    """`readers` may hold None for linear layers that the layer lacks."""
    lead, *others = linears = list(filter(None, readers))
    describe_one = partial(describe_projection, "", dtype=dtype)
    takers = [lead, *(it for it in others if shares_input(describe_one(lead), describe_one(it)))]
    norms.fuse_norm(norm, form, takers, shared or takers != linears, limit)


def _backend_name(names: Iterable[str | None]) -> str:
    """The attention back end, or both where prefill and decode differ."""
    return " and ".join(dict.fromkeys(map(str, names)))


def _device(holder: Any) -> torch.device:
    return (
        torch.device("cpu")
        if holder.device == "cpu"
        else torch.device(holder.device, holder.gpu_id)
    )


def _layers(holder: Any, backend: str, gpu: Gpu, cache: Callable[[MlaShape], Cache]) -> list[Layer]:
    """The model's layers. They share a back end, so one that cannot gather stops them all."""
    layers = [
        describe.describe_layer(decoder, index, holder.model_config, backend, gpu, cache)
        for index, decoder in describe.decoders(holder.model)
    ]
    against = (it for layer in layers for it in layer.obstacles if Fusion.GATHER_KV in it.fusions)
    if first := next(against, None):
        shared = only(Fusion.GATHER_KV, first.reason)
        return [replace(layer, obstacles=(*layer.obstacles, shared)) for layer in layers]
    return layers


def _everywhere(plan: Plan, fusion: Fusion) -> bool:
    verdicts = [each.fusions[fusion].enabled for each in plan.layers if each.layer.mla]
    return bool(verdicts) and all(verdicts)


def _advise(plan: Plan, decoders: list[Any], backend: str) -> None:
    pairs = zip(decoders, plan.layers, strict=True)
    layers = {each.layer: decoder.self_attn for decoder, each in pairs if each.layer.mla}
    scaled = any(map(describe.is_scaled, layers.values()))
    for layer in list(layers)[:1]:
        if note := rules.advice(layer, plan.gpu, plan.launch, backend, scaled):
            logger.log(logging.WARNING if scaled else logging.INFO, "mlafuse: %s", note)


def _save(plan: Plan, config: Any, backend: str, settings: Settings) -> None:
    if settings.plan_file:
        names = config.hf_config.architectures[0], config.quantization
        explanation = Explanation(*names, backend, plan, "", ())
        save(explanation, settings.plan_file, get_parallel().pp_group.rank_in_group, logger)
