"""Where `linear` has kernels, and where they win."""

from mlafuse.formats import Quant
from mlafuse.formats.projections import BLOCK, QUANTS

ARCHITECTURE = "sm90"
MAX_TOKENS = 32  # This is also in csrc/common/shapes.cuh.
_BLOCK_ROWS = 64  # the most that a block takes
# A block loads its weights ahead only once, so on longer rows the hosts' GEMMs are quicker.
_WINNING_ROW_BYTES = 4096


def refusal(*, architecture: str, dtype: str, quant: Quant, rows: int, columns: int) -> str | None:
    """Why there is no kernel for `rows` x `columns` weights whose input a host makes `quant`."""
    if architecture != ARCHITECTURE:
        return f"the fused o_proj exists for {ARCHITECTURE} alone, not {architecture}"
    if dtype != "bfloat16":
        return f"the fused o_proj needs bfloat16, got {dtype}"
    if quant not in QUANTS:
        return f"the fused o_proj takes {', '.join(QUANTS)}, not {quant}"
    if rows % _BLOCK_ROWS or columns % BLOCK or not columns:
        return (
            f"the fused o_proj needs multiples of {_BLOCK_ROWS} x {BLOCK} weights, "
            f"got {rows} x {columns}"
        )
    return None


def loss(*, quant: Quant, columns: int) -> str | None:
    """Why the hosts should keep such a projection, though there is a kernel for it."""
    most = _WINNING_ROW_BYTES // (2 if quant == Quant.NONE else 1)
    if columns > most:
        return f"the fused o_proj is slower with more than {most} inputs a rank, got {columns}"
    return None
