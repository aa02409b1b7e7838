// A warp's product of FP8 or bfloat16 weights in shared memory with unquantised tokens.
//
// kSplits warps share the same rows. In a step each takes one chunk of them, and it reads the
// tokens' matching columns from global memory some steps ahead. The kernel supplies the weights.
#pragma once

#include "../projections/streaming.cuh"
#include "arguments.cuh"
#include "tuning.cuh"

namespace mlafuse::window_projections {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;  // that multiply, in either kernel

// Where the warps' sums meet. The padding is against bank conflicts.
template <int kSplits, int kRows, int kTiles>
struct PartialSums {
  alignas(16) float terms[kSplits][kTiles * kTileTokens][kRows + 4];

  // Four neighbouring rows, added up in a fixed order.
  MLAFUSE_DEVICE Quad total(int token, int row) const {
    Quad sum{};
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const Quad term = load_quad(&terms[split][token][row]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.value[i] += term.value[i];
    }
    return sum;
  }
};

// A chunk is kRuns runs of each row. Four lanes share a run, with 16 bytes each.
constexpr int kRunBytes = 4 * sizeof(uint4);

template <bool kFp8, int kRowTiles, int kTiles, int kSplits, int kRuns, int kVectorsAhead>
struct WarpProduct {
  static constexpr int kColumns = kRuns * kRunBytes / (kFp8 ? 1 : 2);  // of a chunk
  static constexpr int kVectors = kColumns / (4 * kVector);  // of one token, that a lane has
  static constexpr int kAhead = kVectorsAhead / (kTiles * kVectors);  // in steps
  static_assert(kAhead > 0 && ScaledWeights::kBlock % kColumns == 0);

  // A lane's share of the tokens' chunk. Vector v of tile t is from token `8 t + quad`.
  using Operand = uint4[kTiles][kVectors];

  const View& x;
  const int tokens, split, steps;
  const int first_slice;  // A slice is the kSplits chunks of one step. They go round from here.
  const int lane = threadIdx.x % kWarpSize, quad = lane / 4, part = lane % 4;
  float scales = 1;  // lane i has that of step i
  float sums[kRowTiles][kTiles][4]{};
  Operand ahead[kAhead]{};

  MLAFUSE_DEVICE int first_column(int step) const {
    const int slice = first_slice + step - (first_slice && first_slice + step >= steps ? steps : 0);
    return (slice * kSplits + split) * kColumns;
  }

  // The input's columns follow the lane's weights, which is not the order that the mma names.
  MLAFUSE_DEVICE uint4 vector_of(const uint16_t* row, int step, int v) const {
    constexpr int kInRun = kVectors / kRuns;
    const uint16_t* own = row + uint32_t(first_column(step) + part * kInRun * kVector);
    return load(own + (v / kInRun * 4 * kInRun + v % kInRun) * kVector);
  }

  // Reads the scales of this row's weights, waits for earlier kernels, and asks for the first
  // steps' input. If an earlier kernel may write the scales, the caller must have waited already.
  MLAFUSE_DEVICE void start(const ScaledWeights& weights, int row) {
    const uint32_t stored = kFp8 ? weights.read_scale(row, first_column(min(lane, steps - 1))) : 0;
    pdl_wait();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) read(ahead[i], min(i, steps - 1));
    if (kFp8) scales = weights.decode(stored);
  }

  // After `start`. Has L1 fetch the input of the next four steps.
  MLAFUSE_DEVICE void prefetch() const {
    if (kAhead + part >= steps) return;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) prefetch_l1(token_of(t) + first_column(kAhead + part));
  }

  // After `start`. Calls `consume(step, operand)` for each step, which must pass them to `add`.
  template <class Consume>
  MLAFUSE_DEVICE void run(Consume consume) {
#pragma unroll 1
    for (int first = 0; first < steps; first += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= steps) break;
        consume(first + i, ahead[i]);
        if (first + i + kAhead < steps) read(ahead[i], first + i + kAhead);
      }
    }
  }

  // `chunk` is where the step's weights start in the warp's first row.
  MLAFUSE_DEVICE void add(int step, Operand& input, const uint8_t* chunk, int pitch) {
    const float scale = kFp8 ? shuffle(scales, step) : 1;
#pragma unroll
    for (int i = 0; kFp8 && i < kTiles * kVectors; ++i) {
      input[i / kVectors][i % kVectors] = magnify(input[i / kVectors][i % kVectors]);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const uint8_t* row = chunk + (r * kTileRows + quad) * pitch + part * sizeof(uint4);
      float unscaled[kTiles][4]{};
      auto& products = kFp8 ? unscaled : sums[r];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const uint8_t* from = row + i * kRunBytes;
        const uint4 upper = load(from), lower = load(from + kTileRows / 2 * pitch);
        if constexpr (kFp8) {
          multiply(products, widen_rows(upper.x, lower.x), widen_rows(upper.y, lower.y), input,
                   2 * i);
          multiply(products, widen_rows(upper.z, lower.z), widen_rows(upper.w, lower.w), input,
                   2 * i + 1);
        } else {
          multiply(products, {upper.x, lower.x, upper.y, lower.y},
                   {upper.z, lower.z, upper.w, lower.w}, input, i);
        }
      }
#pragma unroll
      for (int i = 0; kFp8 && i < 4 * kTiles; ++i) {
        float& sum = sums[r][i / 4][i % 4];
        sum = fmaf(products[i / 4][i % 4], scale, sum);
      }
    }
  }

  // `first_row` is the warp's first among the block's.
  template <int kRows>
  MLAFUSE_DEVICE void write(PartialSums<kSplits, kRows, kTiles>& to, int first_row) const {
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles * 4; ++i) {
      const int r = i / 4 / kTiles, t = i / 4 % kTiles, place = i % 4;
      const int token = t * kTileTokens + 2 * part + place % 2;
      const int row = first_row + r * kTileRows + place / 2 * 8 + quad;
      to.terms[split][token][row] = sums[r][t][place] * (kFp8 ? kSumFactor : 1);
    }
  }

 private:
  // A missing token repeats the last one, and its sums are never read.
  MLAFUSE_DEVICE const uint16_t* token_of(int tile) const {
    return x.at<uint16_t>(min(tile * kTileTokens + quad, tokens - 1));
  }

  MLAFUSE_DEVICE void read(Operand& to, int step) const {
#pragma unroll
    for (int i = 0; i < kTiles * kVectors; ++i) {
      const int t = i / kVectors, v = i % kVectors;
      to[t][v] = vector_of(token_of(t), step, v);
    }
  }

  // Two instructions' weights, with the two halves of each token's vector v.
  static MLAFUSE_DEVICE void multiply(float (&products)[kTiles][4], uint4 first, uint4 second,
                                      const Operand& input, int v) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      mma(Bf16{}, products[t], first, uint2{input[t][v].x, input[t][v].y});
      mma(Bf16{}, products[t], second, uint2{input[t][v].z, input[t][v].w});
    }
  }
};

}  // namespace mlafuse::window_projections
