"""Collects the fusions' trials.

Each folder's `trial.py` has `every_kernel(gpu)`, and `of_layer(plan, layer)`, which gives a trial
of each kernel that a layer can launch, beside a fusion that launches it.
"""

from collections import defaultdict
from collections.abc import Iterator

from mlafuse.fusions import modules
from mlafuse.hardware import Gpu
from mlafuse.plan import Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.trial import Trial
from mlafuse.settings import Backend


def every_kernel(gpu: Gpu, backend: Backend) -> Iterator[Trial]:
    """Trials of every op that `backend` has kernels for, in every format."""
    for module in modules("trial"):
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
