// MXFP4 weights as Humming packs them on Hopper for FP8 activations in groups of 128.
//
// A band by 64 inputs is 16 bytes for each lane: for each group, a word of its upper row and one of
// its lower row. A word has four neighbours from each half of the group. Their magnitudes are in
// order, but the signs of the first four are in the even nibbles, and the others' in the odd ones.
//
// A group's scale is 2 to the power of a small number, for which a quad has a byte for each of its
// 8 rows among 64. The rest of the checkpoint's scale is in the factors.
#pragma once

#include "../sm90/widening.cuh"
#include "bits.cuh"
#include "boxes.cuh"

namespace mlafuse::moe::four_bit {

struct Mxfp4 {
  static constexpr int kFactorPieces = kTileOutputs / kVector;

  using Boxes = StepBoxes<uint4[1][kTileBands][kWarpSize], uint2[kStepGroups][kWarpSize / 4], 1>;

  // Of each 16 inputs, a lane has four neighbours in one of `count` columns.
  static MLAFUSE_DEVICE int first_input(int count, int pitch) {
    const int lane = threadIdx.x % kWarpSize;
    return min(lane / 4, count - 1) * pitch + lane % 4 * 4;
  }

  static MLAFUSE_DEVICE void add_product(Sums& sums, Boxes::Step step, const uint16_t* inputs) {
    const int lane = threadIdx.x % kWarpSize;
    uint4 x[kStepGroups];
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const uint2* fours = reinterpret_cast<const uint2*>(inputs + group * kGroup);
      x[group] = magnify({fours[0].x, fours[0].y, fours[4].x, fours[4].y});
    }
#pragma unroll
    for (int band = 0; band < kTileBands; ++band) {
      const uint4 words = step.weights[0][band][lane];
#pragma unroll
      for (int group = 0; group < kStepGroups; ++group) {
        const uint4 upper = widened(word_of(words, 2 * group));
        const uint4 lower = widened(word_of(words, 2 * group + 1));
        float products[4]{};
        mma(Bf16{}, products, {upper.x, lower.x, upper.y, lower.y}, {x[group].x, x[group].y});
        mma(Bf16{}, products, {upper.z, lower.z, upper.w, lower.w}, {x[group].z, x[group].w});
        const uint2 eight = step.scales[group][lane / 4];
        const uint32_t bytes = band < 2 ? eight.x : eight.y;
        const int index = band % 2 * 2;
        add_scaled(sums[band], products, {scale(bytes, index), scale(bytes, index + 1)});
      }
    }
  }

  // An expert's single factor comes with those of three neighbours.
  static MLAFUSE_DEVICE int factor_bytes(const Factors& of, int tiles) {
    return sizeof(uint4) * (of.by_output ? tiles * kFactorPieces : 1);
  }

  static MLAFUSE_DEVICE const void* factors(const Factors& of, int expert, int first_output) {
    if (of.by_output) return of.values.at<uint16_t>(expert) + first_output;
    return of.values.at<float>(expert & -4);
  }

  // Among 32 outputs, the factor of output 8 j + 2 i + odd lies at 8 i + 2 j + odd.
  static MLAFUSE_DEVICE void apply_factors(Sums& sums, const uint4* factors, const Factors& of,
                                           int expert) {
    const int quad = threadIdx.x % kWarpSize / 4;
    if (!of.by_output) {
      multiply_sums(sums, reinterpret_cast<const float*>(factors)[expert & 3]);
      return;
    }
#pragma unroll
    for (int j = 0; j < 2 * kTileBands; ++j) {
      const uint32_t pair = word_of(factors[j / 4 * 4 + quad / 2], j % 4);
      const float factor = unpack(Bf16{}, pair >> quad % 2 * 16).x;
      sums[j / 2][j % 2 * 2] *= factor, sums[j / 2][j % 2 * 2 + 1] *= factor;
    }
  }

 private:
  // Eight bfloat16 of 2^-129 times the weights. Each is subnormal, so its high byte is the sign
  // alone, and its low byte is 16 times the magnitude, which a table of eight bytes gives.
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    constexpr uint64_t kMagnitudes = 0x6040302018100800;
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t codes = word & 0x77777777;
    const uint32_t first = look_up_bytes<kMagnitudes>(codes), first_signs = word << 4 & kSigns;
    const uint32_t second = look_up_bytes<kMagnitudes>(high_half(codes));
    const uint32_t second_signs = word & kSigns;
    return {__byte_perm(first, first_signs, 0x5140), __byte_perm(first, first_signs, 0x7362),
            __byte_perm(second, second_signs, 0x5140), __byte_perm(second, second_signs, 0x7362)};
  }

  // 2 to the power of a byte under 32, times the 2^65 that `widened` and `magnify` leave owing.
  static MLAFUSE_DEVICE float scale(uint32_t bytes, int index) {
    static_assert(kOperandFactor == 0x1p64f);
    return __uint_as_float(byte_plus(bytes, index, 127 + 65) << 23);
  }
};

}  // namespace mlafuse::moe::four_bit
