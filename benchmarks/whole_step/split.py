"""A layer's time, part by part, for each engine of a run."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from whole_step import windowed_parts
from whole_step.cases import Case
from whole_step.parts import Part, assign
from whole_step.periods import Share, SplitError, in_order, typical_layers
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


def _parts(layers: Sequence[Sequence[tuple[Part, Share]]]) -> dict[Part, Cost]:
    costs = {
        part: _cost([[share for owner, share in layer if owner == part] for layer in layers])
        for part in Part
    }
    return {part: cost for part, cost in costs.items() if cost.launches}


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
    return Split(layer=_cost(layers), parts=_parts(assigned), example=assigned[len(assigned) // 2])


def split_windowed_step(step: Sequence[Kernel], *, layers: int) -> dict[str, Split]:
    """Split DeepSeek-V4's layers with an indexer, and those without, by the names of these kinds.

    If no layer is found, the step is shared out evenly among its `layers`.
    """
    shares = in_order(step)
    try:
        found = windowed_parts.split_layers(shares)
    except SplitError as error:
        whole = _cost([shares])
        mean = Cost(time_us=whole.time_us / layers, launches=round(whole.launches / layers))
        example = [(None, share) for share in shares[len(shares) // 2 :][: 2 * mean.launches]]
        return {"mean": Split(layer=mean, refusal=str(error), example=example)}
    kinds = defaultdict(list)
    for layer in found:
        # The two layers that have only a window are too few to move the medians of C128.
        kinds["C4" if any(part == Part.SCORING for part, _ in layer) else "C128"].append(layer)
    return {
        kind: Split(
            layer=_cost([[share for _, share in layer] for layer in alike]),
            parts=_parts(alike),
            example=alike[len(alike) // 2],
        )
        for kind, alike in sorted(kinds.items(), reverse=True)
    }


def split_model(run: Run, model: str, case: Case) -> dict[str, dict[str, Split]]:
    """The split of each launch whose kernels were recorded in this case.

    The keys are the kind of layer, which is empty where all are alike, and the row's name.
    """
    workload = run.models[model]
    splits: dict[str, dict[str, Split]] = defaultdict(dict)
    stock_names: set[str] = set()
    stock_output_launches: set[int] = set()
    for row in run.rows_of(model):
        if not (step := run.kernels.get(row.name, {}).get(case.key)):
            continue
        if workload.windowed:
            for kind, split in split_windowed_step(step, layers=workload.layers).items():
                splits[kind][row.name] = split
            continue
        if not row.plugin:
            stock_names.update(kernel.name for kernel in step)
        split = splits[""][row.name] = split_step(
            step,
            sparse=workload.sparse,
            stock_names=stock_names,
            stock_output_launches=stock_output_launches,
        )
        if not row.plugin and Part.OUTPUT in split.parts:
            stock_output_launches.add(split.parts[Part.OUTPUT].launches)
    return dict(splits)
