"""The `store_kv` op."""

from collections.abc import Sequence

from torch import Tensor

from mlafuse.formats import CacheLayout, Ownership
from mlafuse.fusions.rope_store import launch, reference
from mlafuse.fusions.rope_store.call import RopeStore, check_rope_store, store_of
from mlafuse.runtime import arguments
from mlafuse.runtime.arguments import EVERY_SLOT, layout_name
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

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
    arguments.tensor("latent", latent)
    _STORE_KV(
        cache=cache,
        slots=slots,
        latent=latent,
        rope=rope,
        layout=layout_name(layout),
        scale=arguments.scale("scale", scale, latent.device),
        ue8m0=ue8m0,
        fast_math=fast_math,
        ownership=arguments.ownership(ownership),
    )


def _build(
    cache: Tensor,
    slots: Tensor,
    latent: Tensor,
    rope: Tensor,
    layout: str,
    scale: Tensor | None,
    ue8m0: bool,
    fast_math: bool,
    ownership: Sequence[int],
) -> Built:
    store = store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    call = RopeStore(latent, rope, store)
    check_rope_store(call)
    return Built(call, size=latent.shape[0])


_STORE_KV = TorchOp("store_kv", op=OP, build=_build, mutates=["cache"])
