"""What the guards are told: by an adapter about built layers, or by a prediction from files."""

from dataclasses import dataclass
from enum import StrEnum

from mlafuse.formats import Activation, CacheLayout, MlaShape, Quant
from mlafuse.hardware import GPUS
from mlafuse.settings import Fusion

PLAIN_GEMM = "the 16-bit GEMM"
AROUND_ATTENTION = frozenset({Fusion.ROPE_STORE, Fusion.DECODE_QUERY})


@dataclass(frozen=True)
class Obstacle:
    """Something about the host or a layer that rules fusions out."""

    reason: str
    fusions: frozenset[Fusion] = frozenset(Fusion)


def only(fusion: Fusion, reason: str) -> Obstacle:
    """An obstacle to one fusion."""
    return Obstacle(reason, frozenset({fusion}))


@dataclass(frozen=True)
class Projection:
    """A linear layer that reads a norm's output."""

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
    """A KV cache's row layout: a CacheLayout, or the host's name for one that we do not write."""

    layout: CacheLayout | str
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


@dataclass(frozen=True)
class Layer:
    """One decoder layer. `inputs` holds every projection that reads its input norm.

    One hook does the fusions in `bundle` together, and the layer's others rest on that hook,
    except for those in `apart`.
    """

    index: int
    hidden_size: int
    dtype: str
    inputs: tuple[Projection, ...]
    mla: Mla | None = None
    draft: bool = False
    obstacles: tuple[Obstacle, ...] = ()
    bundle: frozenset[Fusion] = frozenset()
    apart: frozenset[Fusion] = frozenset()


class Pattern(StrEnum):
    """The quantisers that the FX pass fuses with the norm before them."""

    STATIC = "static"
    TOKEN = "token"
    GROUP = "group"
    PACKED = "packed"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"


@dataclass(frozen=True)
class Launch:
    """The host and how it was started.

    `compiled` says that FX passes see the model, and `quantisers` which patterns' ops exist in
    this build of the host. `pooled` says that all layers read and write their cache through one
    pool, which is where `store_kv` and `gather_kv` go in. `left_to_aiter` holds the fusions whose
    steps AITER fuses already. `readable_gemms` leave their weights as `decode_prologue` reads them.
    """

    host: str
    compiled: bool = False
    quantisers: frozenset[Pattern] = frozenset(Pattern)
    obstacles: tuple[Obstacle, ...] = ()
    pooled: bool = False
    left_to_aiter: frozenset[Fusion] = frozenset()
    readable_gemms: tuple[str, ...] = ()
    version: str | None = None  # of the installed host; a prediction has none


@dataclass(frozen=True)
class Kernels:
    """What can run. The defaults are a native library built for every known GPU, and Triton."""

    architectures: frozenset[str] = frozenset(GPUS)
    quants: frozenset[Quant] = frozenset(Quant) - {Quant.NONE, Quant.FP8_TENSOR, Quant.OTHER}
    failure: str | None = None  # why the library is absent or cannot be trusted
    triton_failure: str | None = None  # the same for Triton
