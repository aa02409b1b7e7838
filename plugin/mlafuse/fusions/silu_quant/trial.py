"""How `silu_quant` is tried, so that every kernel behind it runs."""

from collections.abc import Iterator

from torch import Tensor

from mlafuse.formats import Activation
from mlafuse.fusions.silu_quant import spec
from mlafuse.fusions.silu_quant.op import OP, silu_quant
from mlafuse.hardware import Gpu
from mlafuse.plan import LayerPlan, Plan
from mlafuse.runtime.readback import dequantise
from mlafuse.runtime.scratch import Scratch
from mlafuse.runtime.trial import Trial

_ROWS = (3, 67)  # A form may change its quantiser at 32 rows.
_FORMS = ("fp8-group128", "fp8-group128:tma:ue8m0:swap_ab", "fp8-group128:column:floored")


def try_silu_quant(scratch: Scratch, width: int, form: Activation) -> list[Tensor]:
    """The activation of experts of this width."""
    results = []
    for rows in _ROWS:
        x = scratch.random(rows, 2 * width, spread=2.0)
        values, scales = silu_quant(x, form, fp8_dtype=scratch.fp8)
        results.append(dequantise(scratch.read(values), scratch.read(scales), form))
    return results


def _trial(dtype: str, width: int, form: Activation) -> Trial:
    return Trial(OP, dtype, try_silu_quant, (width, form), one_pass=True)


def every_kernel(gpu: Gpu) -> Iterator[Trial]:
    """The trials of `mlafuse check`."""
    yield from (_trial("bfloat16", 256, Activation.parse(name)) for name in _FORMS)
    yield _trial("float16", 384, Activation.parse(_FORMS[0]))


def of_layer(plan: Plan, planned: LayerPlan) -> Iterator[tuple[str, Trial]]:
    """The trials that a planned layer needs, each beside a fusion that rests on it."""
    name, layer = spec.MOE_SILU_QUANT.name, planned.layer
    if layer.mlp and planned.has(name):
        for form in filter(None, (planned.fusions[name].emits, spec.shared_form(layer.mlp))):
            yield name, _trial(layer.dtype, layer.mlp.width, form)
