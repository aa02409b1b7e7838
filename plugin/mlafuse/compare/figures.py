"""From both servers' answers to distances, times and a verdict."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlafuse.compare.server import Answer, Step

# Two samples of the same rounding noise differ. Correct kernels have measured up to 1.53 times
# the noise, and planted faults at least 4.
NOISE_FACTOR = 2.0
# The distances between neighbouring 16-bit numbers, at the sizes that logits have.
_SPACINGS = [2.0**-exponent for exponent in range(2, 11)]
_FLOAT32_ERROR = 2e-5
Answers = Sequence[Answer]  # one for each prompt


@dataclass(frozen=True)
class Times:
    """Medians over the prompts, as the client sees them."""

    first_token_ms: float
    per_token_ms: float


@dataclass(frozen=True)
class Batch:
    """What was found at one batch size. Distances are in nats."""

    size: int
    compared_tokens: int
    difference: float  # fused from stock
    noise: float | None  # stock from stock with one prompt at a time
    stock: Times
    fused: Times


@dataclass(frozen=True)
class Comparison:
    """`difference` and `noise` are the largest at any batch size."""

    agree: bool
    difference: float
    noise: float
    resolution: float  # of stock's logits
    limit: float
    batches: tuple[Batch, ...]


def compare(
    *, stock: Mapping[int, Answers], fused: Mapping[int, Answers], tolerance: float
) -> Comparison:
    """Each server's answers are by batch size, and size 1 is among them."""
    batches = []
    for size in stock:
        differences = list(_distances(stock[size], fused[size]))
        batch = Batch(
            size=size,
            compared_tokens=len(differences),
            difference=statistics.fmean(differences),
            noise=statistics.fmean(_distances(stock[1], stock[size])) if size > 1 else None,
            stock=_times(stock[size]),
            fused=_times(fused[size]),
        )
        batches.append(batch)
    difference = max(batch.difference for batch in batches)
    noise = max(batch.noise or 0.0 for batch in batches)
    # Stock may give the same bits at every size, and another order of summation still moves a
    # logit to its neighbour.
    resolution = statistics.median_low(_spacing(step) for reply in stock[1] for step in reply.steps)
    limit = max(NOISE_FACTOR * noise, resolution, tolerance)
    return Comparison(
        agree=difference <= limit,
        difference=difference,
        noise=noise,
        resolution=resolution,
        limit=limit,
        batches=tuple(batches),
    )


def _distances(left: Answers, right: Answers) -> Iterator[float]:
    """One for each step until a pair picks different tokens, after which their inputs differ."""
    for one, other in zip(left, right, strict=True):
        for step, other_step in zip(one.steps, other.steps, strict=False):
            yield statistics.fmean([*_gaps(step, other_step), *_gaps(other_step, step)])
            if step.token != other_step.token:
                break


def _gaps(step: Step, other: Step) -> Iterator[float]:
    """A token that `other` does not list is at most as likely there as the last that it does."""
    last = min(other.top.values())
    for token, value in step.top.items():
        yield abs(value - other.top.get(token, min(value, last)))


def _spacing(step: Step) -> float:
    """The grid on which the step's logits lie, or 0. Their gaps are the log-probabilities'."""
    gaps = {value - step.top[step.token] for value in step.top.values()} - {0}
    for spacing in _SPACINGS if gaps else ():
        if all(abs(math.remainder(gap, spacing)) < _FLOAT32_ERROR for gap in gaps):
            return spacing
    return 0.0


def _times(answers: Answers) -> Times:
    arrivals = [answer.arrivals_s for answer in answers]
    gaps = [(times[-1] - times[0]) / (len(times) - 1) for times in arrivals]
    return Times(
        first_token_ms=1000 * statistics.median(times[0] for times in arrivals),
        per_token_ms=1000 * statistics.median(gaps),
    )
