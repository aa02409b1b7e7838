// MXFP4 weights in Marlin's tiles.
//
// A scale is the checkpoint's byte. A quad has one for each of its 8 rows among 64, in two words
// of two bands each: their upper rows first, then their lower ones.
#pragma once

#include "../sm90/widening.cuh"
#include "bits.cuh"
#include "marlin.cuh"

namespace mlafuse::moe::four_bit {

struct TiledMxfp4 : MarlinTiles {
  static constexpr int kScaleBytes = 1;

  using Scales = uint2[kStepGroups][kWarpSize / 4];

  static MLAFUSE_DEVICE void add_product(Sums& sums, const Weights& tiles, const Scales& scales,
                                         const uint16_t* inputs) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const uint4 x = magnify(ldmatrix<false>(inputs + group * kGroup));
      const uint2 eight = scales[group][lane / 4];
      const uint4 first = tiles[2 * group][lane], second = tiles[2 * group + 1][lane];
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

  static MLAFUSE_DEVICE void apply_factors(Sums& sums, const uint4*, const Factors&, int) {
    multiply_sums(sums, 0x1p126f / kOperandFactor);
  }

 private:
  // Eight bfloat16 of 2^-126 times the weights.
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    return {pair<0>(word), pair<0>(word >> 8), pair<4>(word), pair<4>(word >> 8)};
  }

  // Of the nibble at kBit in each half. One product makes two copies of it: the first has its
  // magnitude at the low end of a bfloat16's exponent, and the second its sign in place.
  template <int kBit>
  static MLAFUSE_DEVICE uint32_t pair(uint32_t word) {
    return (word & 0x000f000f << kBit) * (0x1040 >> kBit) & 0x81c081c0;
  }

  // As in Marlin, the byte becomes an exponent. So 0 gives zero, and 255 infinity.
  static MLAFUSE_DEVICE float scale(uint32_t bytes, int index) {
    return __uint_as_float(byte_plus(bytes, index, 0) << 23);
  }
};

}  // namespace mlafuse::moe::four_bit
