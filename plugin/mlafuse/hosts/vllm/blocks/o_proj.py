"""The hook for `o_proj`. It replaces only the product, so the layer's all-reduce stays vLLM's.

A compiled graph serves every batch size, so the choice is made inside one op.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.fusions.linear.limits import MAX_TOKENS
from mlafuse.hosts.vllm.blocks.projections import weights_of
from mlafuse.prove.edits import Edits
from mlafuse.runtime.registry import LIBRARY


def takes(attention: Any, tokens: int) -> bool:
    """Whether our kernel serves the o_proj that follows `attention`."""
    return hasattr(attention, "mlafuse_o_proj") and tokens <= MAX_TOKENS


def _o_proj(x: Tensor, layer_name: LayerNameType, width: int) -> Tensor:
    attention = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    linear, form = attention.mlafuse_o_proj
    if takes(attention, x.shape[0]):
        return ops.linear(x, weights_of(linear, form), settled=True)
    return type(linear.quant_method).apply(linear.quant_method, linear, x, None)


direct_register_custom_op(
    "vllm_o_proj",
    _o_proj,
    target_lib=LIBRARY,
    dispatch_key="CompositeExplicitAutograd",
    fake_impl=lambda x, layer_name, width: x.new_empty(x.shape[0], width),
    tags=(torch.Tag.needs_exact_strides,),
)


def _apply(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """A quant method may serve other layers too."""
    if (found_by := getattr(layer, "mlafuse_found_by", None)) is None:
        return type(method).apply(method, layer, x, bias)
    return torch.ops.mlafuse.vllm_o_proj.default(x, _encode_layer_name(found_by), layer.output_size)


def fuse_o_proj(
    linear: Any, form: Activation, *, attention: Any, found_by: str, edits: Edits
) -> None:
    """An op finds layers by name, and only `attention` has one that it can use: `found_by`."""
    edits.set(attention, mlafuse_o_proj=(linear, form))
    edits.set(linear, mlafuse_found_by=found_by)
    edits.set(linear.quant_method, apply=partial(_apply, linear.quant_method))
