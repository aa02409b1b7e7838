"""Fusions that are off by default. A figure that owes anything to one is not the product's."""

from collections.abc import Iterable

from mlafuse.fusions import Fusion
from whole_step.driver import Job


def off_by_default(fusions: Iterable[str]) -> list[str]:
    """Those of these fusions that a user does not get today, without MLAFUSE_PREVIEW."""
    usual = {fusion.spec.name for fusion in Fusion if fusion.spec.has_run}
    return [fusion for fusion in fusions if fusion not in usual]


def asked_for(job: Job) -> list[str]:
    """What MLAFUSE_PREVIEW names for this engine. Each fusion's guard says where it applies."""
    wanted = job.launch.plugin and job.rank.previews
    return off_by_default(fusion.spec.name for fusion in Fusion) if wanted else []
