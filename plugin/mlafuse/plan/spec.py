"""What a fusion declares about itself, and what its guard is told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlafuse.formats import Quant
from mlafuse.hardware import Gpu
from mlafuse.model.layer import PLAIN_GEMM, Attention, Layer, Projection
from mlafuse.model.obstacles import EVERY_FUSION, Obstacle, Trait
from mlafuse.plan.decisions import Decision
from mlafuse.plan.facts import Kernels, Launch
from mlafuse.settings import Backend, Settings


@dataclass(frozen=True)
class Context:
    """What holds for every layer. `backend` is None when no kernels can run."""

    gpu: Gpu
    launch: Launch
    kernels: Kernels
    backend: Backend | None

    def quant_refusal(self, quant: Quant) -> str | None:
        """Why no kernel of ours can hand a GEMM input in this format."""
        if not self.gpu.multiplies(quant):
            return f"{self.gpu.architecture} has no GEMM for {quant} input"
        if quant not in self.kernels.quants:
            return f"mlafuse has no norm kernel that emits {quant}"
        return None

    def reading_refusal(self, projection: Projection) -> str | None:
        """Why no kernel of ours can multiply by this linear layer's weights as they lie."""
        readable = projection.accepts and projection.gemm in self.launch.readable_gemms
        if projection.gemm == PLAIN_GEMM or readable:
            return None
        return f"mlafuse does not read the weights of {projection.gemm}"


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A fusion. No field has a default, so that a new fusion has to settle each."""

    name: str  # in logs, plans and MLAFUSE_DISABLE
    folder: str  # under mlafuse/fusions
    traits: frozenset[Trait]
    only_in: Attention | None  # If given, its guard is only asked about such layers.
    by_pattern: bool  # The FX patterns may also do it, in any layer of a compiled model.
    has_run: bool  # on any GPU. Until then it is off, but for MLAFUSE_PREVIEW.
    guard: Callable[[Layer, Context], Decision]  # whether our kernels fit the layer
    needs: Callable[[Layer], Sequence[str]]  # the fusions without which it cannot be had

    def is_offered(self, settings: Settings) -> bool:
        """Whether its kernels may be launched at all."""
        return self.has_run or self.name in settings.preview

    def objection(self, obstacles: Sequence[Obstacle]) -> str | None:
        """The reason of the first obstacle that rules this fusion out."""
        names = EVERY_FUSION | {self.name}
        for obstacle in obstacles:
            if names & obstacle.fusions or self.traits & obstacle.traits:
                return obstacle.reason
        return None


def nothing(layer: Layer) -> Sequence[str]:
    """The needs of a fusion that stands alone."""
    return ()


def unless(refusal: str | None, otherwise: str) -> Decision:
    """Off if there is a refusal, and on for the reason `otherwise` if there is none."""
    return Decision(enabled=not refusal, reason=refusal or otherwise)
