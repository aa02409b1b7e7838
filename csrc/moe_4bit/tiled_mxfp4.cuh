// MXFP4 weights in Marlin's tiles.
//
// A quad has a scale for each of its 8 rows among 64, in two words of two bands each: their upper
// rows first, then their lower ones.
#pragma once

#include "e2m1.cuh"
#include "marlin.cuh"

namespace mlafuse::moe::four_bit {

struct TiledMxfp4 : E2m1 {
  using Boxes = MarlinBoxes<uint2>;

  static MLAFUSE_DEVICE void add_product(Sums& sums, Boxes::Step step, const uint16_t* inputs) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const uint4 x = magnify(ldmatrix<false>(inputs + group * kGroup));
      const uint2 eight = step.scales[group][lane / 4];
      const uint4 first = step.weights[2 * group][lane], second = step.weights[2 * group + 1][lane];
#pragma unroll
      for (int band = 0; band < kTileBands; ++band) {
        float products[4]{};
        mma(Bf16{}, products, widened(word_of(first, band)), {x.x, x.y});
        mma(Bf16{}, products, widened(word_of(second, band)), {x.z, x.w});
        const uint32_t bytes = band < 2 ? eight.x : eight.y;
        add_scaled(sums[band], products, {scale(bytes, band % 2), scale(bytes, band % 2 + 2)});
      }
    }
  }

 private:
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    return {pair<0>(word), pair<0>(word >> 8), pair<4>(word), pair<4>(word >> 8)};
  }

  // Of the nibble at kBit in each half. One product makes two copies of it: the first has its
  // magnitude at the low end of a bfloat16's exponent, and the second its sign in place.
  template <int kBit>
  static MLAFUSE_DEVICE uint32_t pair(uint32_t word) {
    return (word & 0x000f000f << kBit) * (0x1040 >> kBit) & (kSigns | kMagnitudes);
  }
};

}  // namespace mlafuse::moe::four_bit
