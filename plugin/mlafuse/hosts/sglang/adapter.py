"""For one described model runner: decide, prove and apply, and say what became of it."""

import logging
from collections.abc import Sequence
from typing import Any

from sglang.srt.runtime_context import get_parallel

from mlafuse.fusions import Fusion
from mlafuse.hosts.sglang import describe
from mlafuse.hosts.sglang.hooks import Hooks
from mlafuse.hosts.sglang.rules import launch as rules
from mlafuse.plan import Plan, decide
from mlafuse.plan.report import Explanation, level, save, summary
from mlafuse.prove import startup
from mlafuse.runtime import library
from mlafuse.runtime.backends import installed_kernels
from mlafuse.settings import Settings

logger = logging.getLogger("mlafuse")


def staging_bytes(configurator: Any, settings: Settings) -> int:
    """Bytes a token that `gather_kv` will need. The pool does not exist yet."""
    config, gpu = configurator.model_config, library.gpu_of(describe.device_of(configurator))
    launch = describe.describe_launch(configurator.model, configurator.post_capture_kv_active)
    layers = describe.describe_before_the_pool(configurator, gpu)
    plan = decide(layers, gpu, launch, settings, installed_kernels())
    if not rules.everywhere(plan, Fusion.GATHER_KV):
        return 0
    return (config.kv_lora_rank + config.qk_rope_head_dim) * config.dtype.itemsize


def fuse(
    runner: Any, described: describe.Description, settings: Settings, groups: Sequence[Any] = ()
) -> Plan:
    """Hook the described runner with the fusions that prove right on every rank of `groups`."""
    return startup.fuse(
        list(described.layers.values()),
        described.launch,
        Hooks(runner, described),
        changed=described.changed,
        moe=described.moe,
        settings=settings,
        device=describe.device_of(runner),
        log=logger,
        groups=groups,
        may_fuse_nothing=runner.is_draft_worker,  # It may be of another family.
    )


def report(plan: Plan, runner: Any, described: describe.Description, settings: Settings) -> None:
    """Log the plan, and save it if asked to, once for each pipeline stage."""
    if get_parallel().tp_rank != 0:
        return
    if runner.is_draft_worker:
        logger.info("For the draft model, %s", summary(plan))
        return
    logger.log(level(plan), "%s", summary(plan))
    first = next((planned.layer for planned in plan.layers if planned.layer.mla), None)
    if first and (note := rules.advice(first, plan.gpu, plan.launch, described.backend, False)):
        logger.info("mlafuse: %s", note)
    if settings.plan_file:
        names = runner.model_config.hf_config.architectures[0], runner.model_config.quantization
        explanation = Explanation(*names, described.backend, plan, "", ())
        save(explanation, settings.plan_file, get_parallel().pp_group.rank_in_group, logger)
