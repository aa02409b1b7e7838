// INT4 weights in the tiles of Marlin, which are also Humming's for 16-bit activations.
//
// Marlin's tile is 64 outputs by 16 inputs, as 16 bytes for each lane: a word for each band, whose
// nibbles are the lane's share of `mma`'s A operand, plus 8. A group has a bfloat16 scale for each
// output. An expert's tiles lie by their inputs first, and so do its scales.
#pragma once

#include "bits.cuh"
#include "tiles.cuh"

namespace mlafuse::moe::four_bit {

struct Int4 {
  static constexpr int kBands = kTileBands, kStepTiles = 2 * kStepGroups, kQuads = 8;

  uint4 tiles[kStepTiles][kWarpSize];
  uint4 scales[kStepGroups][kQuads];

  MLAFUSE_DEVICE void fetch(const Matrices& of, Tile tile, int step) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kStepTiles; ++i) {
      const uint32_t* words = of.weights.at<uint32_t>(tile.expert, step * kStepTiles + i);
      cp_async_alone(&tiles[i][lane], words + 2 * tile.first_output + kBands * lane);
    }
    const int group = lane / kQuads, quad = lane % kQuads;
    if (group >= kStepGroups) return;
    const uint16_t* row = of.scales.at<uint16_t>(tile.expert, step * kStepGroups + group);
    cp_async_alone(&scales[group][quad], row + tile.first_output + kVector * quad);
  }

  // A nibble below 0x4300 is a bfloat16 of 136 more than its weight. So a group's product starts
  // from -136 times the sum of its inputs, and no weight needs a subtraction.
  MLAFUSE_DEVICE void add_product(float (&sums)[kBands][4], const Inputs& inputs, Tile) const {
    constexpr uint32_t kMinus136 = 0xc308c308;
    const uint4 offsets{kMinus136, kMinus136, kMinus136, kMinus136};
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      const uint4 x = inputs.read_pairs(group), own_scales = scales[group][lane / 4];
      const uint4 first = tiles[2 * group][lane], second = tiles[2 * group + 1][lane];
      float start[4]{};
      mma(Bf16{}, start, offsets, {x.x, x.y});
      mma(Bf16{}, start, offsets, {x.z, x.w});
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float products[] = {start[0], start[1], start[2], start[3]};
        mma(Bf16{}, products, widened(word_of(first, band)), {x.x, x.y});
        mma(Bf16{}, products, widened(word_of(second, band)), {x.z, x.w});
        add_scaled(sums[band], products, unpack(Bf16{}, word_of(own_scales, band)));
      }
    }
  }

  // This format has no factors.
  MLAFUSE_DEVICE void fetch_factors(const Factors&, Tile) {}
  MLAFUSE_DEVICE void apply_factors(float (&)[kBands][4], const Factors&, Tile) const {}

 private:
  static MLAFUSE_DEVICE uint4 widened(uint32_t word) {
    const auto pair = [word](int shift) { return and_or<0x000f000f, 0x43004300>(word >> shift); };
    return {pair(0), pair(8), pair(4), pair(12)};
  }
};

}  // namespace mlafuse::moe::four_bit
