"""`linear`: a projection of a few tokens, whose input is never quantised."""

from torch import Tensor

from mlafuse.formats import Activation, Quant
from mlafuse.fusions.linear import launch, reference
from mlafuse.fusions.linear.call import Linear
from mlafuse.runtime import arguments, checks
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="linear", entry="linear", reference=reference.linear, launch=launch.linear, triton=None
)


def linear(
    x: Tensor,
    projection: tuple[Tensor, Tensor | None, Activation | Quant | str],
    *,
    settled: bool = False,
) -> Tensor:
    """`x` [tokens, inputs] through a projection, which is given as to `decode_prologue`.

    With `settled` the caller promises that no kernel which may still be running writes the
    weights. They are then read while that kernel ends.
    """
    arguments.tensor("x", x)
    arguments.projection("projection", projection)
    weight, scale, form = projection
    return _LINEAR(x=x, weight=weight, scale=scale, form=str(form), settled=settled)


def _build(x: Tensor, weight: Tensor, scale: Tensor | None, form: str, settled: bool) -> Built:
    checks.expect("x", x, ("tokens", "inputs"), checks.HALVES, x.device)
    quant = checks.input_format("projection", form).quant
    rows = weight.shape[0] if weight.dim() else 0
    checks.projection("projection", weight, scale, quant=quant, x=x, rows=rows)
    out = x.new_empty(x.shape[0], rows)
    call = Linear(x, weight, scale, quant=quant, out=out, settled=settled)
    return Built(call, size=call.out.numel(), result=call.out)


_LINEAR = TorchOp("linear", op=OP, build=_build, returns=Tensor)
