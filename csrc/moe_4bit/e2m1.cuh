// What the MXFP4 formats for 16-bit activations have in common.
//
// A code's three bits of magnitude go to the low end of a bfloat16's exponent and the top of its
// mantissa, where they are worth 2^-126 times the weight. A scale is the checkpoint's byte.
#pragma once

#include "../sm90/widening.cuh"
#include "bits.cuh"
#include "tiles.cuh"

namespace mlafuse::moe::four_bit {

struct E2m1 : ForBf16Inputs {
  // The signs and the magnitudes in a pair of bfloat16.
  static constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x01c001c0;

  static MLAFUSE_DEVICE void apply_factors(Sums& sums, const uint4*, const Factors&, int) {
    multiply_sums(sums, 0x1p126f / kOperandFactor);
  }

  // As in the hosts' kernels, the byte becomes an exponent. So 0 gives zero, and 255 infinity.
  static MLAFUSE_DEVICE float scale(uint32_t bytes, int index) {
    return __uint_as_float(byte_plus(bytes, index, 0) << 23);
  }
};

}  // namespace mlafuse::moe::four_bit
