// What the 4-bit formats have in common.
//
// A band is 16 outputs, as `mma` takes them, and a group is 32 inputs that share a scale. A warp
// multiplies a tile of four bands by two groups in a step. A format has a step's Weights and
// Scales, each as a piece of a few of the host's rows, and the way to multiply them. A column of
// inputs without a token repeats the last one, and its sums are dropped.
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

}  // namespace mlafuse::moe::four_bit
