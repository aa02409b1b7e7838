// The weight format, as the kernels' policy: e4m3 with a float32 scale for each 128 x 128 weights.
#pragma once

#include "../sm90/widening.cuh"
#include "arguments.cuh"

namespace mlafuse::moe {

// Activations stay in bfloat16, so nothing is lost to quantising them.
struct BlockFp8 {
  static constexpr int kGroup = 128, kGroupBytes = 128;  // of a row, that share a scale
  static constexpr int kScaleRows = 128;
  static constexpr float kActivationFactor = kOperandFactor, kScaleFactor = kSumFactor;

  // Sixteen of a token's values: a lane's share of half a group.
  struct Operand {
    uint4 first, second;
  };

  static MLAFUSE_DEVICE float scale(const Matrices& of, int expert, int row, int group) {
    return of.scales.at<float>(expert, row / kScaleRows)[group * of.group_stride];
  }

  // A lane's share of half a group of weights, in its two rows.
  struct Weights {
    uint4 upper, lower;

    // Depends on every load.
    MLAFUSE_DEVICE uint32_t witness() const { return upper.x | lower.x; }
  };

  // `upper` and `lower` point to that half in the lane's two rows.
  static MLAFUSE_DEVICE Weights fetch(const uint8_t* upper, const uint8_t* lower) {
    const int offset = threadIdx.x % 4 * sizeof(uint4);
    return {load(upper + offset), load(lower + offset)};
  }

  // Adds the product of half a group of 16 rows and 8 tokens.
  static MLAFUSE_DEVICE void multiply(float (&sum)[4], const Weights& weights, const Operand& x) {
    const uint4 a = weights.upper, b = weights.lower;
    mma(Bf16{}, sum, widen_rows(a.x, b.x), {x.first.x, x.first.y});
    mma(Bf16{}, sum, widen_rows(a.y, b.y), {x.first.z, x.first.w});
    mma(Bf16{}, sum, widen_rows(a.z, b.z), {x.second.x, x.second.y});
    mma(Bf16{}, sum, widen_rows(a.w, b.w), {x.second.z, x.second.w});
  }

  // Multiplies by kActivationFactor.
  static MLAFUSE_DEVICE Operand magnified(const Operand& x) {
    return {magnify(x.first), magnify(x.second)};
  }

  // The lane's share of the half group that starts at `values`.
  static MLAFUSE_DEVICE Operand read(const uint16_t* values) {
    const uint16_t* own = values + threadIdx.x % 4 * 2 * kVector;
    return {load(own), load(own + kVector)};
  }
};

}  // namespace mlafuse::moe
