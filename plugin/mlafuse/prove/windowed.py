"""The cases for a layer of DeepSeek-V4, whichever the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

from mlafuse.fusions import Fusion
from mlafuse.fusions.grouped_output import limits as output_limits
from mlafuse.fusions.hyper.limits import HOOK_TOKENS
from mlafuse.fusions.window_attention import limits as attention_limits
from mlafuse.model.layer import Layer
from mlafuse.prove.agreement import tolerance
from mlafuse.prove.proof import Case, Results

_Run = Callable[[Any, Any], Results]  # of a decoder layer and a batch


class Batch(Protocol):
    """A host's made-up batch."""

    @property
    def tokens(self) -> int:
        """How many it has."""

    def cut(self, most: int) -> Self:
        """The same with at most so many tokens."""


class Steps(NamedTuple):
    """How one host runs each part of a layer."""

    boundaries: _Run
    input_projection: _Run | None  # None where that projection is in two parts
    prologue: _Run
    attention: _Run
    output: _Run


def of_layer(
    steps: Steps, decoder: Any, layer: Layer, sizes: Sequence[Batch], *, input_tolerance: float
) -> Iterator[Case]:
    """Each hook by itself, so that one step's rounding hides no fault of another."""
    assert layer.windowed

    def each(step: str, run: _Run, allowed: float, *fusions: Fusion, most: int) -> Iterator[Case]:
        name = f"the {step} of {'draft ' * layer.draft}layer {layer.index}"
        for batch in {min(size.tokens, most): size.cut(most) for size in sizes}.values():
            label = f"{name} with {batch.tokens} tokens"
            yield Case(label, frozenset(fusions), allowed, partial(run, decoder, batch))

    exact, cached = tolerance([]), tolerance([], fp8_cache=True)
    projected = tolerance([layer.windowed.wo_a.quant, layer.windowed.wo_b.quant])
    hyper, quant = Fusion.HYPER_CONNECTION, Fusion.INPUT_NORM_QUANT
    prologue = Fusion.WINDOW_PROJECTIONS, Fusion.Q_NORM_QUANT
    attention, output = Fusion.WINDOW_ATTENTION, Fusion.GROUPED_OUTPUT
    yield from each("hyper-connections", steps.boundaries, exact, hyper, quant, most=HOOK_TOKENS)
    if project := steps.input_projection:
        yield from each("input norm", project, input_tolerance, quant, most=HOOK_TOKENS)
    yield from each("prologue", steps.prologue, cached, *prologue, most=sizes[-1].tokens)
    yield from each(
        "attention", steps.attention, exact, attention, most=attention_limits.MAX_TOKENS
    )
    yield from each("output", steps.output, projected, output, most=output_limits.MAX_TOKENS)
