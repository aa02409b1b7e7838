"""Faults that both hosts' tests plant in the indexer's part of `decode_prologue`."""

from unittest.mock import patch

from mlafuse import ops

# Name: the wrong fields that a hook gives the op, and the result that the proof must name.
FAULTS = {
    "RoPE style": (lambda index: {"neox": not index.neox}, "weighted index query"),
    "Hadamard": (lambda index: {"hadamard": not index.hadamard}, "weighted index query"),
    "norm": (lambda index: {"norm_bias": index.norm_bias + 0.3}, "cached index key"),
    "scale": (lambda index: {"softmax_scale": index.softmax_scale * 1.1}, "times the host's"),
    "weights from the key's rows": (
        lambda index: {"weights_proj": index.key_proj[0][: len(index.weights_proj)]},
        "weighted index query",
    ),
}


def planted(name):
    right, (wrong, _) = ops.decode_prologue, FAULTS[name]

    def faulty(*arguments, index=None, **options):
        right(*arguments, index=index and index._replace(**wrong(index)), **options)

    return patch.object(ops, "decode_prologue", faulty)
