"""`hyper_connection`: DeepSeek-V4's boundary between two sublayers, in one launch."""

from mlafuse.fusions.hyper import limits
from mlafuse.model.layer import Attention, Layer
from mlafuse.model.obstacles import Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.spec import Context, Spec, nothing, unless
from mlafuse.settings import Backend


def _guard(layer: Layer, context: Context) -> Decision:
    if not layer.hyper:
        return Decision(False, "the layer has no hyper-connections")
    against = limits.refusal(
        architecture=context.gpu.architecture,
        dtype=layer.dtype,
        streams=layer.hyper.streams,
        hidden=layer.hidden_size,
    )
    if (iterations := layer.hyper.sinkhorn_iterations) < 1:
        against = against or f"the fused Sinkhorn needs an iteration or more, got {iterations}"
    if context.backend == Backend.TRITON:
        against = against or "only the native kernels include the hyper-connection"
    return unless(against, f"batches of up to {limits.HOOK_TOKENS} tokens")


HYPER_CONNECTION = Spec(
    name="hyper_connection",
    folder="hyper",
    traits=frozenset({Trait.STREAMS_WEIGHTS, Trait.REORDERS_SUMS}),
    only_in=Attention.WINDOWED,
    by_pattern=False,
    has_run=True,
    guard=_guard,
    needs=nothing,
)
