"""The hook for `hyper_connection`, and with it for DeepSeek-V4's `input_norm_quant`.

SGLang makes an HcReadCall for each boundary in each step, so that name of its module is replaced.
A layer without our mark stays the host's. So does a model's first boundary, which mixes nothing in.
"""

from typing import Any

import torch
from sglang.srt.models import deepseek_v4_boundary as boundary
from sglang.srt.models.deepseek_v4_mhc import MHC_POST_MULT_VALUE
from torch import Tensor

from mlafuse import ops
from mlafuse.formats import Activation, Quant
from mlafuse.fusions.hyper.limits import HOOK_TOKENS
from mlafuse.hosts.sglang.blocks import linears, window_prologue
from mlafuse.hosts.sglang.blocks.mlp import memory_for_the_all_reduce
from mlafuse.prove.edits import Edits

_PLAIN = Activation(Quant.NONE)


class FusedReadCall(boundary.HcReadCall):
    """The host's boundary, with a small batch in one op. `attention` says what follows it."""

    def update_and_read(
        self, update: Any, value: Tensor, residual: Any, norm: Any, **options: Any
    ) -> tuple[Tensor, Any]:
        layer, tokens = self.layer, value.shape[0]
        is_hooked = hasattr(layer, "mlafuse_input_form") and not torch.compiler.is_compiling()
        if not (is_hooked and 0 < tokens <= HOOK_TOKENS):
            return super().update_and_read(update, value, residual, norm, **options)
        ours_follows = self.attention and window_prologue.takes(layer.self_attn, self.batch, tokens)
        form = layer.mlafuse_input_form if self.attention and not ours_follows else _PLAIN
        fn, scale, base = self._parameters()
        with memory_for_the_all_reduce():  # The experts may write their sum over their input.
            made = ops.hyper_connection(
                value,
                residual.streams,
                residual.post,
                residual.comb,
                fn=fn,
                hc_scale=scale,
                hc_base=base,
                norm_weight=norm.weight,
                rms_eps=layer.rms_norm_eps,
                hc_eps=layer.hc_eps,
                norm_eps=norm.variance_epsilon,
                sinkhorn_iterations=layer.hc_sinkhorn_iters,
                post_multiplier=MHC_POST_MULT_VALUE,
                format=form,
                settled=True,
                overlap_next=ours_follows,
            )
        pair = None
        if made.quantised is not None and made.scales is not None:
            pair = linears.as_pair(form, made.quantised, made.scales)
        return made.normed, boundary.ReadState(
            streams=made.residual,
            post=made.post_mix.squeeze(-1),
            comb=made.res_mix,
            quantized=pair,
            call=self.call,
        )


def fuse_boundaries(decoder: Any, input_form: Activation | None, edits: Edits) -> None:
    """Hook the boundaries before a layer's attention and before its experts.

    With an `input_form`, SGLang's own prologue gets its input quantised as well.
    """
    edits.set(boundary, HcReadCall=FusedReadCall)
    edits.set(decoder, mlafuse_input_form=input_form or _PLAIN)
