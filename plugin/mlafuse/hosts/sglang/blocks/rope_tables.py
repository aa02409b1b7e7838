"""DeepSeek-V4's RoPE tables as our ops read them: a position's cosines, and then its sines."""

from typing import Any

import torch
from torch import Tensor


class RopeTables:
    """For the first `positions` positions. Layers with the same frequencies share a table.

    SGLang's kernels read `freqs_cis`, in which cosines and sines alternate. A layer also has a
    table in our order, but with pooled rows that one is multiplied by YaRN's factor, which
    DeepSeek-V4 does not apply. So those layers get a copy, at 256 bytes a position.
    """

    def __init__(self, positions: int) -> None:
        self._positions = positions
        self._copies: dict[int, Tensor] = {}

    def of(self, attention: Any) -> Tensor:
        """The float32 table of this MQALayer."""
        if not attention.compress_ratio:
            return attention.rotary_emb.cos_sin_cache
        turns = attention.freqs_cis[: self._positions]
        if turns.data_ptr() not in self._copies:
            self._copies[turns.data_ptr()] = torch.cat([turns.real, turns.imag], dim=1)
        return self._copies[turns.data_ptr()]
