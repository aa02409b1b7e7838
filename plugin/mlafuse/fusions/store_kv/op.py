"""The `store_kv` op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlafuse.formats import CacheLayout, Ownership, PageLayout
from mlafuse.formats.cache import V4_MAGNITUDE_FLOOR
from mlafuse.fusions.rope_store import launch, reference
from mlafuse.fusions.rope_store.call import RopeStore, Store, check_rope_store, store_of
from mlafuse.runtime import arguments
from mlafuse.runtime.arguments import EVERY_SLOT, layout_name
from mlafuse.runtime.checks import mismatch
from mlafuse.runtime.op import Op
from mlafuse.runtime.quantiser import Arithmetic, Quantiser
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
    layout: CacheLayout | PageLayout | str,
    scale: Tensor | float | None = None,
    *,
    ue8m0: bool = True,
    fast_math: bool = False,
    ownership: Ownership = EVERY_SLOT,
    magnitude_floor: float = V4_MAGNITUDE_FLOOR,
) -> None:
    """Write token i's `latent` and `rope` to slot `slots[i]` of `cache` [blocks, block_size, row].

    Slots outside the cache are skipped, as are rows past the end of `slots`. Only the fp8 layout
    divides by `scale`. With `ue8m0`, fp8_ds_mla's scales are powers of two; with `fast_math` they
    are computed as SGLang does. Slots that `ownership` does not give this cache are skipped too.

    For fp8_ds_v4, `row` is 584, and a page's rows only name its bytes: all the values come first,
    and then all the scales. It holds e4m3fn, unless `cache` has the dtype e4m3fnuz. A tile's
    largest magnitude counts as at least `magnitude_floor`, which no other layout uses.
    """
    arguments.tensor("latent", latent)
    _STORE_KV(
        cache=cache,
        slots=slots,
        latent=latent,
        rope=rope,
        layout=layout_name(layout, takes_pages=True),
        scale=arguments.scale("scale", scale, latent.device),
        ue8m0=ue8m0,
        fast_math=fast_math,
        ownership=arguments.ownership(ownership),
        magnitude_floor=magnitude_floor,
    )


def v4_store(
    cache: Tensor, slots: Tensor, ue8m0: bool, ownership: Ownership, floor: float
) -> Store:
    """The arguments for DeepSeek-V4's cache, as one value."""
    if not ue8m0:
        raise mismatch("ue8m0", f"True for {PageLayout.DS_V4}, whose scales are exponents", ue8m0)
    if not 1e-30 <= floor <= 1e30:  # Every scale and its reciprocal are then normal in float32.
        raise mismatch("magnitude_floor", "a number from 1e-30 to 1e30", floor)
    fp8 = cache.dtype if cache.dtype == torch.float8_e4m3fnuz else torch.float8_e4m3fn
    rule = Quantiser(fp8, Arithmetic.RECIPROCAL, magnitude_floor=floor, power_of_two=True)
    return Store(cache, slots, PageLayout.DS_V4, scale=None, quantiser=rule, ownership=ownership)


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
    magnitude_floor: float,
) -> Built:
    store = (
        v4_store(cache, slots, ue8m0, Ownership(*ownership), magnitude_floor)
        if layout == PageLayout.DS_V4
        else store_of(cache, slots, layout, scale, ue8m0, fast_math, ownership)
    )
    call = RopeStore(latent, rope, store)
    check_rope_store(call)
    return Built(call, size=latent.shape[0])


_STORE_KV = TorchOp("store_kv", op=OP, build=_build, mutates=["cache"])
