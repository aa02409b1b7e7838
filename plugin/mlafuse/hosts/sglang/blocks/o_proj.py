"""The hook for `o_proj`. It replaces only the product, so the result's memory stays SGLang's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.fusions.linear.limits import MAX_TOKENS
from mlafuse.hosts.sglang.blocks.linears import weights_of
from mlafuse.prove.edits import Edits


def takes(linear: Any, tokens: int) -> bool:
    """Whether our kernel serves this layer."""
    return hasattr(linear, "mlafuse_form") and 0 < tokens <= MAX_TOKENS


def _apply(method: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    """A quant method may serve other layers too, and a traced graph batches of every size."""
    plain = isinstance(x, Tensor) and x.dim() == 2 and not torch.compiler.is_compiling()
    if plain and takes(layer, len(x)):
        return ops.linear(x, weights_of(layer, layer.mlafuse_form), settled=True)
    return type(method).apply(method, layer, x, bias)


def fuse_o_proj(linear: Any, form: Activation, edits: Edits) -> None:
    """Send a linear layer's small batches through `linear`."""
    edits.set(linear, mlafuse_form=form)
    edits.set(linear.quant_method, apply=partial(_apply, linear.quant_method))
