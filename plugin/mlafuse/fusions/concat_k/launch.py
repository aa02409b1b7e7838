"""`concat_k` on the native kernels and on Triton's, which take the same parameters."""

from typing import NamedTuple

from mlafuse.formats import shape
from mlafuse.fusions.concat_k.call import ConcatK
from mlafuse.runtime.op import Launch, Target
from mlafuse.runtime.structs import View, require, view


class Params(NamedTuple):
    """csrc's ConcatK."""

    nope: View
    rope: View
    out: View
    tokens: int
    heads: int
    nope_width: int
    rope_width: int


def concat_k(call: ConcatK, target: Target) -> Launch:
    """Vet what only kernels care about, and fill their parameters."""
    (tokens, heads, nope_width), rope_width = call.nope.shape, call.rope.shape[1]
    require(shape.width_refusal("nope", nope_width, shape.VECTOR, shape.MAX_LATENT_WIDTH))
    require(shape.rope_refusal("rope", rope_width))
    nope, rope, out = view("nope", call.nope), view("rope", call.rope), view("out", call.out)
    return Launch(Params(nope, rope, out, tokens, heads, nope_width, rope_width))
