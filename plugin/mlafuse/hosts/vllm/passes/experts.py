"""The quantiser inside `mlafuse::vllm_moe`, for the norm before it to take over.

Before: the op is given only 16 bits, and quantises them itself.
After:  it is also given the values and scales of one `mlafuse::norm_quant`.
Guard:  the op names a form, which it does where `moe_norm_quant` has passed the proof.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import fx
from vllm.platforms import current_platform

import mlafuse.hosts.vllm.blocks.mlp  # noqa: F401  (defines the op)
from mlafuse.formats import Activation
from mlafuse.hosts.vllm.passes.graphs import refresh
from mlafuse.hosts.vllm.passes.norm_quant import QuantNode


def find(graph: fx.Graph) -> Iterator[QuantNode]:
    """Each MoE block that would take its input quantised."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.mlafuse.vllm_moe.default):
        x, values, _, _, form = node.args[:5]
        if form and values is None:
            activation, dtype = Activation.parse(form), current_platform.fp8_dtype()
            yield QuantNode(x, activation, dtype, None, partial(_rewire, node))


def _rewire(node: fx.Node, values: fx.Node, scales: fx.Node) -> None:
    node.update_arg(1, values)
    node.update_arg(2, scales)
    refresh(node)
