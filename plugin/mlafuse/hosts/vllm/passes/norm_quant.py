"""RMSNorm + quant and add + RMSNorm + quant.

Before: a norm, and one or more quantisers that read it.
After:  one `mlafuse::norm_quant`, which feeds every quantiser like the first, and a 16-bit copy to
        whatever else reads the norm.
Guard:  the kernel takes the tensors, and makes the very bytes and strides of the quantiser.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized

import mlafuse.ops  # noqa: F401  (defines torch.ops.mlafuse)
from mlafuse.formats import Activation
from mlafuse.formats.shape import VECTOR, norm_refusal
from mlafuse.hosts.vllm.passes.graphs import (
    aten,
    before_reshapes,
    call,
    refresh,
    reshape,
    spent,
    substitute,
    value,
)


class Norm(NamedTuple):
    """A norm `node`, its inputs, and the nodes that yield the norm and x + residual."""

    node: fx.Node
    x: fx.Node
    residual: fx.Node | None
    weight: fx.Node
    eps: float
    normed: fx.Node
    total: fx.Node | None


class QuantNode(NamedTuple):
    """A quantiser of `x`. `rewire` hands its readers other nodes for the values and scales."""

    x: fx.Node
    form: Activation
    dtype: torch.dtype
    static_scale: fx.Node | None
    rewire: Callable[[fx.Node, fx.Node], None]

    def makes(self) -> tuple[object, ...]:
        """Equal for quantisers that make the same bytes of the same input."""
        return self.form, self.dtype, self.static_scale


def fuse(graph: fx.Graph, norms: Iterable[Norm], quantisers: Iterable[QuantNode]) -> int:
    """Rewrite the graph, and return the number of norms fused."""
    readers: dict[fx.Node, list[QuantNode]] = defaultdict(list)
    for quantiser in quantisers:
        readers[before_reshapes(quantiser.x)].append(quantiser)
    fitting = [
        (norm, [reader for reader in readers[norm.normed] if _fits(norm, reader)])
        for norm in map(_with_add, norms)
    ]
    # Last first: rewriting a norm replaces a sum that the next norm reads.
    fused = [_rewrite(graph, norm, takers) for norm, takers in reversed(fitting) if takers]
    if fused:
        graph.eliminate_dead_code()
    for node in fused:
        if not any(user.args[1] == 2 for user in node.users):
            if node.kwargs:
                node.update_kwarg("keep_normed", False)
            else:
                node.update_arg(6, False)
            refresh(node)
    return len(fused)


def _with_add(norm: Norm) -> Norm:
    """The Transformers back end writes the residual add as an op of its own."""
    add = before_reshapes(norm.x)
    if norm.residual or add.target is not aten.add.Tensor or add.kwargs:
        return norm
    terms = add.all_input_nodes
    alike = all(_kind(value(term)) == _kind(value(add)) for term in terms)
    if len(terms) != 2 or not alike or value(add).shape[-1] != value(norm.x).shape[-1]:
        return norm
    return norm._replace(node=add, x=terms[0], residual=terms[1], total=add)


def _kind(tensor: object) -> object:
    return isinstance(tensor, torch.Tensor) and (tensor.dtype, tensor.shape)


def is_rows(tensor: torch.Tensor) -> bool:
    """Whether the kernel can read this as aligned rows."""
    *outer, last = tensor.stride()
    if tensor.dim() != 2:
        return tensor.is_contiguous() and not tensor.storage_offset() % VECTOR
    steps = (*outer, tensor.storage_offset())
    return last == 1 and all(isinstance(step, int) and not step % VECTOR for step in steps)


def _fits(norm: Norm, quantiser: QuantNode) -> bool:
    x, weight, scale = value(norm.x), value(norm.weight), quantiser.static_scale
    width, addend = x.shape[-1], x if norm.residual is None else value(norm.residual)
    return (
        isinstance(width, int)
        and sum(not isinstance(size, int) for size in x.shape) <= 1
        and value(quantiser.x).shape[-1] == width
        and not norm_refusal("x", width, quantiser.form.quant.span)
        and x.dtype in (torch.bfloat16, torch.float16)
        and _kind(addend) == _kind(x)
        # A computed weight would cost a launch that Inductor does not need.
        and norm.weight.op == "placeholder"
        and weight.dtype in (x.dtype, torch.float32)
        and weight.shape == (width,)
        and all(map(is_rows, (x, addend, weight)))
        and (scale is None or (scale < norm.node and _is_scalar(value(scale))))
    )


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float32 and all(size == 1 for size in tensor.shape)


def _rewrite(graph: fx.Graph, norm: Norm, quantisers: list[QuantNode]) -> fx.Node:
    lead, rows = quantisers[0], (-1, value(norm.x).shape[-1])
    x, residual = norm.x, norm.residual
    # Inductor would reuse a spent addend's memory for the sum, and so must we. Either will do.
    scratch = residual and x is not residual and (spent(x) or spent(residual))
    if residual and scratch:
        x, residual = residual if spent(x) else x, scratch
    with graph.inserting_before(norm.node):
        given = {
            "x": reshape(x, rows),
            "weight": norm.weight,
            "eps": norm.eps,
            "form": str(lead.form),
            "residual": residual and reshape(residual, rows),
            "scale": lead.static_scale,
            "keep_normed": True,
            "fp8_dtype": lead.dtype,
        }
        if scratch:
            fused = call(
                graph, auto_functionalized, torch.ops.mlafuse.add_norm_quant.default, **given
            )
        else:
            fused = call(graph, torch.ops.mlafuse.norm_quant.default, *given.values())
        values, scales, normed, total = (call(graph, operator.getitem, fused, i) for i in range(4))
    for quantiser in quantisers:
        if quantiser.makes() == lead.makes():
            quantiser.rewire(values, scales)
    substitute(norm.normed, normed)
    substitute(norm.total, total)
    return fused
