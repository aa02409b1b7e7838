"""How `concat_k` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

from torch import Tensor

from mlafuse.formats import MlaShape
from mlafuse.fusions.concat_k import spec
from mlafuse.fusions.concat_k.op import OP, concat_k
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.plan.guards import DTYPES
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import DEEPSEEK, Trial

_CONCAT_VALUES = 1 << 21  # from which a thread of `concat_k` moves several vectors


def try_concat_k(scratch: Scratch, shape: MlaShape) -> list[Tensor]:
    """Prefill's keys, from a view of the keys and values."""
    heads, nope, rope = shape.num_heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
    tokens = _CONCAT_VALUES // (heads * (nope + rope)) + 1 if scratch.full else 5
    keys_and_values = scratch.random(tokens, heads, nope + shape.v_head_dim)
    return [scratch.read(concat_k(keys_and_values[..., :nope], scratch.random(tokens, rope)))]


def _trial(dtype: str, *shapes: object) -> Trial:
    return Trial(OP, dtype, try_concat_k, shapes, tolerance=0)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    return (_trial(dtype, DEEPSEEK) for dtype in DTYPES)


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    mla = planned.layer.mla
    if mla and planned.has(spec.CONCAT_K.name):
        yield spec.CONCAT_K.name, _trial(planned.layer.dtype, mla.shape)
