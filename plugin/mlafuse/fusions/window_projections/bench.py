"""What `mlafuse bench` times of `input_projections` and `window_query`."""

from typing import Any

import torch

from mlafuse.fusions.window_projections import limits, op, trial
from mlafuse.fusions.window_projections.spec import WINDOW_PROJECTIONS
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.workload import PAGE, Contender, Inputs, Workload

_PADDED_HEADS = 64  # The hosts' attention takes a multiple of this.


def timed(work: Workload) -> list[str]:
    """The methods of Steps that this layer has a use for."""
    steps = ["input_projections", "window_query", "window_prologue"]
    return steps if WINDOW_PROJECTIONS.name in work.planned else []


def arguments_of(given: Inputs) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of both ops for one batch. They are made in the first call."""
    if WINDOW_PROJECTIONS.name not in given.made:
        work, layer = given.work, given.work.layer
        assert layer and layer.windowed
        block, hidden = layer.windowed, layer.hidden_size
        shape, scratch = block.shape, Scratch(work.device, torch.bfloat16, work.fp8)
        rows = shape.q_lora_rank + shape.head_dim
        inputs = trial.input_weights(scratch, hidden=hidden, rows=rows, sides=block.side_widths)
        inputs["x"] = scratch.random(given.tokens, hidden)
        query = trial.query_arguments(
            scratch,
            tokens=given.tokens,
            q_latent=shape.q_lora_rank,
            heads=shape.num_heads,
            index_heads=block.indexer.num_heads if block.indexer else 0,
            block_size=PAGE,
        )
        query["padded_heads"] = -(-shape.num_heads // _PADDED_HEADS) * _PADDED_HEADS
        given.made[WINDOW_PROJECTIONS.name] = inputs, query
    made: tuple[dict[str, Any], dict[str, Any]] = given.made[WINDOW_PROJECTIONS.name]
    return made


class Steps(Contender):
    """A peer fills in the kernels that it has."""

    def input_projections(self, given: Inputs) -> object:
        """Every projection of the layer's input."""
        raise NotImplementedError

    def window_query(self, given: Inputs) -> object:
        """From the latents to the query, the window's cache and the indexer's query."""
        raise NotImplementedError

    def window_prologue(self, given: Inputs) -> object:
        """Both, one after the other."""
        raise NotImplementedError


def _within_limits(given: Inputs) -> tuple[dict[str, Any], dict[str, Any]]:
    if given.tokens > limits.MAX_TOKENS:
        raise NotImplementedError
    return arguments_of(given)


class Ours(Steps):
    """mlafuse."""

    def input_projections(self, given: Inputs) -> object:
        return op.input_projections(**_within_limits(given)[0])

    def window_query(self, given: Inputs) -> object:
        return op.window_query(**_within_limits(given)[1])

    def window_prologue(self, given: Inputs) -> object:
        inputs, query = _within_limits(given)
        latents, *scores, index_weights = op.input_projections(**inputs, overlap_next=True)
        made: dict[str, Any] = {"latents": latents, "index_weights": index_weights}
        return scores, op.window_query(**query | made, settled=True)
