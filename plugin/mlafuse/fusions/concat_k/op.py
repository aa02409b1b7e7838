"""The `concat_k` op."""

from torch import Tensor

from mlafuse.fusions.concat_k import launch, reference
from mlafuse.fusions.concat_k.call import ConcatK, check_concat_k
from mlafuse.runtime.op import Op
from mlafuse.runtime.registry import Built, TorchOp

OP = Op(
    name="concat_k",
    entry="concat_k",
    reference=reference.concat_k,
    launch=launch.concat_k,
    triton="mlafuse.fusions.concat_k.triton",
)


def concat_k(nope: Tensor, rope: Tensor) -> Tensor:
    """Prefill's keys: `nope` [tokens, heads, width], with `rope` [tokens, rope] after each head."""
    return _CONCAT_K(nope=nope, rope=rope)


def _build(nope: Tensor, rope: Tensor) -> Built:
    check_concat_k(nope, rope)
    tokens, heads, width = nope.shape
    out = nope.new_empty(tokens, heads, width + rope.shape[1])
    return Built(ConcatK(nope, rope, out), size=tokens, result=out)


_CONCAT_K = TorchOp("concat_k", op=OP, build=_build, returns=Tensor)
