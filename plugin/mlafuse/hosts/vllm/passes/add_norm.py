"""Add + RMSNorm before 16-bit GEMMs, which is `norm_quant` with nothing to quantise.

Before: a norm with a residual, which Inductor would turn into a two-pass kernel.
After:  one `mlafuse::norm_quant` of the format none.
Guard:  Inductor has nothing to merge with the norm: both addends come from kernels that it does not
        generate, and only GEMMs read the result. So the host's own fusions keep their norms.
"""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx

from mlafuse.formats import Activation, Quant
from mlafuse.hosts.vllm.passes import norm_quant
from mlafuse.hosts.vllm.passes.graphs import aten, before_reshapes
from mlafuse.hosts.vllm.passes.norm_quant import Norm, QuantNode

_GEMMS = (aten.mm.default, aten.addmm.default)


def fuse(graph: fx.Graph, norms: Iterable[Norm], host_gemms: Collection[Any]) -> int:
    """Rewrite the graph, and return the number of norms replaced."""
    gemms = (*_GEMMS, *host_gemms)
    fitting = [
        norm
        for norm in norms
        if norm.residual
        and all(map(_is_ready, (norm.x, norm.residual)))
        and all(user.target in gemms for user in norm.normed.users)
    ]
    plain = Activation(Quant.NONE), torch.float8_e4m3fn, None, lambda *_: None
    return norm_quant.fuse(graph, fitting, [QuantNode(norm.normed, *plain) for norm in fitting])


def _is_ready(node: fx.Node) -> bool:
    """Whether a tensor exists in memory without a kernel of Inductor's."""
    node = before_reshapes(node)
    target = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    return target in _GEMMS or getattr(target, "namespace", None) not in ("aten", "prims")
