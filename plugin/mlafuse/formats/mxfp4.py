"""MXFP4 experts as Humming packs them on Hopper for FP8 activations in groups of 128."""

from mlafuse.formats import moe

GROUP = 32  # inputs that share a scale
TILE_INPUTS = 64  # in a row of the packed weights
MAX_EXPONENT = 12  # Humming leaves a group's from 1 to this, and moves the rest into a factor.
# What the adapters call such experts.
PACKED_EXPERTS = "MXFP4 experts as Humming packs them for block-FP8 inputs"
MAX_TOKENS = moe.MAX_4BIT_TOKENS
