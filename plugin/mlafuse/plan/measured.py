"""What has been run and timed on real GPUs. benchmarks/report.py writes the file of timings."""

import json
from dataclasses import dataclass
from pathlib import Path

from mlafuse.plan.decisions import Plan

# By architecture, the GPUs on which the kernels have run.
RUN_ON = {"sm90": "H100, H200"}
FILE = Path(__file__).with_name("whole_steps.json")


@dataclass(frozen=True, kw_only=True)
class WholeStep:
    """A benchmarked launch. `ratios` has, by case, the best stock time over that with mlafuse."""

    title: str  # the model, the host and the GPU
    host: str
    architecture: str
    sparse: bool
    windowed: bool  # as DeepSeek-V4 is
    world_size: int
    fusions: list[str]
    ratios: dict[str, float]


def nearest(plan: Plan) -> WholeStep | None:
    """Of those in the plan's host, on its architecture and of its kind, the one most like it."""
    latent = [layer.layer.mla for layer in plan.layers if layer.layer.mla]
    windowed = any(layer.layer.windowed for layer in plan.layers)
    if not (latent or windowed):
        return None
    sparse = any(mla.selects for mla in latent)
    steps = (WholeStep(**entry) for entry in json.loads(FILE.read_text()))
    kind = plan.launch.host, plan.gpu.architecture, windowed
    return min(
        (step for step in steps if (step.host, step.architecture, step.windowed) == kind),
        key=lambda step: (step.sparse != sparse, len(plan.enabled ^ set(step.fusions))),
        default=None,
    )
