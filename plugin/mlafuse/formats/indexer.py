"""The heads and the key cache of sparse attention's indexer."""

WIDTH = 128
ROPE_WIDTH = 64  # the leading values of a head
# A page holds its tokens' FP8 keys, then one float32 scale for each.
TOKEN_BYTES = WIDTH + 4


def refusal(width: int, rope_width: int) -> str | None:
    """Why the `indexer` op cannot take such heads."""
    if (width, rope_width) != (WIDTH, ROPE_WIDTH):
        return (
            f"the indexer needs heads of {WIDTH} with a RoPE width of {ROPE_WIDTH}, "
            f"got {width} and {rope_width}"
        )
    return None
