"""The `store_kv` op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, Ownership
from mlafuse.fusions.rope_store import launch, reference
from mlafuse.fusions.rope_store.call import RopeStore, check_rope_store, store_of
from mlafuse.runtime import arguments, backends, registry
from mlafuse.runtime.arguments import EVERY_SLOT, layout_name
from mlafuse.runtime.op import Op

# A store alone is `rope_store` without its other parts, so it has that op's kernels.
OP = Op(
    name="store_kv",
    entry="rope_store",
    reference=reference.rope_store,
    launch=launch.rope_store,
    triton="mlafuse.fusions.rope_store.triton",
)


def store_kv(
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor,
    layout: CacheLayout | str,
    scale: Tensor | float | None = None,
    *,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = EVERY_SLOT,
) -> None:
    """Write token i's `latent` and `rope` to slot `slots[i]` of `cache` [blocks, block_size, row].

    Slots outside the cache are skipped, as are rows past the end of `slots`. Only the fp8 layout
    divides by `scale`. With `ue8m0`, fp8_ds_mla's scales are powers of two; with `fast_math` they
    are computed as SGLang does. Slots that `ownership` does not give this cache are skipped too.
    """
    arguments.tensors(cache=cache, slots=slots, latent=latent, rope=rope)
    arguments.flags(ue8m0=ue8m0, fast_math=fast_math)
    name, scale = layout_name(layout), arguments.scale("scale", scale, latent.device)
    torch.ops.mlafuse.store_kv.default(
        cache, slots, latent, rope, name, scale, ue8m0, fast_math, arguments.ownership(ownership)
    )


def _store_kv(
    real: bool,
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor,
    layout: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool = False,
    ownership: Sequence[int] = (),
) -> None:
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    call = RopeStore(latent, rope, store)
    check_rope_store(call)
    if real and latent.shape[0]:
        backends.run(OP, call, latent.device)


registry.define(
    "store_kv(Tensor(a!) cache, Tensor slots, Tensor latent, Tensor rope, str layout,"
    " Tensor? scale, bool ue8m0, bool fast_math=False, int[] ownership=[]) -> ()",
    _store_kv,
    OP,
)
