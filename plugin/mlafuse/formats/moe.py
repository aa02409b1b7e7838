"""The shapes of an MLP or MoE block, and where `moe_block` and `mlp` have kernels."""

import math
from enum import StrEnum
from typing import NamedTuple

ARCHITECTURE = "sm90"
MAX_TOKENS, MAX_4BIT_TOKENS = 64, 32
TILE_TOKENS = 8  # that share one pass over an expert's weights
ROUTER_SPLITS = 4  # A logit is the sum of this many parts.
BLOCK = 128  # rows, and columns, of block-FP8 weights that share a scale

# These are also in csrc/common/shapes.cuh.
_HIDDEN_SIZES = (7168, 6144, 2048)
_MAX_TOP_K = _MAX_GROUPS = 8
_MAX_EXPERT_WIDTH = 1024  # The scales of a batch's experts must fit shared memory.
_MAX_DENSE_WIDTH = 32768


class Scoring(StrEnum):
    """What turns a logit into a score, by the hosts' names."""

    SIGMOID = "sigmoid"
    SQRT_SOFTPLUS = "sqrtsoftplus"


class Routing(NamedTuple):
    """How a token chooses `top_k` experts, by the scores of their logits plus a bias.

    It chooses within its best `top_groups` of `groups`, each judged by the sum of its best two.
    An expert's output counts by its score without the bias, times `scale`. With `renormalise` the
    chosen scores first sum to 1. With `round_logits` the logits are rounded to the model's dtype.
    """

    top_k: int
    groups: int = 1
    top_groups: int = 1
    renormalise: bool = True
    scale: float = 1.0
    round_logits: bool = False
    scoring: Scoring = Scoring.SIGMOID

    def fault(self, experts: int) -> str | None:
        """Why this is no way to choose among so many experts."""
        if not 1 <= self.top_groups <= self.groups:
            return f"top_groups must be from 1 to groups, {self.groups}, got {self.top_groups}"
        if experts % self.groups or (self.groups > 1 and experts < 2 * self.groups):
            return f"{experts} experts do not make {self.groups} equal groups of two or more"
        if not math.isfinite(self.scale):
            return f"scale must be finite, got {self.scale}"
        allowed = experts // self.groups * self.top_groups
        if not 1 <= self.top_k <= allowed:
            return f"top_k must be from 1 to {allowed}, got {self.top_k}"
        return None


def kernel_refusal(*, architecture: str, dtype: str, hidden: int, width: int) -> str | None:
    """Why there is no kernel for a dense MLP. `width` is this rank's intermediate size."""
    if architecture != ARCHITECTURE:
        return f"the fused MLP and experts exist for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused MLP and experts need bfloat16, got {dtype}"
    if hidden not in _HIDDEN_SIZES:
        sizes = " or ".join(map(str, _HIDDEN_SIZES))
        return f"the fused MLP and experts need a hidden size of {sizes}, got {hidden}"
    if width % BLOCK or not 0 < width <= _MAX_DENSE_WIDTH:
        return (
            f"the fused MLP and experts need a width a rank that is a multiple of {BLOCK}, "
            f"up to {_MAX_DENSE_WIDTH}, got {width}"
        )
    return None


def routing_refusal(routing: Routing, *, experts: int, width: int) -> str | None:
    """Why no kernel routes like this. A lane of a warp holds 8 experts, or 12, of one group."""
    per_lane = 8 if experts <= 256 else 12
    if not 0 < experts <= 384 or experts % 8 or experts % per_lane:
        return f"the fused experts must be a multiple of 8 to 256, or of 24 to 384, got {experts}"
    sizes = [per_lane << shift for shift in range(5)]
    if routing.groups > _MAX_GROUPS or (
        routing.groups > 1 and experts // routing.groups not in sizes
    ):
        return (
            f"the fused experts take up to {_MAX_GROUPS} groups of {' or '.join(map(str, sizes))}, "
            f"got {routing.groups} of {experts // routing.groups}"
        )
    if routing.groups > 1 and routing.scoring != Scoring.SIGMOID:
        return f"the fused experts have no groups with {routing.scoring} scores"
    if routing.top_k > _MAX_TOP_K:
        return f"the fused experts take a top-k of up to {_MAX_TOP_K}, got {routing.top_k}"
    if width > _MAX_EXPERT_WIDTH:
        return f"the fused experts are up to {_MAX_EXPERT_WIDTH} wide a rank, got {width}"
    return None
