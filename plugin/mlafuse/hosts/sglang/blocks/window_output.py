"""The hook for DeepSeek-V4's `grouped_output`. The all-reduce after `wo_b` stays SGLang's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation
from mlafuse.formats.projections import BLOCK
from mlafuse.fusions.grouped_output.limits import MAX_TOKENS
from mlafuse.hosts.sglang.blocks import o_proj
from mlafuse.prove.edits import Edits


def takes(attention: Any, tokens: int) -> bool:
    """Whether our kernels project so many tokens. A traced graph serves batches of every size."""
    is_hooked = "_project_wo_a" in vars(attention) and not torch.compiler.is_compiling()
    return is_hooked and 0 < tokens <= MAX_TOKENS


def _project_wo_a(attention: Any, cos_sin: Tensor, heads: Tensor, **call: Any) -> Tensor:
    if not takes(attention, heads.shape[0]):
        return type(attention)._project_wo_a(attention, heads, **call)
    groups, rank, wo_a = attention.n_local_groups, attention.o_lora_rank, attention.wo_a
    grouped = ops.grouped_output(
        heads,
        wo_a.weight.view(groups, rank, -1),
        wo_a.weight_scale_inv.view(groups, rank // BLOCK, -1),
        positions=call["positions"],
        cos_sin=cos_sin,
        settled=True,
        overlap_next=True,
    )
    return grouped.unflatten(1, (groups, rank))


def fuse_output(attention: Any, *, wo_b_form: Activation, cos_sin: Tensor, edits: Edits) -> None:
    """Send small batches through `grouped_output` and `linear`."""
    edits.set(attention, _project_wo_a=partial(_project_wo_a, attention, cos_sin))
    o_proj.fuse_o_proj(attention.wo_b, wo_b_form, edits)
