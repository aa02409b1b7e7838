// The formats of the shared expert, whose weights are read straight from global memory.
//
// Each is a lane's share of a group of 16 rows: eight neighbouring inputs in two of them. It is
// multiplied by the same eight values of the lane's token.
#pragma once

#include "../moe/block_fp8.cuh"
#include "tiles.cuh"

namespace mlafuse::moe::four_bit {

struct PlainShared {
  uint4 upper, lower;

  static MLAFUSE_DEVICE void prefetch(const Matrices& of, int row, int inputs) {
    tma_prefetch(of.weights.at<uint16_t>(0, row), inputs * sizeof(uint16_t));
  }

  static MLAFUSE_DEVICE PlainShared read(const Matrices& of, int upper, int lower, int input) {
    return {load(of.weights.at<uint16_t>(0, upper) + input),
            load(of.weights.at<uint16_t>(0, lower) + input)};
  }

  MLAFUSE_DEVICE void add_product(float (&sums)[4], uint4 x) const {
    mma(Bf16{}, sums, {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
    mma(Bf16{}, sums, {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
  }
};

struct BlockFp8Shared {
  uint2 upper, lower;
  float2 scales;

  // Neighbouring rows ask for neighbouring scales.
  static MLAFUSE_DEVICE void prefetch(const Matrices& of, int row, int inputs) {
    tma_prefetch(of.weights.at<uint8_t>(0, row), inputs);
    const int group = row % (inputs / BlockFp8::kGroup);
    prefetch_l2(of.scales.at<float>(0, row / BlockFp8::kScaleRows) + group * of.group_stride);
  }

  static MLAFUSE_DEVICE BlockFp8Shared read(const Matrices& of, int upper, int lower, int input) {
    const auto codes = [&](int row) {
      return *reinterpret_cast<const uint2*>(of.weights.at<uint8_t>(0, row) + input);
    };
    const int group = input / BlockFp8::kGroup;
    const float2 scales{BlockFp8::scale(of, 0, upper, group), BlockFp8::scale(of, 0, lower, group)};
    return {codes(upper), codes(lower), scales};
  }

  MLAFUSE_DEVICE void add_product(float (&sums)[4], uint4 x) const {
    const uint4 large = magnify(x);
    float products[4]{};
    mma(Bf16{}, products, widen_rows(upper.x, lower.x), {large.x, large.y});
    mma(Bf16{}, products, widen_rows(upper.y, lower.y), {large.z, large.w});
    add_scaled(sums, products, {scales.x * kSumFactor, scales.y * kSumFactor});
  }
};

}  // namespace mlafuse::moe::four_bit
