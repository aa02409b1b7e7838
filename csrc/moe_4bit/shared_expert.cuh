// The formats of the shared expert.
//
// Each is a lane's share of a group in two bands: eight neighbouring inputs in two rows of each. It
// is multiplied by the same eight values of the lane's token. A band's rows share a scale.
#pragma once

#include "../moe/block_fp8.cuh"
#include "share.cuh"

namespace mlafuse::moe::four_bit {

using SharedSums = float[kSharedBands][4];

template <class Value, class Eight>
struct SharedBands {
  using Element = Value;

  Eight upper[kSharedBands], lower[kSharedBands];

  // `first` is in the lane's first row.
  MLAFUSE_DEVICE void read(const Element* first, int64_t pitch) {
#pragma unroll
    for (int band = 0; band < kSharedBands; ++band) {
      const Element* row = first + band * kBandOutputs * pitch;
      upper[band] = *reinterpret_cast<const Eight*>(row);
      lower[band] = *reinterpret_cast<const Eight*>(row + kBandOutputs / 2 * pitch);
    }
  }
};

struct PlainShared : SharedBands<uint16_t, uint4> {
  static MLAFUSE_DEVICE void prefetch(const Matrices& of, int row, int inputs) {
    tma_prefetch(of.weights.at<uint16_t>(0, row), inputs * sizeof(uint16_t));
  }

  static MLAFUSE_DEVICE float2 scales(const Matrices&, int, int, int) { return {}; }

  MLAFUSE_DEVICE void add_product(SharedSums& sums, uint4 x, float2) const {
#pragma unroll
    for (int band = 0; band < kSharedBands; ++band) {
      const uint4 a = upper[band], b = lower[band];
      mma(Bf16{}, sums[band], {a.x, b.x, a.y, b.y}, {x.x, x.y});
      mma(Bf16{}, sums[band], {a.z, b.z, a.w, b.w}, {x.z, x.w});
    }
  }
};

struct BlockFp8Shared : SharedBands<uint8_t, uint2> {
  // Neighbouring rows ask for neighbouring scales.
  static MLAFUSE_DEVICE void prefetch(const Matrices& of, int row, int inputs) {
    tma_prefetch(of.weights.at<uint8_t>(0, row), inputs);
    const int group = uint32_t(row) % (inputs / BlockFp8::kGroup);
    prefetch_l2(of.scales.at<float>(0, row / BlockFp8::kScaleRows) + group * of.group_stride);
  }

  // Of the bands that start at these two rows.
  static MLAFUSE_DEVICE float2 scales(const Matrices& of, int first, int second, int input) {
    const int group = uint32_t(input) / BlockFp8::kGroup;
    return {BlockFp8::scale(of, 0, first, group), BlockFp8::scale(of, 0, second, group)};
  }

  MLAFUSE_DEVICE void add_product(SharedSums& sums, uint4 x, float2 scales) const {
    const uint4 large = magnify(x);
#pragma unroll
    for (int band = 0; band < kSharedBands; ++band) {
      float products[4]{};
      mma(Bf16{}, products, widen_rows(upper[band].x, lower[band].x), {large.x, large.y});
      mma(Bf16{}, products, widen_rows(upper[band].y, lower[band].y), {large.z, large.w});
      const float scale = (band ? scales.y : scales.x) * kSumFactor;
      add_scaled(sums[band], products, {scale, scale});
    }
  }
};

}  // namespace mlafuse::moe::four_bit
