"""Runs a layer's MLP or MoE block for the proof."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from mlafuse.hosts.vllm.blocks.mlp import block_of
from mlafuse.hosts.vllm.cases.batch import Batch


@dataclass(frozen=True)
class Blocks:
    """The blocks of the engine that has `config`."""

    config: Any

    def block(self, decoder: Any) -> Any:
        """A layer's MLP or MoE block."""
        return block_of(decoder)

    def router(self, block: Any) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""
        return block.gate.weight, block.experts.router.e_score_correction_bias

    def norm(self, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Uncompiled, its hook launches what the FX pass would put in a graph."""
        with Batch(len(x), self.config, x.device).running([norm]):
            return norm(x, residual)

    def run(self, block: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The unreduced output, and the experts that a capture is given."""
        chosen: list[Tensor] = []
        with Batch(len(x), self.config, x.device).running([block]) as scratch:
            if runner := getattr(block, "experts", None):
                # With this list, an op would take the first layer for its own.
                scratch.set(get_forward_context(), all_moe_layers=None)
                scratch.set(runner.moe_config, skip_final_all_reduce=True)
                scratch.set(runner.router, capture_fn=chosen.append, _routing_replay_out=None)
            else:
                scratch.set(block.down_proj, reduce_results=False)
            inputs = [x]
            if runner and runner.moe_config.has_hash_routing:
                scattered = torch.arange(1, len(x) + 1, device=x.device) * 7919
                inputs.append((scattered % len(block.gate.tid2eid)).int())
            return block(*inputs), next(iter(chosen), None)
