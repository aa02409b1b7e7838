"""A fault in decode alone, which a test turns on in a running server by making a file."""

import os

from mlafuse import ops

SWITCH_VARIABLE = "PLANTED_FAULT_FILE"
_DECODE_TOKENS = 8  # Every prompt is longer.


def plant():
    """While the file exists, small batches get the other RoPE style."""
    right = ops.rope_store

    def rope_store(first, *arguments, neox, **options):
        wrong = len(first) <= _DECODE_TOKENS and os.path.exists(os.environ[SWITCH_VARIABLE])
        return right(first, *arguments, neox=neox != wrong, **options)

    ops.rope_store = rope_store
