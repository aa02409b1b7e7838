// Turns e4m3 into bfloat16 for the tensor cores, with three integer instructions for two values.
//
// A value's seven low bits become the low bits of a bfloat16's exponent and the high bits of its
// mantissa, which gives the value times 2^-120 exactly. The other operand and the sums make up for
// that between them. So the other operand is never quantised, and keeps bfloat16's range up to
// 2^63. The NaN codes are read as 480 and -480.
#pragma once

#include "primitives.cuh"

namespace mlafuse {

constexpr float kOperandFactor = 0x1p64f, kSumFactor = 0x1p56f;

// Eight bfloat16 values times kOperandFactor.
MLAFUSE_DEVICE uint4 magnify(uint4 values) {
  const uint32_t both = __float_as_uint(kOperandFactor) >> 16 | __float_as_uint(kOperandFactor);
  return times_bf16(values, {both, both, both, both});
}

template <int kLow, int kHigh>
MLAFUSE_DEVICE uint32_t widen_pair(uint32_t codes) {
  return sign_extend_bytes<kLow, kHigh>(codes) << 4 & 0x87f087f0;
}

// The A operand of `mma`, from four neighbouring values in each of the lane's two rows. Those are
// not the columns that the instruction names, so the B operand must be read in the same order.
MLAFUSE_DEVICE uint4 widen_rows(uint32_t upper, uint32_t lower) {
  return {widen_pair<0, 1>(upper), widen_pair<0, 1>(lower), widen_pair<2, 3>(upper),
          widen_pair<2, 3>(lower)};
}

}  // namespace mlafuse
