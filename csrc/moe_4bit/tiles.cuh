// What the 4-bit formats have in common.
//
// A band is 16 outputs, as `mma` takes them, and a group is 32 inputs that share a scale. A warp
// multiplies a tile of four bands by two groups in a step. A format has the Boxes that
// bring its steps, and the way to multiply one. A column of inputs without a token repeats the last
// one, and its sums are dropped.
#pragma once

#include "arguments.cuh"

namespace mlafuse::moe::four_bit {

constexpr int kBandOutputs = 16, kTileBands = 4, kTileOutputs = kTileBands * kBandOutputs;
constexpr int kGroup = 32, kStepGroups = 2, kStepInputs = kStepGroups * kGroup;

// How many tiles an expert's activations fill.
MLAFUSE_DEVICE int tiles_of(const Block& p) { return uint32_t(p.width) / kTileOutputs; }

using Sums = float[kTileBands][4];

// The output, within a tile, and the column that the accumulator `sums[band][i]` belongs to.
MLAFUSE_DEVICE int output_of(int band, int i) {
  return kBandOutputs * band + threadIdx.x % kWarpSize / 4 + i / 2 * 8;
}

MLAFUSE_DEVICE int column_of(int i) { return threadIdx.x % 4 * 2 + i % 2; }

// The first scale is for the lane's upper row, and the second for its lower one.
MLAFUSE_DEVICE void add_scaled(float (&sums)[4], const float (&products)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(products[i], i < 2 ? scales.x : scales.y, sums[i]);
}

MLAFUSE_DEVICE void multiply_sums(Sums& sums, float factor) {
#pragma unroll
  for (int i = 0; i < 4 * kTileBands; ++i) sums[i / 4][i % 4] *= factor;
}

MLAFUSE_DEVICE uint32_t word_of(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// The base of the formats that a host has laid out for 16-bit activations.
struct ForBf16Inputs {
  static constexpr int kFactorPieces = 1;

  // What the lane points `ldmatrix` to, among `count` columns.
  static MLAFUSE_DEVICE int first_input(int count, int pitch) {
    const int lane = threadIdx.x % kWarpSize;
    return min(lane % kTileTokens, count - 1) * pitch + lane / kTileTokens * kVector;
  }

  // These formats have no factors but the one that widening leaves owing.
  static MLAFUSE_DEVICE int factor_bytes(const Factors&, int) { return 0; }
  static MLAFUSE_DEVICE const void* factors(const Factors&, int, int) { return nullptr; }
};

}  // namespace mlafuse::moe::four_bit
