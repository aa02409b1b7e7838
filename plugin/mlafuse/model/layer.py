"""A decoder layer as blocks: an input norm with its readers, attention, and an MLP or experts.

An adapter describes a built layer in these values, and `explain` predicts them from files.
"""

from dataclasses import dataclass
from enum import StrEnum

from mlafuse.formats import Activation, CacheLayout, MlaShape, PageLayout, Quant, WindowedShape
from mlafuse.formats.moe import Routing
from mlafuse.model.obstacles import Need, Obstacle

PLAIN_GEMM = "the 16-bit GEMM"


class Attention(StrEnum):
    """The kinds of attention that have fusions of their own."""

    MLA = "MLA"
    WINDOWED = "DeepSeek-V4 attention"


@dataclass(frozen=True)
class Projection:
    """A linear layer, or those of all the routed experts."""

    name: str
    quant: Quant = Quant.NONE  # what the checkpoint, after online quantisation, gives it
    gemm: str = PLAIN_GEMM  # the kernel that the host chose, for messages
    accepts: Activation | None = None  # the one quantised form which that kernel takes from us
    known: bool = True  # whether mlafuse has heard of that kernel

    @property
    def form(self) -> Activation:
        """The input that we can give it."""
        return self.accepts or Activation(Quant.NONE)


@dataclass(frozen=True)
class Cache:
    """A KV cache's row layout: one of ours, or the host's name for one that we do not write."""

    layout: CacheLayout | PageLayout | str
    reason: str


@dataclass(frozen=True)
class Indexer:
    """What picks the tokens that sparse attention reads. `wq_b` reads the q norm."""

    num_heads: int
    head_dim: int
    wq_b: Projection


@dataclass(frozen=True)
class Mla:
    """The attention behind a layer's input projection."""

    shape: MlaShape
    cache: Cache
    q_b_proj: Projection | None = None
    indexer: Indexer | None = None
    o_proj: Projection | None = None
    sparse: bool = False  # whether it attends to a selection, its own or an earlier layer's

    @property
    def selects(self) -> bool:
        """Whether the layer picks the tokens that sparse attention reads."""
        return self.indexer is not None


@dataclass(frozen=True)
class Windowed:
    """DeepSeek-V4's attention. The layer's `inputs` make its latents, and then `side_widths`."""

    shape: WindowedShape
    cache: Cache
    wq_b: Projection
    wo_a: Projection
    wo_b: Projection
    # The outputs of the compressor, the indexer's compressor and its head weights, where present.
    side_widths: tuple[int, ...] = ()
    indexer: Indexer | None = None
    selected: int = 0  # the most pooled rows that the indexer picks


@dataclass(frozen=True)
class HyperConnections:
    """A residual of several streams, mixed around attention and around the experts."""

    streams: int
    sinkhorn_iterations: int


@dataclass(frozen=True)
class Mlp:
    """What follows the post-attention norm: a dense MLP, or experts of which each is this wide."""

    width: int  # on this rank
    projections: tuple[Projection, ...]
    experts: int = 0
    routing: Routing | None = None  # None if the experts are chosen in some other way
    swiglu_limit: float | None = None  # at which the gate and the up projection are clamped
    by_token_id: bool = False  # whether a table names each token's experts, which it only scores

    @property
    def shared(self) -> tuple[Projection, ...]:
        """The two projections of a shared expert that is apart from the routed ones."""
        return self.projections[1:] if self.experts else ()


@dataclass(frozen=True)
class Layer:
    """One decoder layer. `inputs` holds every projection that reads its input norm."""

    index: int
    hidden_size: int
    dtype: str
    inputs: tuple[Projection, ...]
    mla: Mla | None = None
    draft: bool = False
    obstacles: tuple[Obstacle, ...] = ()
    needs: tuple[Need, ...] = ()
    mlp: Mlp | None = None  # None if it is of a class that the host's adapter does not hook
    windowed: Windowed | None = None
    hyper: HyperConnections | None = None

    @property
    def attention(self) -> Attention | None:
        """None for any other kind."""
        return Attention.MLA if self.mla else Attention.WINDOWED if self.windowed else None

    @property
    def query_readers(self) -> tuple[Projection, ...]:
        """The projections that read the q norm, attention's own first."""
        block = self.mla or self.windowed
        own = self.mla.q_b_proj if self.mla else self.windowed and self.windowed.wq_b
        if not (block and own):
            return ()
        return (own, block.indexer.wq_b) if block.indexer else (own,)

    @property
    def q_lora_rank(self) -> int:
        """The width of that norm, or 0."""
        block = self.mla or self.windowed
        return (block.shape.q_lora_rank or 0) if block else 0
