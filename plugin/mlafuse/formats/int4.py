"""INT4 experts as both hosts repack them."""

from mlafuse.formats import moe

GROUP = 32  # inputs that share a scale
TILE_INPUTS = 16  # in a row of the tiles
ZERO = 8  # the nibble of a weight of 0
# What the adapters call such experts, whether Marlin or Humming multiplies them.
TILED_EXPERTS = "INT4 experts in Marlin's tiles"
MAX_TOKENS = moe.MAX_4BIT_TOKENS
