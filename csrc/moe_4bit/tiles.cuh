// What the 4-bit formats have in common.
//
// A band is 16 outputs, as `mma` takes them, and a group is 32 inputs that share a scale. A warp
// multiplies up to four bands by two groups in a step, and copies each step's weights and inputs to
// shared memory for itself. A format is such a step's weights, with a way to fetch and to use them.
#pragma once

#include "arguments.cuh"

namespace mlafuse::moe::four_bit {

constexpr int kBandOutputs = 16, kTileBands = 4, kTileOutputs = kTileBands * kBandOutputs;
constexpr int kGroup = 32, kStepGroups = 2, kStepInputs = kStepGroups * kGroup;

// Some of an expert's outputs.
struct Tile {
  int expert, first_output;
};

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

MLAFUSE_DEVICE uint32_t word_of(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A step of `count` tokens' values in shared memory: [pieces, columns] of 16 bytes. A column
// without a token repeats the last one, and its sums are dropped.
struct Inputs {
  static constexpr int kGroupPieces = kGroup / kVector;

  uint4* pieces;
  int columns, count;

  static __host__ __device__ int bytes(int columns) { return columns * kStepInputs * 2; }

  // `values` is the step's start in this lane's column, which is `lane % 8`.
  MLAFUSE_DEVICE void fetch(const uint16_t* values) const {
    const int lane = threadIdx.x % kWarpSize, column = lane % kTileTokens;
    if (column >= count) return;
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const int piece = group * kGroupPieces + lane / kTileTokens;
      cp_async_alone(at(piece, column), values + piece * kVector);
    }
  }

  // A group as the B operands of two `mma`: of each 8 values, a lane has two neighbours.
  MLAFUSE_DEVICE uint4 read_pairs(int group) const {
    const int lane = threadIdx.x % kWarpSize, piece = group * kGroupPieces + lane / kTileTokens;
    return ldmatrix<false>(at(piece, min(lane % kTileTokens, count - 1)));
  }

  // The same, but of each 16 values a lane has four neighbours.
  MLAFUSE_DEVICE uint4 read_fours(int group) const {
    const int lane = threadIdx.x % kWarpSize, column = min(lane / 4, count - 1);
    const int piece = group * kGroupPieces + lane % 4 / 2;
    const uint2 first = reinterpret_cast<const uint2*>(at(piece, column))[lane % 2];
    const uint2 second = reinterpret_cast<const uint2*>(at(piece + 2, column))[lane % 2];
    return {first.x, first.y, second.x, second.y};
  }

 private:
  MLAFUSE_DEVICE uint4* at(int piece, int column) const {
    return pieces + piece * columns + column;
  }
};

// A warp's ring of steps in shared memory.
template <class Weights, int kStages>
struct Ring {
  uint8_t* const all_rings;
  const int warp, columns;

  static __host__ __device__ int bytes(int columns) {
    return kWarps * kStages * stage_bytes(columns);
  }

  static MLAFUSE_DEVICE int following(int stage) { return stage + 1 < kStages ? stage + 1 : 0; }

  // With one commit for each step, this waits until the oldest has arrived in every lane. Every
  // lane has then also left the step before, whose stage may be filled again.
  static MLAFUSE_DEVICE void wait() {
    cp_async_wait<kStages - 2>();
    sync_warp();
  }

  MLAFUSE_DEVICE Weights& weights(int stage) const {
    return *reinterpret_cast<Weights*>(all_rings + (warp * kStages + stage) * stage_bytes(columns));
  }

  MLAFUSE_DEVICE Inputs inputs(int stage, int count) const {
    return {reinterpret_cast<uint4*>(&weights(stage) + 1), columns, count};
  }

 private:
  static __host__ __device__ int stage_bytes(int columns) {
    return sizeof(Weights) + Inputs::bytes(columns);
  }
};

}  // namespace mlafuse::moe::four_bit
