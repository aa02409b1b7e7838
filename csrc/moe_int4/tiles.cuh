// INT4 weights in the tiles of Marlin, which are also Humming's for 16-bit activations.
//
// A tile is 64 outputs by 16 inputs, as 16 bytes for each lane: a word for each 16 outputs, whose
// nibbles are the lane's share of `mma`'s A operand, plus 8. Two tiles are a group, with a bfloat16
// scale for each output. An expert's tiles lie by their inputs first, and so do its scales.
#pragma once

#include "../moe/routing.cuh"

namespace mlafuse::moe::int4 {

constexpr int kTileOutputs = 64, kGroup = 32, kGroupTiles = 2, kWords = 4;
constexpr int kPieces = kGroup / kVector;  // of 16 bytes, in a token's share of a group

using Sums = float[kWords][4];  // 64 outputs by 8 tokens, as the accumulators of four `mma`

// The output, within a tile, and the column that `sums[word][i]` belongs to.
MLAFUSE_DEVICE int output_of(int word, int i) {
  return 16 * word + threadIdx.x % kWarpSize / 4 + i / 2 * 8;
}

MLAFUSE_DEVICE int column_of(int i) { return threadIdx.x % 4 * 2 + i % 2; }

// A group of 64 outputs in shared memory. A warp copies it for itself.
struct Weights {
  uint4 tiles[kGroupTiles][kWarpSize];
  uint4 scales[kTileOutputs / kVector];  // for each quad

  MLAFUSE_DEVICE void fetch(const Matrices& of, int expert, int group, int first_output) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kGroupTiles; ++i) {
      const uint32_t* words = of.weights.at<uint32_t>(expert, group * kGroupTiles + i);
      cp_async_alone(&tiles[i][lane], words + 2 * first_output + kWords * lane);
    }
    if (lane >= kTileOutputs / kVector) return;
    cp_async_alone(scales + lane, of.scales.at<uint16_t>(expert, group) + first_output + kVector * lane);
  }
};

// A group of up to 8 tokens' values in shared memory: [kPieces][columns].
struct Inputs {
  uint4* pieces;
  int columns;

  static __host__ __device__ int bytes(int columns) { return kPieces * columns * sizeof(uint4); }

  // `values` is the group's start in this lane's column, which is `lane % 8`.
  MLAFUSE_DEVICE void fetch(const uint16_t* values, int count) const {
    const int lane = threadIdx.x % kWarpSize, column = lane % kTileTokens, piece = lane / kTileTokens;
    if (column < count) cp_async_alone(pieces + piece * columns + column, values + piece * kVector);
  }

  // A column without a token repeats the last one, and its sums are dropped.
  MLAFUSE_DEVICE uint4 read(int count) const {
    const int lane = threadIdx.x % kWarpSize;
    return ldmatrix<false>(pieces + lane / kTileTokens * columns + min(lane % kTileTokens, count - 1));
  }
};

// A nibble below 0x4300 is a bfloat16 of 136 more than its weight. So a group's product starts from
// -136 times the sum of its inputs, and no weight needs a subtraction.
struct Operand {
  uint4 x;
  float start[4]{};

  MLAFUSE_DEVICE explicit Operand(uint4 x) : x(x) {
    constexpr uint32_t kMinus136 = 0xc308c308;
    const uint4 offsets{kMinus136, kMinus136, kMinus136, kMinus136};
    mma(Bf16{}, start, offsets, {x.x, x.y});
    mma(Bf16{}, start, offsets, {x.z, x.w});
  }

  MLAFUSE_DEVICE void add_product(Sums& sums, const Weights& weights) const {
    const int lane = threadIdx.x % kWarpSize;
    const uint4 first = weights.tiles[0][lane], second = weights.tiles[1][lane];
    const uint4 scales = weights.scales[lane / 4];
    add_word(sums[0], first.x, second.x, scales.x);
    add_word(sums[1], first.y, second.y, scales.y);
    add_word(sums[2], first.z, second.z, scales.z);
    add_word(sums[3], first.w, second.w, scales.w);
  }

 private:
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    const auto pair = [word](int shift) { return (word >> shift & 0x000f000f) | 0x43004300; };
    return {pair(0), pair(8), pair(4), pair(12)};
  }

  MLAFUSE_DEVICE void add_word(float (&sums)[4], uint32_t first, uint32_t second,
                               uint32_t both_scales) const {
    float products[] = {start[0], start[1], start[2], start[3]};
    mma(Bf16{}, products, widened(first), {x.x, x.y});
    mma(Bf16{}, products, widened(second), {x.z, x.w});
    const float2 scales = unpack(Bf16{}, both_scales);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(products[i], i < 2 ? scales.x : scales.y, sums[i]);
  }
};

// The shared expert is in bfloat16. Adds the product of a group of 16 rows and 8 tokens. Each
// argument is the lane's eight neighbouring values: in its two rows, and of its token.
MLAFUSE_DEVICE void add_plain_product(float (&sums)[4], uint4 upper, uint4 lower, uint4 x) {
  mma(Bf16{}, sums, {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
  mma(Bf16{}, sums, {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
}

// The activations are [visits, columns, width].
MLAFUSE_DEVICE uint16_t* activations_of(const Block& p, int visit, int column) {
  return p.activations + (visit * p.columns() + column) * p.width;
}

}  // namespace mlafuse::moe::int4
