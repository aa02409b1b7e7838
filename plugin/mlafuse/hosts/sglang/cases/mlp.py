"""Runs a layer's MLP or MoE block for the proof."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.moe import hash_topk, topk
from torch import Tensor

from mlafuse.hosts.sglang.cases.batch import Batch


@dataclass(frozen=True)
class Blocks:
    """The blocks of one runner."""

    runner: Any

    def block(self, decoder: Any) -> Any:
        """A layer's MLP or MoE block."""
        return decoder.mlp

    def router(self, block: Any) -> tuple[Tensor, Tensor]:
        """The weight and the bias."""
        return block.gate.weight, block.topk.topk_config.correction_bias

    def norm(self, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """As the layer's boundary calls it."""
        with Batch(len(x), self.runner).running([norm]):
            return norm(x, residual)

    def run(self, block: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The unreduced output, and the experts that a capture is given.

        A layer that routes by token id tells only the load recorder.
        """
        captured: list[Tensor] = []
        recorded: list[Tensor] = []
        capturer = SimpleNamespace(
            capture=lambda layer_id, topk_indices: captured.append(topk_indices)
        )
        recorder = SimpleNamespace(
            on_select_experts=lambda topk_ids: recorded.append(topk_ids),
            get_current_pass_count_buffer=lambda: None,
        )
        with Batch(len(x), self.runner).running([block]) as scratch:
            if not hasattr(block, "experts"):
                return block(x), None
            scratch.set(block, reduce_results=False)
            scratch.set(topk, get_global_experts_capturer=lambda: capturer)
            for module in topk, hash_topk, expert_distribution:
                scratch.set(module, get_global_expert_distribution_recorder=lambda: recorder)
            if not block.is_hash:
                scratch.set(block.topk.topk_config, allow_routed_experts_capture=True)
            output = _as_v4_calls_it(block, x) if block.is_deepseek_v4 else block(x)
            return output, next(iter(recorded if block.is_hash else captured), None)


def _as_v4_calls_it(block: Any, x: Tensor) -> Tensor:
    token_ids = torch.arange(1, len(x) + 1, device=x.device) * 7919 % block.config.vocab_size
    return block(x, input_ids_global=token_ids, leave_output_sum=True).get_merged()
