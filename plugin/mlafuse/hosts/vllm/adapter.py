"""Once a worker has loaded its model: describe it, then decide, prove and apply."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

from mlafuse.hosts import patching
from mlafuse.hosts.vllm import describe
from mlafuse.hosts.vllm.blocks import linears
from mlafuse.hosts.vllm.hooks import Hooks
from mlafuse.hosts.vllm.passes import compilation
from mlafuse.plan import Plan
from mlafuse.plan.report import Explanation, level, save, summary
from mlafuse.prove import startup
from mlafuse.settings import Settings

_LOG = logging.getLogger("vllm.mlafuse")


def prepare(
    model: torch.nn.Module, draft: torch.nn.Module | None, config: Any
) -> describe.Description:
    """Describe a loaded model and its speculative draft. What they compute stays as it is."""
    patching.install([compilation.PATCH])
    for loaded in filter(None, (model, draft)):
        linears.drop_stale_shortcuts(loaded)
    return describe.describe(model, draft, config)


def fuse(
    described: describe.Description,
    config: Any,
    device: torch.device,
    settings: Settings,
    groups: Sequence[Any] = (),
) -> Plan:
    """Hook the described model with the fusions that prove right on every rank of `groups`."""
    return startup.fuse(
        list(described.layers.values()),
        described.launch,
        Hooks(described, config, device, settings),
        changed=described.changed,
        moe=described.moe,
        settings=settings,
        device=device,
        log=_LOG,
        groups=groups,
    )


def report(plan: Plan, described: describe.Description, config: Any, settings: Settings) -> None:
    """Log the plan, and save it if asked to, once for each pipeline stage."""
    if get_tp_group().is_first_rank:
        _LOG.log(level(plan), "%s", summary(plan))
        if settings.plan_file:
            names = config.model_config.architecture, config.model_config.quantization
            explanation = Explanation(*names, described.attention_backend, plan, "", ())
            save(explanation, settings.plan_file, get_pp_group().rank_in_group, _LOG)
