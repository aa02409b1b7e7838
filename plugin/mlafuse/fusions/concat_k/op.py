"""The `concat_k` op."""

import torch
from torch import Tensor

from mlafuse.fusions.concat_k import launch, reference
from mlafuse.fusions.concat_k.call import ConcatK, check_concat_k
from mlafuse.runtime import arguments, backends, registry
from mlafuse.runtime.op import Op

OP = Op(
    name="concat_k",
    entry="concat_k",
    reference=reference.concat_k,
    launch=launch.concat_k,
    triton="mlafuse.fusions.concat_k.triton",
)


def concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    """Prefill's keys: `nope` [tokens, heads, width], with `rope` [tokens, rope] after each head."""
    arguments.tensors(nope=nope, rope=rope)
    return torch.ops.mlafuse.concat_k.default(nope, rope)


def _concat_k(real: bool, nope: Tensor, rope: Tensor) -> Tensor:
    check_concat_k(nope, rope)
    tokens, heads, width = nope.shape
    out = nope.new_empty(tokens, heads, width + rope.shape[1])
    if real and tokens:
        backends.run(OP, ConcatK(nope, rope, out), nope.device)
    return out


registry.define("concat_k(Tensor nope, Tensor rope) -> Tensor", _concat_k, OP)
