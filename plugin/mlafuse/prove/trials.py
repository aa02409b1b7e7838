"""Collects the fusions' trials.

Each folder's `trial.py` has `every_kernel(gpu)`, and `of_layer(plan, layer)`, which gives a trial
of each kernel that a layer can launch, beside a fusion that launches it.
"""

from collections import defaultdict
from collections.abc import Iterator

from mlafuse.fusions import Fusion, modules
from mlafuse.hardware import Gpu
from mlafuse.plan import Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.trial import Trial
from mlafuse.settings import Backend, Settings


def every_kernel(
    gpu: Gpu,
    backend: Backend,
    settings: Settings = Settings(),  # noqa: B008  Frozen.
) -> Iterator[Trial]:
    """Trials of every op that `backend` has kernels for and `settings` allow, in every format."""
    offered = [fusion for fusion in Fusion if fusion.spec.is_offered(settings)]
    for module in modules("trial", offered):
        for trial in module.every_kernel(gpu):
            if backend != Backend.TRITON or trial.op.triton:
                yield trial


def of_plan(plan: Plan) -> dict[Trial, set[str]]:
    """The trials for `plan`, with the fusions that rest on each. They compile all of Triton's."""
    trials, folders = defaultdict(set), modules("trial")
    for layer in plan.layers:
        for module in folders if layer.layer.dtype in DTYPES else ():
            for fusion, trial in module.of_layer(plan, layer):
                trials[trial].add(fusion)
    return trials
