"""Runs a layer's MLP or MoE block for the proof."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers.moe import topk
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
        """The unreduced output, and the experts that a capture is given."""
        chosen: list[Tensor] = []
        capturer = SimpleNamespace(
            capture=lambda layer_id, topk_indices: chosen.append(topk_indices)
        )
        recorder = SimpleNamespace(
            on_select_experts=lambda topk_ids: None, get_current_pass_count_buffer=lambda: None
        )
        with Batch(len(x), self.runner).running([block]) as scratch:
            if hasattr(block, "experts"):
                scratch.set(block, reduce_results=False)
                scratch.set(block.topk.topk_config, allow_routed_experts_capture=True)
                scratch.set(
                    topk,
                    get_global_experts_capturer=lambda: capturer,
                    get_global_expert_distribution_recorder=lambda: recorder,
                )
            return block(x), next(iter(chosen), None)
