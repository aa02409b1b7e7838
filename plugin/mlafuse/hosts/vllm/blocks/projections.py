"""Small decode batches: the projections too, through `decode_prologue`.

A compiled graph serves every batch size, so the choice is made inside one op. For any other batch
that op launches what the graph would have held: our norms, and the host's GEMMs.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from mlafuse import ops
from mlafuse.formats import Activation, Quant, ScaleLayout
from mlafuse.formats.projections import MAX_TOKENS
from mlafuse.hosts.vllm.blocks.linears import kernel_of, size_of
from mlafuse.hosts.vllm.blocks.norms import Emitter, Normed
from mlafuse.hosts.vllm.passes.graphs import call, output, spent, substitute, value
from mlafuse.hosts.vllm.passes.norm_quant import Norm, is_rows


class Input(NamedTuple):
    """A layer's input. With a `weight`, its norm is still to be done, and so is the add."""

    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    eps: float = 0.0


def input_of(hidden_states: Any) -> Input:
    """What a decoder layer hands its attention, whichever kernel has the norm."""
    return hidden_states if isinstance(hidden_states, Input) else Input(hidden_states)


def deferred(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Input:
    """The Emitter that leaves an uncompiled layer's input norm to the attention that follows."""
    return Input(x, residual, weight, eps)


def is_small(metadata: Any, tokens: int) -> bool:
    """Whether `decode_prologue` takes this batch. A piecewise graph serves batches of any kind."""
    return (
        tokens <= MAX_TOKENS
        and metadata is not None
        and metadata.num_decode_tokens >= metadata.num_actual_tokens > 0
        and get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE
    )


def weights_of(linear: Any, form: Activation) -> tuple[Tensor, Tensor | None, str]:
    """A linear layer as `decode_prologue` takes it."""
    if form.quant == Quant.NONE:
        return linear.weight, None, str(form)
    held, (rows, _) = kernel_of(linear)._get_layer_params(linear), size_of(linear)
    if form.quant == Quant.FP8_GROUP128:
        padded = len(held.weight) > rows  # ModelOpt fills the last block of rows with zeros.
        return held.weight[:rows] if padded else held.weight, held.block_scale, str(form)
    weight, scales = held[0].T, held[1].view(-1)
    return weight, scales.expand(len(weight)), str(form)


def _multiplier(linear: Any, form: Activation) -> Callable[[Any], Tensor]:
    """A linear layer as a function. DeepGEMM, which takes TMA scales, is called as in a graph.

    The module's way down to that GEMM takes Python several times as long as the call itself.
    """
    if form.layout != ScaleLayout.TMA or len(linear.weight) != size_of(linear)[0]:
        return lambda x: linear(x)[0]
    kernel = kernel_of(linear)
    scales = kernel._get_layer_params(linear).block_scale_attr

    def multiply(x: Any) -> Tensor:
        if not isinstance(x, Normed):
            return linear(x)[0]
        return kernel.apply_block_scaled_mm(x.data, linear.weight, x.scale, getattr(linear, scales))

    return multiply


@dataclass(frozen=True)
class Projections:
    """Both ways through the A projection and `q_b_proj` of `owner`."""

    owner: Any
    forms: tuple[Activation, Activation]
    emitters: tuple[Emitter, Emitter]  # for the input norm and the q norm
    index_form: Activation | None = None  # that of the indexer's `wq_b`, if the op includes it

    def normed(self, given: Input) -> Any:
        """The A projection's input."""
        if given.weight is None:
            return given.x
        return self.emitters[0](given.x, given.weight, given.eps, given.residual)

    def q_normed(self, q_latent: Tensor) -> Any:
        """`q_b_proj`'s input."""
        norm = self.owner.q_a_layernorm
        return self.emitters[1](q_latent, norm.weight, norm.variance_epsilon, None)

    def separate(self, given: Input) -> tuple[Tensor, Tensor]:
        """The query and the latents, by our norms and the host's GEMMs."""
        a_projection, q_b_proj = self._multipliers
        latents = a_projection(self.normed(given))
        return q_b_proj(self.q_normed(latents[:, : self.owner.q_lora_rank])), latents

    @cached_property
    def _multipliers(self) -> list[Callable[[Any], Tensor]]:
        linears = self.owner.fused_qkv_a_proj, self.owner.q_b_proj
        return list(map(_multiplier, linears, self.forms))

    def fused(self, given: Input, **rest: Any) -> None:
        """`decode_prologue`, with `rest` as for `rope_store`."""
        owner = self.owner
        q_norm, kv_norm = owner.q_a_layernorm, owner.kv_a_layernorm
        ops.decode_prologue(
            given.x,
            weights_of(owner.fused_qkv_a_proj, self.forms[0]),
            (q_norm.weight, q_norm.variance_epsilon),
            weights_of(owner.q_b_proj, self.forms[1]),
            (kv_norm.weight, kv_norm.variance_epsilon),
            input_norm=None if given.weight is None else (given.weight, given.eps),
            residual=given.residual,
            **rest,
        )


def _fits(norm: Norm) -> bool:
    x, *rest = (value(node) for node in (norm.x, norm.residual, norm.weight) if node)
    return x.dim() == 2 and all(
        tensor.dtype == x.dtype and is_rows(tensor) for tensor in (x, *rest)
    )


def fold_norms(graph: fx.Graph, norms: Iterable[Norm]) -> int:
    """Move each norm that only `mlafuse::vllm_project` reads into that op. Returns how many.

    The host's all-reduce fusion has by now taken the norms that it wants.
    """
    ours, count = torch.ops.mlafuse, 0
    for norm in reversed(list(norms)):  # Rewriting one replaces a sum that the next reads.
        reader, *others = norm.normed.users
        if others or reader.target is not ours.vllm_project.default or not _fits(norm):
            continue
        _, _, _, _, positions, name, sizes, folds = reader.args
        if not folds or any(user < reader for user in (norm.total.users if norm.total else ())):
            continue
        x, residual = norm.x, norm.residual
        if residual and not spent(residual) and spent(x):
            x, residual = residual, x
        given: dict[str, Any] = {"x": x, "residual": residual, "weight": norm.weight}
        given |= {"eps": norm.eps, "positions": positions, "layer_name": name}
        given |= {"sizes": sizes, "folds": True}
        with graph.inserting_before(reader):
            if residual:
                fused = call(graph, auto_functionalized, ours.vllm_add_project.default, **given)
                substitute(norm.total, call(graph, operator.getitem, fused, 3))
            else:
                fused = call(graph, ours.vllm_project.default, *given.values())
            for index in range(3):
                if old := output(reader, index):
                    old.replace_all_uses_with(call(graph, operator.getitem, fused, index))
        count += 1
    graph.eliminate_dead_code()
    return count
