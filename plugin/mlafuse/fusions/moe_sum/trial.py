"""How `moe_sum` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

from torch import Tensor

from mlafuse.fusions.moe_sum import spec
from mlafuse.fusions.moe_sum.op import OP, moe_sum
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_TOKENS = 5


def try_moe_sum(scratch: Scratch, top_k: int, width: int) -> list[Tensor]:
    """With a shared expert and a scale, and with neither."""
    routed, shared = scratch.random(_TOKENS, top_k, width), scratch.random(_TOKENS, width)
    return [scratch.read(moe_sum(routed, shared, routed_scale=2.5)), scratch.read(moe_sum(routed))]


def _trial(dtype: str, top_k: int, width: int) -> Trial:
    return Trial(OP, dtype, try_moe_sum, (top_k, width), tolerance=0, one_pass=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    yield _trial("bfloat16", 8, 7168)
    yield _trial("float16", 9, 2560)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    layer, routing = planned.layer, planned.layer.mlp and planned.layer.mlp.routing
    if routing and planned.has(spec.MOE_SUM.name):
        yield spec.MOE_SUM.name, _trial(layer.dtype, routing.top_k, layer.hidden_size)
