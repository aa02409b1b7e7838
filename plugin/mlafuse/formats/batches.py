"""The batch sizes at which a layer must be tried, for each of its kernels to have run."""

# Ascending, and the fewest that fall on both sides of every switch by the number of tokens. The
# middle ones fill no tile, so they also try the padding of rows and of scales.
#
# `rope_store` and `concat_k` also switch by tokens times heads, which no fixed batch settles for
# every model. The last size is past those switches from 64 heads a rank. The trials reach
# them whatever the model.
BATCHES: tuple[int, ...] = (
    1,  # The projections' blocks stage a single token themselves.
    5,  # From 2 to 8, a kernel stages the tokens, and the projections multiply one tile.
    13,  # From 9 to 16 they multiply two.
    32,  # From 17 they multiply four. Of their batches, only this has swap_ab's usual rule.
    67,  # The separate ops serve. From 65 to 384 a wide norm takes a block a row, not a cluster.
    2048,  # From 768 a store takes a warp a token. From 2,048 a narrow norm halves its threads.
)
# A batch with prompts goes through the separate ops at any size. This one has swap_ab's other rule.
SMALL_MIXED_BATCH = 23
