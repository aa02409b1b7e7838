"""PyTorch in place of the attention kernels that both hosts call, by those kernels' documentation.

Beside them are the faults that the hosts' tests plant in our attention and in `linear`.
"""

import contextlib
from unittest.mock import patch

import torch

from emulation.compiling import compile_library
from mlafuse import ops
from mlafuse.formats import CacheLayout
from mlafuse.runtime import backends
from mlafuse.runtime.library import Library
from mlafuse.runtime.readback import read_cache


def _attend(query, rows, scale):
    """`query` [tokens, heads, 576] is of the last of `rows`, and is causal."""
    scores = torch.einsum("thd,rd->htr", query.float(), rows) * scale
    visible = torch.ones(len(query), len(rows), dtype=torch.bool).tril(len(rows) - len(query))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("htr,rd->thd", weights, rows[:, :512]).bfloat16()


def _paged(query, cache, *, table, lengths, starts, scale):
    out = query.new_zeros(*query.shape[:2], 512, dtype=torch.bfloat16)
    for pages, length, first, end in zip(table, lengths, starts[:-1], starts[1:], strict=True):
        rows = cache.float()[pages[: -(-int(length) // cache.shape[1])]].flatten(0, 2)
        out[first:end] = _attend(query[first:end], rows[:length], scale)
    return out


def fa3_varlen(q, k, v, q_v, block_table, seqused_k, cu_seqlens_q, softmax_scale, causal, **_):
    assert causal
    context = {"table": block_table, "lengths": seqused_k, "starts": cu_seqlens_q}
    return _paged(torch.cat([q_v, q], -1), torch.cat([v, k], -1), **context, scale=softmax_scale)


def fa3_with_cache(q, k_cache, v_cache, qv, page_table, cache_seqlens, **rest):
    return fa3_varlen(q, k_cache, v_cache, qv, page_table, cache_seqlens, **rest)


def flash_mla(q, k_cache, block_table, cache_seqlens, softmax_scale, **given):
    """`q` is [requests, tokens, heads, 576]. With `indices`, rows are scaled and -1 is none."""
    query = q.flatten(0, 1).float()
    if (indices := given.get("indices")) is not None:
        rows = torch.cat(read_cache(k_cache[:, :, 0].view(torch.uint8), CacheLayout.DS_MLA, 512), 1)
        pairs = zip(query, indices.flatten(0, 1), strict=True)
        out = torch.cat([_attend(own[None], rows[at[at >= 0]], softmax_scale) for own, at in pairs])
    else:
        query, cache = (
            values.float() * (1 if given.get(name) is None else given[name])
            for values, name in ((query, "descale_q"), (k_cache, "descale_k"))
        )
        starts = range(0, len(query) + 1, q.shape[1])
        context = {"table": block_table, "lengths": cache_seqlens, "starts": starts}
        out = _paged(query, cache, **context, scale=softmax_scale)
    return out.unflatten(0, q.shape[:2]), torch.zeros(len(q), q.shape[2], q.shape[1])


def flash_mla_sparse(q, kv, indices, sm_scale, topk_length=None, **_):
    """`q` is [tokens, heads, 576], and `indices` [tokens, 1, width]."""
    counts = [None] * len(q) if topk_length is None else topk_length
    chosen = (row[0, :count] for row, count in zip(indices, counts, strict=True))
    rows = (kv.flatten(0, -2)[at[at >= 0]].float() for at in chosen)
    out = torch.cat([_attend(own[None], keys, sm_scale) for own, keys in zip(q, rows, strict=True)])
    return out, None, None


@contextlib.contextmanager
def our_kernels(*names):
    """These ops run csrc on the CPU, and so see the hosts' real strides. Yields their calls."""
    library, for_op, calls = Library(compile_library("emulated", "-O1")), backends.for_op, []
    names = names or ("decode_attention", "sparse_attention", "linear")

    def choose(op, device):
        if op not in names:
            return for_op(op, device)
        calls.append(op)
        return library

    with patch.object(backends, "for_op", choose):
        yield calls


def _short_by_one(query, cache, context, **rest):
    if context.selection is None:
        return query, cache, context._replace(lengths=context.lengths - 1), rest
    selection = context.selection.index_fill(1, torch.tensor(0), -1)
    return query, cache, context._replace(selection=selection), rest


def _flatter(query, cache, context, softmax_scale, **rest):
    return query, cache, context, rest | {"softmax_scale": softmax_scale * 0.7}


def _another_head(query, cache, context, w_uv, **rest):
    return query, cache, context, rest | {"w_uv": w_uv.roll(1, 0)}


FAULTS = {"other rows": _short_by_one, "the scale": _flatter, "another head": _another_head}


@contextlib.contextmanager
def planted(name):
    """A fault in attention, and an o_proj that is a tenth too large."""
    attend, project = ops.decode_attention, ops.linear

    def faulty(*arguments, **options):
        *arguments, options = FAULTS[name](*arguments, **options)
        attend(*arguments, **options)

    def magnified(*given, **options):
        return project(*given, **options) * 1.1

    with patch.multiple(ops, decode_attention=faulty, linear=magnified):
        yield


PREFILL_FAULTS = {
    "other rows": lambda given: {"selection": given["selection"].roll(1, 0)},
    "the scale": lambda given: {"softmax_scale": given["softmax_scale"] * 0.7},
    "a lost request": lambda given: {"starts": given["starts"].clamp(max=100)},
}


def planted_in_prefill(name):
    attend = ops.sparse_attention

    def faulty(*arguments, **options):
        return attend(*arguments, **options | PREFILL_FAULTS[name](options))

    return patch.object(ops, "sparse_attention", faulty)
