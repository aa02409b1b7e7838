"""MXFP4 experts as Marlin, Humming or FlashInfer lays them out on Hopper."""

from mlafuse.formats import moe

GROUP = 32  # inputs that share a scale
TILE_INPUTS = 64  # in a row of Humming's. Marlin's tiles are as for INT4.
SCALE_BLOCK_OUTPUTS = 64  # FlashInfer keeps the scales of so many outputs together.
MAX_EXPONENT = 12  # Humming leaves a group's from 1 to this, and moves the rest into a factor.
# What the adapters call such experts.
PACKED_EXPERTS = "MXFP4 experts as Humming packs them for block-FP8 inputs"
TILED_EXPERTS = "MXFP4 experts in Marlin's tiles"
INTERLEAVED_EXPERTS = "MXFP4 experts as FlashInfer interleaves them for 16-bit inputs"
MAX_TOKENS = moe.MAX_4BIT_TOKENS
