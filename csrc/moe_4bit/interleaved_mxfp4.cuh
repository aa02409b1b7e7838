// MXFP4 weights as FlashInfer interleaves them for CUTLASS's GEMM with 16-bit activations.
//
// A word is a lane's share of `mma`'s A operand. Of a group's 16 bytes in a row, each lane of a
// quad has four: in a band's upper row for the first 16 inputs, and in its lower row for the rest.
#pragma once

#include "e2m1.cuh"
#include "row_boxes.cuh"

namespace mlafuse::moe::four_bit {

struct InterleavedMxfp4 : E2m1 {
  using Boxes = RowBoxes;

  static MLAFUSE_DEVICE void add_product(Sums& sums, Boxes::Step step, const uint16_t* inputs) {
    uint4 x[kStepGroups];
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      x[group] = magnify(ldmatrix<false>(inputs + group * kGroup));
    }
#pragma unroll
    for (int band = 0; band < kTileBands; ++band) {
      const uint4 words = step.words(band);
      const uint32_t upper = step.scales(band, false), lower = step.scales(band, true);
#pragma unroll
      for (int group = 0; group < kStepGroups; ++group) {
        float products[4]{};
        mma(Bf16{}, products, widened(word_of(words, 2 * group)), {x[group].x, x[group].y});
        mma(Bf16{}, products, widened(word_of(words, 2 * group + 1)), {x[group].z, x[group].w});
        add_scaled(sums[band], products, {scale(upper, group), scale(lower, group)});
      }
    }
  }

 private:
  // Three pairs lie as they are wanted, 3 bits apart. The fourth has the bits that they leave.
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    constexpr uint32_t kPair = kSigns | kMagnitudes, kMantissas = 0x00400040;
    const uint32_t exponents = word >> 3 & (kMagnitudes ^ kMantissas);
    const uint32_t fourth = (word << 1 & kSigns) | exponents | (word >> 7 & kMantissas);
    return {word & kPair, word << 3 & kPair, word << 6 & kPair, fourth};
  }
};

}  // namespace mlafuse::moe::four_bit
