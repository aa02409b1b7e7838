// FP8 encoding and the scale rules of formats/activation.py.
#pragma once

#include "vector.cuh"

namespace mlafuse {

// Rounds to nearest even and saturates.
MLAFUSE_DEVICE uint32_t software_fp8(float x, float limit, bool fnuz) {
  if (x != x) return fnuz ? 0x80 : 0x7f;
  const uint32_t bias = fnuz ? 8 : 7;
  const float magnitude = fminf(fabsf(x), limit);
  const uint32_t bits = __float_as_uint(magnitude);
  // Adding this power of two leaves a subnormal's three bits at the bottom of the sum.
  const float shifter = __uint_as_float((127 + 21 - bias) << 23);
  const uint32_t code = bits < (128 - bias) << 23
                            ? __float_as_uint(magnitude + shifter) & 0xff
                            : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - bias) << 3);
  // In e4m3fnuz the pattern of -0 means NaN.
  return fnuz && !code ? 0 : code | (__float_as_uint(x) >> 24 & 0x80);
}

MLAFUSE_COLD uint32_t software_fp8(float a, float b, float c, float d, float limit, bool fnuz) {
  return software_fp8(a, limit, fnuz) | software_fp8(b, limit, fnuz) << 8 |
         software_fp8(c, limit, fnuz) << 16 | software_fp8(d, limit, fnuz) << 24;
}

struct Fp8 {
  float limit;
  int32_t fnuz;

  MLAFUSE_DEVICE uint32_t encode(float x) const {
#ifdef MLAFUSE_HARDWARE_FNUZ
    if (bool(fnuz) == MLAFUSE_HARDWARE_FNUZ) return hardware_fp8(x, 0, limit);
#endif
    return software_fp8(x, limit, fnuz);
  }

  MLAFUSE_DEVICE uint2 encode(const Floats& x) const {
#ifdef MLAFUSE_HARDWARE_FNUZ
    if (__builtin_expect(bool(fnuz) == MLAFUSE_HARDWARE_FNUZ, true)) {
      return {hardware_fp8(x[0], x[1], limit) | hardware_fp8(x[2], x[3], limit) << 16,
              hardware_fp8(x[4], x[5], limit) | hardware_fp8(x[6], x[7], limit) << 16};
    }
#endif
    return {software_fp8(x[0], x[1], x[2], x[3], limit, fnuz),
            software_fp8(x[4], x[5], x[6], x[7], limit, fnuz)};
  }
};

struct Scale {
  float value, inverse;
};

MLAFUSE_DEVICE Scale given_scale(float value) { return {value, reciprocal(value)}; }

// One Newton step turns a guess at x / divisor into the rounded quotient, keeping the sign of zero.
MLAFUSE_DEVICE float refine(float guess, float x, Scale divisor) {
  return fmaf(-fmaf(guess, divisor.value, -x), divisor.inverse, guess);
}

MLAFUSE_DEVICE float quotient(float x, float denominator) {
  const Scale divisor = given_scale(denominator);
  return refine(x * divisor.inverse, x, divisor);
}

struct Quantiser {
  enum Arithmetic : int32_t { kDivide, kReciprocal, kMultiplier, kFastReciprocal, kFastMultiplier };
  // Larger magnitudes, infinity among them, saturate instead of making the scale infinite.
  static constexpr float kLargestMagnitude = 0x1p120f;

  Fp8 fp8;
  float magnitude_floor, scale_floor;
  Arithmetic arithmetic;
  int32_t power_of_two;

  MLAFUSE_DEVICE float rounded(float scale) const {
    scale = fmaxf(scale, scale_floor);
    return power_of_two ? __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000) : scale;
  }

  MLAFUSE_DEVICE Scale scale_for(float magnitude) const {
    magnitude = fminf(fmaxf(magnitude, magnitude_floor), kLargestMagnitude);
    if (arithmetic >= kFastReciprocal) {
      const float scale = rounded(magnitude * reciprocal(fp8.limit));
      const bool direct = arithmetic == kFastMultiplier;
      return {scale, fast_reciprocal(direct ? magnitude : scale) * (direct ? fp8.limit : 1.0f)};
    }
    if (arithmetic == kMultiplier) {
      const float multiplier = fast_reciprocal(magnitude) * fp8.limit;
      return {fast_reciprocal(multiplier), multiplier};
    }
    return given_scale(rounded(quotient(magnitude, fp8.limit)));
  }

  MLAFUSE_DEVICE uint2 encode(const Floats& x, Scale scale) const {
    Floats y = times(x, scale.inverse);
    if (arithmetic == kDivide) {
      // The clamp keeps an infinity from becoming NaN.
      const float bound = 2 * fp8.limit;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        y[i] = refine(fmaxf(fminf(y[i], bound), -bound), x[i], scale);
      }
    }
    return fp8.encode(y);
  }
};

}  // namespace mlafuse
