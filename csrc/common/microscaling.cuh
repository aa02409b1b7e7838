// MXFP8, MXFP4 and NVFP4: blocks of 32 or 16 values that share a scale of one byte.
#pragma once

#include "fp8.cuh"

namespace mlafuse {

// E2M1, rounded to nearest even and saturated. Blackwell and gfx950 have an instruction for this,
// but integer arithmetic can be tested bit for bit on any machine.
MLAFUSE_DEVICE uint32_t fp4(float x) {
  const float magnitude = fminf(fabsf(x), 6.0f);
  const uint32_t bits = __float_as_uint(magnitude);
  // Adding 2^22 leaves the number of halves at the bottom of the sum.
  const uint32_t code = magnitude < 1 ? __float_as_uint(magnitude + 0x1p22f) & 3
                                      : ((bits + 0x1fffff + (bits >> 22 & 1)) >> 22) - (126 << 1);
  return code | (__float_as_uint(x) >> 28 & 8);
}

// The first value takes the lowest four bits.
MLAFUSE_DEVICE uint32_t encode_fp4(const Floats& x, float inverse) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) codes |= fp4(x[i] * inverse) << 4 * i;
  return codes;
}

// FP4 has no NaN, so in all three formats a block that holds one becomes zeros under a scale of
// NaN. A block's largest magnitude must therefore be taken with MaxOrNan.
struct BlockScale {
  uint32_t code;
  float inverse;
};

// A power-of-two scale. MXFP8 takes the smallest under which `magnitude` fits. MXFP4 scales
// `magnitude` to between 3.5 and 7, so values above 6 saturate.
MLAFUSE_DEVICE BlockScale mx_scale(float magnitude, bool is_fp4) {
  const int32_t carried = (__float_as_uint(magnitude) + (is_fp4 ? 0x200000 : 0x1fffff)) >> 23;
  const int32_t exponent = carried - (is_fp4 ? 2 : 8);
  const uint32_t code = exponent < 0 ? 0 : exponent;
  return {magnitude == magnitude ? code : 0xff, __uint_as_float((254 - code) << 23)};
}

// An FP8 scale, in units of 1 / `global`.
MLAFUSE_DEVICE BlockScale nvfp4_scale(float magnitude, float global, const Fp8& fp8) {
  const uint32_t code = fp8.encode(global * (magnitude * (1.0f / 6)));
  const float value = __uint_as_float(code << 20) * 0x1p120f;
  return {magnitude == magnitude ? code : 0x7f,
          code ? fast_reciprocal(value * fast_reciprocal(global)) : 0.0f};
}

// ScaleLayout.SWIZZLED of formats/activation.py: tiles of this many rows and four columns.
constexpr int kSwizzleRows = 128;

// The address of a row's four scales that start at index 4 * `word`.
MLAFUSE_DEVICE uint8_t* swizzled_word(const View& scales, int64_t row, int word) {
  return scales.at<uint8_t>(row & -kSwizzleRows) + word * (4 * kSwizzleRows) + (row & 31) * 16 +
         (row >> 5 & 3) * 4;
}

}  // namespace mlafuse
