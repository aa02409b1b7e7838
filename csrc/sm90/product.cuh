// A block's product of a few rows of weights, FP8 or bfloat16, with a few unquantised tokens.
//
// The weights pass through shared memory in slabs of columns. Most matrices have only one, which
// can be loaded before the input exists. The warps split a slab, and add up their sums in a fixed
// order.
#pragma once

#include "../common/vector.cuh"
#include "widening.cuh"

namespace mlafuse {

struct Matrix {
  View weights;  // [rows, bytes]
  View scales;   // absent for 16-bit weights
  int32_t rows, row_bytes;
  int32_t by_row;  // whether each row has one scale, or else each block of 128 x 128 weights
};

template <bool kFp8, int kRowTiles, int kTokenTiles>
struct Product {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
  static constexpr int kTileRows = 16, kTileTokens = 8;  // of one tensor-core instruction
  static constexpr int kRows = kRowTiles * kTileRows, kTokens = kTokenTiles * kTileTokens;
  static constexpr int kChunkBytes = 128;                  // of each row, that a warp takes a step
  static constexpr int kSteps = kFp8 ? 8 : 4;              // instructions along a chunk
  static constexpr int kWarpChunks = 2, kSlabBytes = kWarpChunks * kWarps * kChunkBytes;
  static constexpr int kAhead = kTokenTiles == 1 ? kWarpChunks : 1;  // chunks of input held at once
  static constexpr int kScaleRows = 128, kPitch = kSlabBytes + 64;

  // Both arrays are padded against bank conflicts.
  struct Memory {
    union alignas(16) {
      uint8_t rows[kRows][kPitch];
      float sums[kWarps][kTokens][kRows + 4];
    };
    Mbarrier staged;
  };

  const Matrix& matrix;
  Memory& memory;
  const int first_row, tokens;
  const int warp = warp_index(), quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
  const int chunks = matrix.row_bytes / kChunkBytes;
  const bool by_row = matrix.by_row;
  float sums[kRowTiles][kTokenTiles][4]{};

  // A block barrier must follow.
  MLAFUSE_DEVICE void init() const {
    if (threadIdx.x == 0) memory.staged.init(kRows);
  }

  // Has L2 fetch the rows from this byte on. It is a hint only, so it may precede pdl_wait.
  MLAFUSE_DEVICE void prefetch(int from_byte) const {
    if (own_row() >= kRows) return;
    const int row = first_row + own_row(), bytes = matrix.row_bytes - from_byte;
    if (bytes > 0) tma_prefetch(matrix.weights.at<uint8_t>(row) + from_byte, bytes);
    if (kFp8) prefetch_l2(matrix.scales.at<float>(by_row ? row : row / kScaleRows, row % chunks));
  }

  MLAFUSE_DEVICE void stage(int slab = 0) const {
    if (own_row() >= kRows) return;
    const int first = slab * kSlabBytes, bytes = min(matrix.row_bytes - first, kSlabBytes);
    const uint8_t* from = matrix.weights.at<uint8_t>(first_row + own_row()) + first;
    memory.staged.arrive_expect_tx(bytes);
    memory.staged.tma_stream(memory.rows[own_row()], from, bytes);
  }

  // After `stage`. `input(token, column)` gives eight values.
  template <class Input>
  MLAFUSE_DEVICE void multiply(Input input) {
#pragma unroll 1
    for (int step = 0; step * kWarps < chunks; step += kAhead) {
      const int slab = step / kWarpChunks, first = step * kWarps + warp;
      if (slab && step % kWarpChunks == 0) {
        fence_proxy_async();
        __syncthreads();
        stage(slab);
      }
      Chunk ahead[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) read(ahead[i], input, min(first + i * kWarps, chunks - 1));
      memory.staged.wait(slab % 2);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * kWarps < chunks) add(ahead[i], (step + i) % kWarpChunks * kWarps + warp);
      }
    }
  }

  // Calls `take(token, row in the block, sums)` for each pair of neighbouring rows.
  template <class Take>
  MLAFUSE_DEVICE void finish(Take take) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowTiles * kTokenTiles * 4; ++i) {
      const int r = i / 4 / kTokenTiles, t = i / 4 % kTokenTiles, place = i % 4;
      const int token = t * kTileTokens + 2 * part + place % 2;
      memory.sums[warp][token][r * kTileRows + place / 2 * 8 + quad] = sums[r][t][place];
    }
    __syncthreads();
    constexpr float kFactor = kFp8 ? kSumFactor : 1;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < tokens * kRows / 2; pair += kThreads) {
      const int token = pair / (kRows / 2), row = pair % (kRows / 2) * 2;
      float2 sum{};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const float2 terms = *reinterpret_cast<float2*>(&memory.sums[i][token][row]);
        sum.x += terms.x, sum.y += terms.y;
      }
      const auto factor = [&](int i) {
        return kFp8 && by_row ? kFactor * *matrix.scales.at<float>(first_row + row + i) : kFactor;
      };
      take(token, row, float2{sum.x * factor(0), sum.y * factor(1)});
    }
  }

 private:
  // What a lane needs from global memory for a chunk.
  struct Chunk {
    uint4 x[kTokenTiles][kSteps / 2];
    float scale;
  };

  // The warps take turns, since a warp issues its lanes' bulk copies one by one.
  MLAFUSE_DEVICE int own_row() const { return threadIdx.x % kWarpSize * kWarps + warp; }

  // A lane has 16 bytes of each half of a chunk of weights, and reads the input in that order. A
  // column without a token repeats the last one.
  template <class Input>
  MLAFUSE_DEVICE void read(Chunk& to, Input input, int chunk) const {
    constexpr int kValues = 16 * kSteps, kVectors = kSteps / 4;  // in a chunk; for those 16 bytes
#pragma unroll
    for (int i = 0; i < kTokenTiles * 2 * kVectors; ++i) {
      const int t = i / (2 * kVectors), half = i / kVectors % 2, vector = i % kVectors;
      const int column = chunk * kValues + ((4 * half + part) * kVectors + vector) * kVector;
      to.x[t][i % (2 * kVectors)] = input(min(t * kTileTokens + quad, tokens - 1), column);
    }
    to.scale = kFp8 && !by_row ? *matrix.scales.at<float>(first_row / kScaleRows, chunk) : 1;
  }

  static MLAFUSE_DEVICE uint32_t word(uint4 bits, int i) {
    return i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w;
  }

  static MLAFUSE_DEVICE uint4 operand(uint4 upper, uint4 lower, int i) {
    if constexpr (kFp8) return widen_rows(word(upper, i), word(lower, i));
    return {word(upper, 2 * i), word(lower, 2 * i), word(upper, 2 * i + 1), word(lower, 2 * i + 1)};
  }

  MLAFUSE_DEVICE void add(Chunk& given, int chunk_of_slab) {
#pragma unroll
    for (int i = 0; kFp8 && i < kTokenTiles * kSteps / 2; ++i) {
      uint4& values = given.x[i / (kSteps / 2)][i % (kSteps / 2)];
      values = magnify(values);
    }
    const uint8_t* rows = memory.rows[quad] + chunk_of_slab * kChunkBytes + part * sizeof(uint4);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      float products[kTokenTiles][4]{};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint8_t* from = rows + r * kTileRows * kPitch + half * kChunkBytes / 2;
        const uint4 upper = load(from), lower = load(from + 8 * kPitch);
#pragma unroll
        for (int i = 0, step = half * kSteps / 2; i < kSteps / 2; ++i, ++step) {
          const uint4 weights = operand(upper, lower, i);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) {
            const uint4 x = given.x[t][step / 2];
            mma(Bf16{}, products[t], weights, step % 2 ? uint2{x.z, x.w} : uint2{x.x, x.y});
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i) {
        float& sum = sums[r][i / 4][i % 4];
        sum = fmaf(products[i / 4][i % 4], given.scale, sum);
      }
    }
  }
};

}  // namespace mlafuse
