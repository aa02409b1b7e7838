"""Describe a layer of DeepSeek-V4 as a host's adapter would."""

from dataclasses import replace

from mlafuse.hosts.prediction import Prediction
from mlafuse.hosts.vllm.rules.windowed import SIDE_PROJECTIONS
from mlafuse.model.checkpoint.indexers import index_head_dim
from mlafuse.model.checkpoint.modules import attention_module
from mlafuse.model.families.deepseek_v4 import SELECTING_RATIO, windowed_shape
from mlafuse.model.layer import HyperConnections, Indexer, Layer, Projection, Windowed


def as_windowed(layer: Layer, host: Prediction) -> Layer:
    """`layer`, which was read as if it had MLA, with its own attention and residual."""
    model, config, mla = host.model, host.model.config, layer.mla
    assert mla and mla.q_b_proj
    shape = windowed_shape(config, layer.index, ranks=host.options.attention_ranks)

    def projection(name: str, outputs: int, inputs: int) -> Projection:
        module = replace(attention_module(model, layer.index, name), shape=(outputs, inputs))
        return host.projection(module, host.scheme(module, layer.draft))

    indexer, side_widths = None, list[int]()
    if shape.compress_ratio == SELECTING_RATIO:
        heads, width = config["index_n_heads"].number(64), index_head_dim(config)
        indexer = Indexer(
            heads, width, projection("indexer.wq_b", heads * width, shape.q_lora_rank)
        )
        # A compressor makes a value and a score. These pool overlapping runs, and make two of each.
        side_widths = [4 * shape.head_dim, 4 * width, heads]
    elif shape.compress_ratio > 1:
        side_widths = [2 * shape.head_dim]
    grouped = shape.o_groups * shape.o_lora_rank
    windowed = Windowed(
        shape=shape,
        cache=mla.cache,
        wq_b=mla.q_b_proj,
        wo_a=projection("wo_a", grouped, shape.num_heads * shape.head_dim // shape.o_groups),
        wo_b=projection("wo_b", layer.hidden_size, grouped),
        side_widths=tuple(side_widths),
        indexer=indexer,
        selected=config["index_topk"].number(512) if indexer else 0,
    )
    return replace(
        layer,
        inputs=(*layer.inputs, *map(Projection, SIDE_PROJECTIONS[: len(side_widths)])),
        mla=None,
        windowed=windowed,
        hyper=HyperConnections(
            streams=config["hc_mult"].number(4),
            sinkhorn_iterations=config["hc_sinkhorn_iters"].number(20),
        ),
    )
