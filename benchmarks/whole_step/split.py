"""A layer's time, part by part, for each engine of a run."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from whole_step.cases import Case
from whole_step.parts import Part, assign
from whole_step.periods import Share, SplitError, typical_layers
from whole_step.results import Run
from whole_step.traces import Kernel


class Cost(NamedTuple):
    """Medians over the layers."""

    time_us: float
    launches: int


@dataclass(frozen=True)
class Split:
    """Without `parts`, `refusal` says why. The whole layer is often known even then."""

    layer: Cost | None = None
    parts: dict[Part, Cost] = field(default_factory=dict)
    refusal: str = ""
    # One layer's kernels, for a reader to check the split against.
    example: Sequence[tuple[Part | None, Share]] = ()


def _cost(samples: Sequence[Sequence[Share]]) -> Cost:
    return Cost(
        time_us=statistics.median(sum(share.added_us for share in layer) for layer in samples),
        launches=statistics.median_low(map(len, samples)),
    )


def split_step(
    step: Sequence[Kernel],
    *,
    sparse: bool,
    stock_names: Collection[str],
    stock_output_launches: Collection[int] = (),
) -> Split:
    """Split the commonest layer of a step. See `parts.assign` for the arguments."""
    try:
        layers = typical_layers(step)
    except SplitError as error:
        return Split(refusal=str(error))
    assigned, refusals = [], []
    for layer in layers:
        try:
            parts = assign(
                [share.name for share in layer],
                sparse=sparse,
                stock_names=stock_names,
                stock_output_launches=stock_output_launches,
            )
            assigned.append(list(zip(parts, layer, strict=True)))
        except SplitError as error:
            refusals.append(str(error))
    if len(refusals) >= len(assigned):
        example = [(None, share) for share in layers[len(layers) // 2]]
        return Split(layer=_cost(layers), refusal=statistics.mode(refusals), example=example)
    costs = {
        part: _cost([[share for owner, share in layer if owner == part] for layer in assigned])
        for part in Part
    }
    return Split(
        layer=_cost(layers),
        parts={part: cost for part, cost in costs.items() if cost.launches},
        example=assigned[len(assigned) // 2],
    )


def split_model(run: Run, model: str, case: Case) -> dict[str, Split]:
    """The split of each launch whose kernels were recorded in this case, by the row's name."""
    splits: dict[str, Split] = {}
    stock_names: set[str] = set()
    stock_output_launches: set[int] = set()
    for row in run.rows_of(model):
        if not (step := run.kernels.get(row.name, {}).get(case.key)):
            continue
        if not row.plugin:
            stock_names.update(kernel.name for kernel in step)
        split = splits[row.name] = split_step(
            step,
            sparse=run.models[model].sparse,
            stock_names=stock_names,
            stock_output_launches=stock_output_launches,
        )
        if not row.plugin and Part.OUTPUT in split.parts:
            stock_output_launches.add(split.parts[Part.OUTPUT].launches)
    return splits
