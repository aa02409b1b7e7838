"""`concat_k` on the native kernels and on Triton's, which take the same parameters."""

import struct

from mlafuse.formats import shape
from mlafuse.fusions.concat_k.call import ConcatK
from mlafuse.runtime import pack
from mlafuse.runtime.op import Target

_CONCAT_K = struct.Struct("72s4i")


def concat_k(call: ConcatK, target: Target) -> None:
    """Vet what only kernels care about, pack their parameters, and launch."""
    nope, rope, out = call
    pack.require(shape.width_refusal("nope", nope.shape[2], shape.VECTOR, shape.MAX_LATENT_WIDTH))
    pack.require(shape.rope_refusal("rope", rope.shape[1]))
    views = pack.view("nope", nope) + pack.view("rope", rope) + pack.view("out", out)
    target.launch(_CONCAT_K.pack(views, *nope.shape, rope.shape[1]))
