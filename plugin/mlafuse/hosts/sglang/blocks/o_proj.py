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


def weights_to_prefetch(linear: Any, tokens: int) -> Tensor | None:
    """The layer's weights, if our kernel will read them."""
    form = getattr(linear, "mlafuse_form", None)
    return weights_of(linear, form)[0] if form and tokens <= MAX_TOKENS else None


def _apply(method: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
    """A quant method may serve other layers too, and a traced graph batches of every size."""
    form = getattr(layer, "mlafuse_form", None)
    plain = isinstance(x, Tensor) and x.dim() == 2 and not torch.compiler.is_compiling()
    if form and plain and 0 < len(x) <= MAX_TOKENS:
        return ops.linear(x, weights_of(layer, form))
    return type(method).apply(method, layer, x, bias)


def fuse_o_proj(linear: Any, form: Activation, edits: Edits) -> None:
    """Send a linear layer's small batches through `linear`."""
    edits.set(linear, mlafuse_form=form)
    edits.set(linear.quant_method, apply=partial(_apply, linear.quant_method))
