"""The part of a `decode_prologue` call that is a sparse layer's indexer."""

from typing import Any

import torch
from torch import Tensor

from mlafuse.formats import Quant
from mlafuse.formats.indexer import WIDTH
from mlafuse.fusions.indexer.call import Indexer, check_indexer
from mlafuse.fusions.linear.call import Linear
from mlafuse.fusions.projections.call import Index, Indexing
from mlafuse.runtime import arguments, checks, quantiser
from mlafuse.runtime.rotary import Rotary

# The op's schema has no tuples, so it takes an Index as these arguments.
_ABSENT: dict[str, Any] = {
    "index_key_weight": None,
    "index_key_scale": None,
    "index_key_form": "none",
    "index_weights_proj": None,
    "index_weight": None,
    "index_scale": None,
    "index_form": "none",
    "index_norm_weight": None,
    "index_norm_bias": None,
    "index_eps": 0.0,
    "index_softmax_scale": 0.0,
    "index_cos_sin": None,
    "index_query_out": None,
    "index_weights_out": None,
    "index_neox": False,
    "index_hadamard": False,
    "index_ue8m0": False,
    "index_key_ue8m0": False,
    "index_cache": None,
    "index_slots": None,
    "index_selection": None,
}
_REQUIRED = ("weights_proj", "norm_weight", "norm_bias", "cos_sin", "query_out", "weights_out")


def flattened(index: Index | None) -> dict[str, Any]:
    """The op's arguments for an Index."""
    if index is None:
        return _ABSENT
    if not isinstance(index, Index):
        raise checks.mismatch("index", "an Index or None", type(index).__name__)
    arguments.projection("index.key_proj", index.key_proj)
    arguments.projection("index.query_proj", index.query_proj)
    for name in _REQUIRED:
        arguments.tensor(f"index.{name}", getattr(index, name))
    key, weights, query, *others = index
    values = *key[:2], str(key[2]), weights, *query[:2], str(query[2]), *others
    return dict(zip(_ABSENT, values, strict=True))


def _linear(
    name: str, projection: tuple[Tensor, Tensor | None, Any], *, x: Tensor, out: Tensor
) -> Linear:
    weight, scale, form = projection
    quant = checks.input_format(name, str(form)).quant
    checks.projection(name, weight, scale, quant=quant, x=x, rows=out.shape[1])
    return Linear(x, weight, scale, quant=quant, out=out)


def indexing_of(index: Index, *, normed: Tensor, q_normed: Tensor, positions: Tensor) -> Indexing:
    """Vet an Index that reads these two norms, and allocate what passes between its steps."""
    tokens, device = normed.shape[0], normed.device
    size = tokens, "heads", WIDTH
    checks.expect("index.query_out", index.query_out, size, quantiser.FP8_DTYPES, device)
    heads = index.query_out.shape[1]
    checks.expect("index.weights_out", index.weights_out, (tokens, heads), (torch.float32,), device)
    checks.writable("index.query_out", index.query_out)
    checks.writable("index.weights_out", index.weights_out)
    keys, query = normed.new_empty(tokens, WIDTH + heads), normed.new_empty(tokens, heads, WIDTH)
    rest = Indexer(
        query=query,
        key=keys[:, :WIDTH],
        weights=keys[:, WIDTH:],
        norm_weight=index.norm_weight,
        norm_bias=index.norm_bias,
        eps=index.eps,
        softmax_scale=index.softmax_scale,
        rotary=Rotary(positions, index.cos_sin, index.neox),
        hadamard=index.hadamard,
        quantiser=quantiser.for_indexer(index.query_out.dtype, index.ue8m0),
        key_ue8m0=index.key_ue8m0,
        cache=index.cache,
        slots=index.slots,
        selection=index.selection,
        query_out=index.query_out,
        weights_out=index.weights_out,
    )
    check_indexer(rest)
    gates = index.weights_proj, None, Quant.NONE
    return Indexing(
        key=_linear("index.key_proj", index.key_proj, x=normed, out=rest.key),
        weights=_linear("index.weights_proj", gates, x=normed, out=rest.weights),
        query=_linear("index.query_proj", index.query_proj, x=q_normed, out=query.flatten(1)),
        scratch=keys,
        rest=rest,
    )
