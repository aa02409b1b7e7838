// INT4 weights in the tiles of Marlin, which are also Humming's for 16-bit activations.
//
// A nibble is the weight plus 8, and a scale is a bfloat16.
#pragma once

#include "marlin.cuh"

namespace mlafuse::moe::four_bit {

struct Int4 : ForBf16Inputs {
  using Boxes = MarlinBoxes<uint4>;

  // A group's product starts from -8 times the sum of its inputs, so no weight needs a subtraction.
  static MLAFUSE_DEVICE void add_product(Sums& sums, Boxes::Step step, const uint16_t* inputs) {
    constexpr uint32_t kSigns = 0x80008000;
    const uint4 eights = widened(0x88888888);
    const uint4 offsets{eights.x | kSigns, eights.y | kSigns, eights.z | kSigns, eights.w | kSigns};
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const uint4 pairs = ldmatrix<false>(inputs + group * kGroup);
      const uint4 x = times_bf16(pairs, {kLow, kHigh, kLow, kHigh});
      const uint4 own_scales = step.scales[group][lane / 4];
      const uint4 first = step.weights[2 * group][lane], second = step.weights[2 * group + 1][lane];
      float start[4]{};
      mma(Bf16{}, start, offsets, {x.x, x.y});
      mma(Bf16{}, start, offsets, {x.z, x.w});
#pragma unroll
      for (int band = 0; band < kTileBands; ++band) {
        float products[] = {start[0], start[1], start[2], start[3]};
        mma(Bf16{}, products, widened(word_of(first, band)), {x.x, x.y});
        mma(Bf16{}, products, widened(word_of(second, band)), {x.z, x.w});
        add_scaled(sums[band], products, unpack(Bf16{}, word_of(own_scales, band)));
      }
    }
  }

  static MLAFUSE_DEVICE void apply_factors(Sums& sums, const uint4*, const Factors&, int) {
    multiply_sums(sums, 0x1p69f);
  }

 private:
  // Pairs of 2^64 and of 2^60, for the inputs of a byte's low nibble and of its high one.
  static constexpr uint32_t kLow = 0x5f805f80, kHigh = 0x5d805d80;

  // The low byte of a bfloat16 counts in steps of 2^-133, so a nibble need not be moved within it.
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    constexpr uint32_t kNibbles = 0x000f000f;
    return {word & kNibbles, word >> 8 & kNibbles, word & kNibbles << 4, word >> 8 & kNibbles << 4};
  }
};

}  // namespace mlafuse::moe::four_bit
