"""Puts a plan's hooks into DeepSeek-V4's layers. It is imported only for such a model."""

from collections.abc import Sequence
from typing import Any

from mlafuse.fusions import Fusion
from mlafuse.fusions.norm_quant.spec import shares_input
from mlafuse.hosts.sglang.blocks import (
    hyper,
    mlp,
    norms,
    window_decode,
    window_output,
    window_prologue,
)
from mlafuse.hosts.sglang.blocks.describe_windowed import query_linears
from mlafuse.hosts.sglang.blocks.rope_tables import RopeTables
from mlafuse.plan import LayerPlan, Plan
from mlafuse.prove.edits import Edits


def apply(runner: Any, decoders: Sequence[Any], plan: Plan, edits: Edits) -> None:
    """Hook each of these layers as `plan` says."""
    tables = RopeTables(positions=runner.req_to_token_pool.row_width)
    for decoder, planned in zip(decoders, plan.layers, strict=True):
        if planned.layer.windowed:
            _hook_layer(decoder, planned, tables, edits)


def _hook_layer(decoder: Any, plan: LayerPlan, tables: RopeTables, edits: Edits) -> None:
    layer, attention = plan.layer, decoder.self_attn
    assert layer.windowed
    if plan.has(Fusion.HYPER_CONNECTION):
        hyper.fuse_boundaries(decoder, plan.fusions[Fusion.INPUT_NORM_QUANT].emits, edits)
    if plan.has(Fusion.WINDOW_PROJECTIONS):
        window_prologue.fuse_projections(
            attention, layer, cos_sin=tables.of(attention), edits=edits
        )
    if form := plan.fusions[Fusion.Q_NORM_QUANT].emits:
        linears, (lead, *others) = query_linears(attention), layer.query_readers
        takers = [lead, *(reader for reader in others if shares_input(lead, reader))]
        norms.fuse_norm(
            attention.q_norm,
            form,
            [linears[reader.name] for reader in takers],
            edits,
            shared=attention.indexer is not None,  # The indexer asks its input for a shape.
            shared_up_to=0,
        )
    if plan.has(Fusion.WINDOW_ATTENTION):
        window_decode.fuse_attention(attention, edits)
    if plan.has(Fusion.GROUPED_OUTPUT):
        window_output.fuse_output(
            attention, wo_b_form=layer.windowed.wo_b.form, cos_sin=tables.of(attention), edits=edits
        )
    mlp.fuse_moe(decoder, plan, edits)
