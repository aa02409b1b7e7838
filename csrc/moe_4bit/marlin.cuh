// What the formats in Marlin's tiles have in common.
//
// A tile is 64 outputs by 16 inputs, as 16 bytes for each lane: a word for each band, whose nibbles
// are the lane's share of `mma`'s A operand. An expert's tiles lie by their inputs first, and so do
// its scales, of which a group has one for each output.
#pragma once

#include "tiles.cuh"

namespace mlafuse::moe::four_bit {

struct MarlinTiles {
  static constexpr int kFactorPieces = 1;

  using Weights = uint4[2 * kStepGroups][kWarpSize];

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
