"""The package's own record of the headline figures, which the verdict quotes."""

import json
from dataclasses import asdict

from mlafuse.hardware import by_name
from mlafuse.plan.measured import WholeStep
from whole_step import ratios
from whole_step.launches import HEADLINE, HOSTS
from whole_step.results import Run

FILE = "plugin/mlafuse/plan/whole_steps.json"
_HOST_NAMES = {host.title: name for name, host in HOSTS.items()}


def render(runs: list[Run]) -> str:
    """What FILE should hold, given the recorded runs."""
    # The verdict gives its figures by tokens, and with a draft model a request has several.
    plain = [
        line for line in ratios.headlines(runs) if not line.run.models[line.model].draft_tokens
    ]
    steps = [asdict(_step(line)) for line in plain if line.ratios]
    return json.dumps(steps, indent=1) + "\n"


def _step(line: ratios.Headline) -> WholeStep:
    run, workload = line.run, line.run.models[line.model]
    row = next(row for row in run.rows_of(line.model) if row.launch == HEADLINE)
    return WholeStep(
        title=f"{workload.title} in {run.host} {run.host_version} on {run.gpu}",
        host=_HOST_NAMES[run.host],
        architecture=by_name(run.gpu).architecture,
        sparse=workload.sparse,
        windowed=workload.windowed,
        world_size=workload.world_size,
        fusions=[fusion for fusion, layers in row.fused_layers.items() if layers],
        ratios={case: round(ratio, 2) for case, ratio in line.ratios.items()},
    )
