"""A norm, and the linear layers that read it, each by its real GEMM."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mlafuse.fusions import Fusion
from mlafuse.hosts.sglang import describe
from mlafuse.hosts.sglang.cases.batch import Batch
from mlafuse.plan import LayerPlan
from mlafuse.prove.proof import Results, kept


def alone(decoder: Any, plan: LayerPlan, fusion: Fusion, batch: Batch) -> Results:
    """The norm of `fusion`. The q norm reads a slice of the A projection's output."""
    layer = decoder.self_attn
    seen: dict[str, Tensor] = {}
    with batch.running([decoder.input_layernorm, layer]):
        if fusion == Fusion.INPUT_NORM_QUANT:
            normed = normed_input(decoder, plan, batch, seen)
        else:
            width = layer.q_lora_rank + layer.kv_lora_rank + layer.qk_rope_head_dim
            normed = layer.q_a_layernorm(batch.rows(width, seed=0)[:, : layer.q_lora_rank])
        return kept(seen | read_by(describe.readers(layer, fusion), normed))


def normed_input(decoder: Any, plan: LayerPlan, batch: Batch, seen: dict[str, Tensor]) -> Any:
    """The input norm's output. Every layer but the first adds a residual, which joins `seen`."""
    x = batch.rows(plan.layer.hidden_size, seed=0)
    if not plan.layer.index:
        return decoder.input_layernorm(x)
    normed, seen["residual"] = decoder.input_layernorm(x, batch.rows(x.shape[1], seed=1), None)
    return normed


def read_by(linears: Mapping[str, Any], normed: Any) -> dict[str, Tensor]:
    """What each of these linear layers makes of a norm's output."""
    return {f"{name}'s output": linear(normed)[0] for name, linear in linears.items()}
