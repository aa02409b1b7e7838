// The two sums over the hidden size that a cluster needs for each tile.
//
// For each, the warps `put` their parts in shared memory and meet at a block barrier. Then warp i
// adds those of token i and `send`s the result to the blocks that need it, where it completes on an
// mbarrier. Every block adds what it receives in the same order.
//
// One buffer for each is enough, as the two alternate. A block sends for one only after it has
// received the other from all blocks, and they sent that after a barrier which followed their last
// reads of the first. No block exits before it has received all that is sent to it.
#pragma once

#include "projection.cuh"

namespace mlafuse::hyper {

// A token's total of one value from each block. All lanes of a quad call it with the same token.
MLAFUSE_DEVICE float sum_blocks(const float (&values)[kMaxClusterBlocks][kTileTokens], int blocks,
                                int token) {
  const int part = threadIdx.x % kQuadLanes;
  const auto term = [&](int i) {
    const int block = i * kQuadLanes + part;
    return block < blocks ? values[block][token] : 0.0f;
  };
  constexpr int kTerms = kMaxClusterBlocks / kQuadLanes;
  return reduce_lanes<kQuadLanes>(tree_sum<kTerms>(kTerms, term), Sum{});
}

// The projections, and the streams' sum of squares. Every block needs those of the pre mix. The
// rest go only to the token's owner, which for a tile's token i is block i.
template <int kWarps>
struct LogitExchange {
  static constexpr int kSquares = kLogits, kOwned = kLogits - kFirstPost;

  alignas(16) float pre[kMaxClusterBlocks][kTileTokens][kStreams];
  float squares[kMaxClusterBlocks][kTileTokens], owned[kMaxClusterBlocks][kOwned];
  float parts[kWarps][kTileTokens][kLogits + 4];  // padded so that `put` meets no bank twice
  Mbarrier received;

  // One thread calls this for each tile.
  MLAFUSE_DEVICE void expect(int blocks, int rank, int tokens) {
    const int floats = tokens * (kStreams + 1) + (rank < tokens ? kOwned : 0);
    received.arrive_expect_tx(blocks * floats * sizeof(float));
  }

  MLAFUSE_DEVICE void put(int warp, const Products& products, float own_squares) {
    const int quad = threadIdx.x % kWarpSize / kQuadLanes, part = threadIdx.x % kQuadLanes;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      parts[warp][2 * part][tile * kTileTokens + quad] = products.value[tile][0];
      parts[warp][2 * part + 1][tile * kTileTokens + quad] = products.value[tile][1];
    }
    const float sum = reduce_lanes<kQuadLanes>(own_squares, Sum{});
    if (part == 0) parts[warp][quad][kSquares] = sum;
  }

  MLAFUSE_DEVICE void send(int blocks, int rank, int token) {
    const int lane = threadIdx.x % kWarpSize, index = min(lane, int(kSquares));
    const uint32_t sum = __float_as_uint(
        tree_sum<kWarps>(kWarps, [&](int warp) { return parts[warp][token][index]; }));
    const uint4 of_pre{shuffle(sum, 0), shuffle(sum, 1), shuffle(sum, 2), shuffle(sum, 3)};
    const uint32_t of_squares = shuffle(sum, kSquares);
    if (lane >= kFirstPost && lane < kLogits) {
      received.store_remote(&owned[rank][lane - kFirstPost], sum, token);
    }
    if (lane < blocks) {
      received.store_remote(pre[rank][token], of_pre, lane);
      received.store_remote(&squares[rank][token], of_squares, lane);
    }
  }

  MLAFUSE_DEVICE float total_of_pre(int blocks, int token, int stream) const {
    return tree_sum<kMaxClusterBlocks>(blocks, [&](int i) { return pre[i][token][stream]; });
  }

  MLAFUSE_DEVICE float total_of_owned(int blocks, int logit) const {
    return tree_sum<kMaxClusterBlocks>(blocks, [&](int i) { return owned[i][logit - kFirstPost]; });
  }
};

// The collapsed row's sum of squares. The largest magnitudes stay in the block, which holds whole
// FP8 groups.
template <int kWarps>
struct NormExchange {
  float squares[kMaxClusterBlocks][kTileTokens];
  float parts[kWarps][kTileTokens], magnitudes[kWarps][kTileTokens];
  Mbarrier received;

  // One thread calls this for each tile.
  MLAFUSE_DEVICE void expect(int blocks, int tokens) {
    received.arrive_expect_tx(blocks * tokens * sizeof(float));
  }

  MLAFUSE_DEVICE void put(int warp, int token, float own_squares, float own_largest) {
    const float sum = reduce_lanes<kQuadLanes>(own_squares, Sum{});
    const float largest = reduce_lanes<kQuadLanes>(own_largest, Max{});
    if (threadIdx.x % kQuadLanes == 0) parts[warp][token] = sum, magnitudes[warp][token] = largest;
  }

  MLAFUSE_DEVICE void send(int blocks, int rank, int token) {
    const int lane = threadIdx.x % kWarpSize;
    const float sum = tree_sum<kWarps>(kWarps, [&](int warp) { return parts[warp][token]; });
    if (lane < blocks) received.store_remote(&squares[rank][token], __float_as_uint(sum), lane);
  }

  // The largest magnitude in the FP8 group that holds the warp's columns.
  MLAFUSE_DEVICE float largest_of_group(int warp, int token) const {
    static_assert(kGroupColumns == kQuadLanes * kWarpColumns);
    const int other = warp / kQuadLanes * kQuadLanes + threadIdx.x % kQuadLanes;
    return reduce_lanes<kQuadLanes>(magnitudes[other][token], Max{});
  }
};

}  // namespace mlafuse::hyper
