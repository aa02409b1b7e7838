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
#include "tiles.cuh"

namespace mlafuse::moe::four_bit {

template <int kOwnBands>
struct Mxfp4 {
  static constexpr int kBands = kOwnBands;
  static constexpr int kExponentPieces = kTileOutputs / sizeof(uint4), kFactorPieces = 2 * kBands;
  static_assert(kBands == 2 || kBands == kTileBands);

  uint4 bands[kBands][kWarpSize];
  uint4 exponents[kStepGroups][kExponentPieces];  // of the whole 64 outputs
  uint4 factors[kFactorPieces];

  MLAFUSE_DEVICE void fetch(const Matrices& of, Tile tile, int step) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t* words = of.weights.at<uint32_t>(tile.expert, step) + 8 * tile.first_output;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      cp_async_alone(&bands[band][lane], words + 4 * (band * kWarpSize + lane));
    }
    const int group = lane / kExponentPieces, piece = lane % kExponentPieces;
    if (group >= kStepGroups) return;
    const uint8_t* row = of.scales.at<uint8_t>(tile.expert, step * kStepGroups + group);
    cp_async_alone(&exponents[group][piece],
                   row + (tile.first_output & -kTileOutputs) + piece * sizeof(uint4));
  }

  MLAFUSE_DEVICE void add_product(float (&sums)[kBands][4], const Inputs& inputs, Tile tile) const {
    const int lane = threadIdx.x % kWarpSize;
    const int first_word = lane / 4 * 2 + (kBands == 2 ? tile.first_output / 32 % 2 : 0);
    uint4 x[kStepGroups];
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) x[group] = magnify(inputs.read_fours(group));
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const uint4 words = bands[band][lane];
#pragma unroll
      for (int group = 0; group < kStepGroups; ++group) {
        const uint4 upper = widened(word_of(words, 2 * group));
        const uint4 lower = widened(word_of(words, 2 * group + 1));
        float products[4]{};
        mma(Bf16{}, products, {upper.x, lower.x, upper.y, lower.y}, {x[group].x, x[group].y});
        mma(Bf16{}, products, {upper.z, lower.z, upper.w, lower.w}, {x[group].z, x[group].w});
        const uint32_t bytes =
            reinterpret_cast<const uint32_t*>(exponents[group])[first_word + band / 2];
        const int index = band % 2 * 2;
        add_scaled(sums[band], products, {scale(bytes, index), scale(bytes, index + 1)});
      }
    }
  }

  // An expert's single factor comes with those of three neighbours.
  MLAFUSE_DEVICE void fetch_factors(const Factors& of, Tile tile) {
    const int lane = threadIdx.x % kWarpSize;
    if (!of.by_output) {
      if (!lane) cp_async_alone(factors, of.values.at<float>(tile.expert & -4));
    } else if (lane < kFactorPieces) {
      const uint16_t* row = of.values.at<uint16_t>(tile.expert);
      cp_async_alone(factors + lane, row + tile.first_output + lane * kVector);
    }
  }

  // Among 32 outputs, the factor of output 8 j + 2 i + odd lies at 8 i + 2 j + odd.
  MLAFUSE_DEVICE void apply_factors(float (&sums)[kBands][4], const Factors& of, Tile tile) const {
    const int quad = threadIdx.x % kWarpSize / 4;
    const float single = reinterpret_cast<const float*>(factors)[tile.expert % 4];
#pragma unroll
    for (int j = 0; j < 2 * kBands; ++j) {
      const uint32_t pair = word_of(factors[j / 4 * 4 + quad / 2], j % 4);
      const float own = unpack(Bf16{}, pair >> quad % 2 * 16).x;
      const float factor = of.by_output ? own : single;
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
    const uint32_t second = look_up_bytes<kMagnitudes>(codes >> 16), second_signs = word & kSigns;
    return {__byte_perm(first, first_signs, 0x5140), __byte_perm(first, first_signs, 0x7362),
            __byte_perm(second, second_signs, 0x5140), __byte_perm(second, second_signs, 0x7362)};
  }

  // 2 to the power of a byte under 32, times the 2^65 that `widened` and `magnify` leave owing.
  static MLAFUSE_DEVICE float scale(uint32_t bytes, int index) {
    static_assert(kOperandFactor == 0x1p64f);
    const uint32_t placed = index < 3 ? bytes << (23 - 8 * index) : bytes >> 1;
    return __uint_as_float(and_or<31 << 23, (127 + 65) << 23>(placed));
  }
};

}  // namespace mlafuse::moe::four_bit
