"""`decode_prologue` in plain PyTorch, from the other ops' references."""

from torch import Tensor

from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.indexer.reference import indexer
from mlafuse.fusions.linear.reference import linear
from mlafuse.fusions.projections.call import Prologue, Stage
from mlafuse.fusions.rope_store.reference import rope_store
from mlafuse.runtime import reference


def _normed(x: Tensor, stage: Stage, like: Tensor) -> Tensor:
    if stage.norm_weight is not None:
        x = reference.rms_norm(x, stage.norm_weight, stage.eps, like.dtype)
    if stage.normed is not None:
        stage.normed.copy_(x)
    return x


def project(x: Tensor, stage: Stage) -> Tensor:
    """The product of 16-bit rows `x`, quantised, and the weights: summed in float32."""
    weight = stage.weight.float()
    if stage.scale is None:
        return (x.float() @ weight.T).to(x.dtype)
    group, scale = stage.form.quant.group_size or x.shape[1], stage.scale
    if stage.form.quant.group_size:
        scale = scale.repeat_interleave(BLOCK, 0)[: len(weight)]
    values, scales = reference.quantise(x, group, stage.quantiser)
    # [groups, tokens, rows]: each group is summed before it is scaled.
    left, right = (matrix.unflatten(1, (-1, group)).transpose(0, 1) for matrix in (values, weight))
    factors = scales.T[:, :, None] * scale.reshape(len(weight), -1).T[:, None]
    return (left.float() @ right.mT * factors).sum(0).to(x.dtype)


def decode_prologue(call: Prologue) -> None:
    """Each norm and each projection is rounded to 16 bits. The first norm sees the exact sum."""
    x, query = call.x, call.rest.query
    assert query is not None
    if call.residual is not None:
        x = x.float() + call.residual.float()
        call.residual.copy_(x)
    call.latents.copy_(project(_normed(x, call.a, call.x), call.a))
    q_latent = _normed(call.latents[:, : call.q_b.weight.shape[1]], call.q_b, call.x)
    query.copy_(project(q_latent, call.q_b).view(query.shape))
    rope_store(call.rest)
    if call.indexing:
        linear(call.indexing.key)
        linear(call.indexing.weights)
        linear(call.indexing.query._replace(x=q_latent))
        indexer(call.indexing.rest)
