"""The fused ops. They trace under torch.compile, replay in CUDA graphs and accept zero tokens."""

from mlafuse.formats.moe import Routing, Scoring
from mlafuse.fusions.attention.call import Context
from mlafuse.fusions.attention.op import decode_attention
from mlafuse.fusions.concat_k.op import concat_k
from mlafuse.fusions.gather_kv.op import gather_kv
from mlafuse.fusions.grouped_output.op import grouped_output
from mlafuse.fusions.hyper.op import hyper_connection
from mlafuse.fusions.indexer.op import indexer
from mlafuse.fusions.linear.op import linear
from mlafuse.fusions.moe.call import Mlp
from mlafuse.fusions.moe.op import mlp, moe_block
from mlafuse.fusions.moe_4bit.call import (
    InterleavedMxfp4Experts,
    Mxfp4Experts,
    PlainMlp,
    TiledMxfp4Experts,
)
from mlafuse.fusions.moe_4bit.op import int4_moe_block, mxfp4_moe_block
from mlafuse.fusions.moe_sum.op import moe_sum
from mlafuse.fusions.norm_quant.op import norm_quant
from mlafuse.fusions.prefill.op import sparse_attention
from mlafuse.fusions.projections.call import Index
from mlafuse.fusions.projections.op import decode_prologue
from mlafuse.fusions.rope_store.op import rope_store
from mlafuse.fusions.silu_quant.op import silu_quant
from mlafuse.fusions.store_kv.op import store_kv
from mlafuse.fusions.window_attention.call import CacheRows
from mlafuse.fusions.window_attention.op import window_attention
from mlafuse.fusions.window_projections.op import input_projections, window_query

__all__ = [
    "CacheRows",
    "Context",
    "Index",
    "InterleavedMxfp4Experts",
    "Mlp",
    "Mxfp4Experts",
    "PlainMlp",
    "Routing",
    "Scoring",
    "TiledMxfp4Experts",
    "concat_k",
    "decode_attention",
    "decode_prologue",
    "gather_kv",
    "grouped_output",
    "hyper_connection",
    "indexer",
    "input_projections",
    "int4_moe_block",
    "linear",
    "mlp",
    "moe_block",
    "moe_sum",
    "mxfp4_moe_block",
    "norm_quant",
    "rope_store",
    "silu_quant",
    "sparse_attention",
    "store_kv",
    "window_attention",
    "window_query",
]
