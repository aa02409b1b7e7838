"""`grouped_output`: from the output of DeepSeek-V4's attention to the input of `wo_b`."""

from torch import Tensor

from mlafuse.fusions.grouped_output import launch, reference
from mlafuse.fusions.grouped_output.call import GroupedOutput, check
from mlafuse.runtime import arguments
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp
from mlafuse.runtime.rotary import Rotary

OP = Op(
    name="grouped_output",
    entry="grouped_output",
    reference=reference.grouped_output,
    launch=launch.grouped_output,
    triton=None,
)


def grouped_output(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    *,
    positions: Tensor,
    cos_sin: Tensor,
    settled: bool = False,
    overlap_next: bool = False,
) -> Tensor:
    """Undoes RoPE in `x` [tokens, heads, width], and projects each group of neighbouring heads.

    RoPE is in interleaved pairs at the end of each head. A row of the float32 `cos_sin` holds a
    position's cosines, then its sines. `weight` [groups, rank, inputs] is FP8, with a float32
    `weight_scale` [groups, rank / 128, inputs / 128] for each block. The result is
    [tokens, groups x rank].

    With `settled` the caller promises that no kernel which may still be running writes any input
    but `x`. The rest is then read while that kernel ends. `overlap_next` lets the next kernel start
    early. Set it only before `linear`.
    """
    arguments.tensor("x", x)
    return _GROUPED_OUTPUT(
        x=x,
        weight=weight,
        weight_scale=weight_scale,
        positions=positions,
        cos_sin=cos_sin,
        settled=settled,
        overlap_next=overlap_next,
    )


def _build(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    settled: bool,
    overlap_next: bool,
) -> Built:
    rotary = Rotary(positions, cos_sin, neox=False)
    check(x, rotary, weight=weight, scale=weight_scale)
    out = x.new_empty(x.shape[0], weight.shape[0] * weight.shape[1])
    call = GroupedOutput(
        x=x,
        rotary=rotary,
        weight=weight,
        scale=weight_scale,
        out=out,
        settled=settled,
        overlap_next=overlap_next,
    )
    return Built(call, size=out.numel(), result=out)


_GROUPED_OUTPUT = TorchOp("grouped_output", op=OP, build=_build, returns=Tensor)
