// The indexer's key and head weights, which further blocks of the A projection's kernel make.
#pragma once

#include "../sm90/product.cuh"

namespace mlafuse {

struct KeyProjection {
  static constexpr int kRows = 8;  // of 16-bit weights: as many bytes as the other blocks take
  static constexpr int kLoadColumns = 4 * kVector, kLoads = 8, kTileTokens = 8;
  static constexpr int kBlock = 128, kGroupLoads = kBlock / kLoadColumns;  // that share a scale

  Matrix key, gates;  // The key's may be FP8. The gates are the heads' weights.
  View x, out;        // `x` is normed, and the gates follow the key in `out`.

  __host__ __device__ int blocks() const { return (key.rows + gates.rows) / kRows; }

  // A hint only, so it may precede pdl_wait.
  MLAFUSE_DEVICE void prefetch(int block) const {
    if (threadIdx.x >= kRows) return;
    tma_prefetch(row_of(block, threadIdx.x), matrix_of(block).row_bytes);
  }

  // The block's first kWarps warps call this, and split the columns.
  template <int kWidth, int kWarps, int kTiles>
  MLAFUSE_DEVICE void multiply(int block, int tokens) const {
    constexpr int kWarpColumns = kLoads * kLoadColumns, kSums = kTiles * kTileTokens * kRows;
    static_assert(kWidth % (kWarps * kWarpColumns) == 0);
    const int warp = warp_index(), quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
    const uint8_t* row = row_of(block, quad);
    const bool narrow = matrix_of(block).scales.data;
    float totals[kTiles][2]{};
#pragma unroll 1
    for (int first = warp * kWarpColumns + part * kVector; first < kWidth;
         first += kWarps * kWarpColumns) {
      uint4 weights[kLoads];
      float scales[kLoads / kGroupLoads] = {1, 1};
      if (narrow) {
        read_fp8(weights, scales, block * kRows + quad, first);
      } else {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) weights[i] = load(row + 2 * (first + i * kLoadColumns));
      }
#pragma unroll
      for (int i = 0; i < kLoads / kGroupLoads * kTiles; ++i) {
        const int t = i % kTiles, group = i / kTiles;
        const uint16_t* token = x.at<uint16_t>(min(t * kTileTokens + quad, tokens - 1)) + first;
        // The instruction's lower 8 rows repeat the upper ones for the other half of the columns.
        float even[4]{}, odd[4]{};
#pragma unroll
        for (int j = group * kGroupLoads; j < (group + 1) * kGroupLoads; ++j) {
          const uint4 values = load(token + j * kLoadColumns);
          const uint4 a{weights[j].x, weights[j].z, weights[j].y, weights[j].w};
          mma(Bf16{}, even, a, {values.x, values.y});
          mma(Bf16{}, odd, a, {values.z, values.w});
        }
        totals[t][0] = fmaf(even[0] + odd[2], scales[group], totals[t][0]);
        totals[t][1] = fmaf(even[1] + odd[3], scales[group], totals[t][1]);
      }
    }
    float* sums = reinterpret_cast<float*>(shared_memory());  // [warps, tokens, rows]
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int t = i / 2, token = t * kTileTokens + 2 * part + i % 2;
      sums[warp * kSums + token * kRows + quad] = totals[t][i % 2];
    }
    sync_first_threads<kWarps * kWarpSize>();
#pragma unroll 1
    for (int own = threadIdx.x; own < tokens * kRows; own += kWarps * kWarpSize) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) sum += sums[i * kSums + own];
      out.at<uint16_t>(own / kRows)[block * kRows + own % kRows] = pack(Bf16{}, sum, 0);
    }
  }

 private:
  MLAFUSE_DEVICE const Matrix& matrix_of(int block) const {
    return block * kRows < key.rows ? key : gates;
  }

  MLAFUSE_DEVICE const uint8_t* row_of(int block, int row) const {
    const int among_both = block * kRows + row;
    return matrix_of(block).weights.at<uint8_t>(among_both - (among_both >= key.rows) * key.rows);
  }

  // As bfloat16, which holds them exactly.
  MLAFUSE_DEVICE void read_fp8(uint4 (&weights)[kLoads], float (&scales)[kLoads / kGroupLoads],
                               int row, int first) const {
    const uint32_t factor = __float_as_uint(kOperandFactor * kSumFactor);
    const uint32_t both = factor | factor >> 16;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint8_t* from = key.weights.at<uint8_t>(row) + first + i * kLoadColumns;
      const uint2 codes = *reinterpret_cast<const uint2*>(from);
      weights[i] = times_bf16({widen_pair<0, 1>(codes.x), widen_pair<2, 3>(codes.x),
                               widen_pair<0, 1>(codes.y), widen_pair<2, 3>(codes.y)},
                              {both, both, both, both});
    }
#pragma unroll
    for (int i = 0; i < kLoads / kGroupLoads; ++i) {
      scales[i] = *key.scales.at<float>(key.by_row ? row : row / kBlock, first / kBlock + i);
    }
  }
};

}  // namespace mlafuse
