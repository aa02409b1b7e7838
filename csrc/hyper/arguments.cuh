// What `hyper_connection` is given, and how its work is divided.
#pragma once

#include "../common/fp8.cuh"
#include "../sm90/clusters.cuh"

namespace mlafuse {

struct HyperConnection {
  View x, residual, post_mix, res_mix;
  View fn;  // the projection's weights, [kLogits, kStreams * hidden]
  View next_residual, next_post_mix, next_res_mix, normed, quantised, scales;
  const float *scale, *base;  // of the logits: one scale for each mix, and one base for each logit
  const uint16_t* norm_weight;
  Quantiser quantiser;
  float rms_epsilon, mix_epsilon, norm_epsilon, post_multiplier;
  int32_t iterations, tokens, hidden;
  int32_t in_float;       // whether the projection is in float32, or on the tensor cores
  int32_t packed_scales;  // whether the FP8 scales are exponents, four to a word
  int32_t settled;        // whether the weights may be read while earlier kernels run
  int32_t overlap_next;   // whether the next kernel may start as soon as the last one has ended
  int32_t tile_tokens;    // set by the launcher
};

namespace hyper {

// A token's logits are those of the pre mix, the post mix and then the residual mix, row by row.
constexpr int kStreams = 4, kFirstPost = kStreams, kFirstRes = 2 * kStreams;
constexpr int kLogits = kFirstRes + kStreams * kStreams;
constexpr int kGroupColumns = 128;  // that share an FP8 scale

// A warp takes 32 columns of a tile's tokens. As in an mma's second operand, each token has a quad
// of lanes, and each of those a vector of every stream.
constexpr int kQuadLanes = 4, kTileTokens = kWarpSize / kQuadLanes;
constexpr int kWarpColumns = kQuadLanes * kVector;

// The tokens that a cluster takes in one round.
struct Tile {
  int first, count;  // There is no such round if `count` is not positive.

  MLAFUSE_DEVICE Tile(const HyperConnection& p, int blocks, int round) {
    first = (blockIdx.x / blocks + round * (gridDim.x / blocks)) * p.tile_tokens;
    count = min(p.tile_tokens, p.tokens - first);
  }
};

// Adds term(0) to term(count - 1) in a fixed tree. There are at most kMost, a power of two.
template <int kMost, class Term>
MLAFUSE_DEVICE float tree_sum(int count, Term term, int first = 0) {
  if constexpr (kMost == 1) {
    return first < count ? term(first) : 0.0f;
  } else {
    return tree_sum<kMost / 2>(count, term, first) +
           tree_sum<kMost / 2>(count, term, first + kMost / 2);
  }
}

}  // namespace hyper
}  // namespace mlafuse
