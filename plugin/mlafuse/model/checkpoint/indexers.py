"""The indexers of a sparse model. A layer without one reuses an earlier layer's selection."""

from mlafuse.model.fields import Field


def has_indexer(config: Field, index: int) -> bool:
    """Whether layer `index` selects tokens for itself. A draft layer always can."""
    layers, types, pattern = (
        config["num_hidden_layers"].number(),
        config["indexer_types"],
        config["index_topk_pattern"],
    )
    if index >= layers:
        return True
    if types:
        if len(entries := types.items()) != layers:
            raise types.expected(f"one entry for each of the {layers} layers")
        return entries[index].choice(("full", "shared")) == "full"
    if pattern:
        kinds = pattern.names() if isinstance(pattern.value, list) else list(pattern.text())
        return kinds[index : index + 1] not in (["S"], ["shared"])
    offset = config["index_skip_topk_offset"].number(2, least=0)
    return max(index - offset + 1, 0) % config["index_topk_freq"].number(1) == 0


def index_head_dim(config: Field) -> int:
    """The width of the indexer's heads."""
    return config["index_head_dim"].number(128)
