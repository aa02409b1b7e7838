// A GEMM of a few rows of weights with a few tokens. A producer thread streams the weights by TMA
// through a ring of shared-memory buffers. Consumer warps split each buffer by columns, and add up
// their partial sums in a fixed order.
#pragma once

#include <type_traits>

#include "../sm90/ring.cuh"
#include "staging.cuh"

namespace mlafuse {

constexpr int kTileRows = 16, kTileTokens = 8;  // of one tensor-core instruction
constexpr int kChunkBytes = 128;                // of each row, that a warp multiplies in a step
constexpr int kRowPadding = 64;                 // puts neighbouring rows in different banks

struct Weights {
  const uint8_t* data;
  int64_t pitch;
  View scales;  // [rows / kGroup, groups], or [rows]; absent for 16-bit weights
};

// kWarps warps multiply kRows rows of kWidth weights by up to kTiles x kTileTokens tokens.
template <bool kFp8, int kWidth, int kRows, int kWarps, int kTiles>
struct StreamingGemm {
  static constexpr int kRowBytes = kWidth * (kFp8 ? 1 : 2), kGroups = kWidth / kGroup;
  static constexpr int kStepBytes = kWarps * kChunkBytes, kSteps = kRowBytes / kStepBytes;
  static constexpr int kPitch = kStepBytes + kRowPadding, kBufferBytes = kRows * kPitch;
  static constexpr int kStagedPitch = kRowBytes + kRowPadding;
  static constexpr int kSumsPitch = kWarps * kRows + 4;  // floats a token, padded likewise
  static constexpr int kRowTiles = kRows / kTileRows;
  static_assert(kSteps * kStepBytes == kRowBytes && kGroup % kRows == 0);

  // Waits until the buffer is free and loads its weights. The caller loads `extra_bytes` more.
  static MLAFUSE_DEVICE void fill(Ring& ring, const Ring::Cursor& cursor, uint8_t* to,
                                  const Weights& w, int first_row, int step, int extra_bytes = 0) {
    if (cursor.lap) ring.empty[cursor.index].wait(~cursor.lap & 1);
    Mbarrier& full = ring.full[cursor.index];
    full.arrive_expect_tx(kRows * kStepBytes + extra_bytes);
    const uint8_t* from = w.data + first_row * w.pitch + step * kStepBytes;
#pragma unroll 4
    for (int i = 0; i < kRows; ++i) full.tma_load(to + i * kPitch, from + i * w.pitch, kStepBytes);
  }

  // A lane's share of the tokens' chunk: two runs of 16 bytes. That is not the mma's order of
  // columns, but the weights are read in the same order, so the dot products are the same.
  struct Operand {
    uint4 bits[kTiles][2];
    float2 scales[kTiles];
  };

  const int warp, tokens;
  const int quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
  float sums[kRowTiles][kTiles][4]{};

  MLAFUSE_DEVICE StreamingGemm(int warp, int tokens) : warp(warp), tokens(tokens) {}

  // Missing tokens get the last one's values and any scale. Their sums are dropped.
  MLAFUSE_DEVICE Operand read(const Staged& from, int step) const {
    const int chunk = step * kWarps + warp;
    Operand x;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int token = min(t * kTileTokens + quad, tokens - 1);
      const uint8_t* own = from.values + (token * from.pitch + part * 16) + chunk * kChunkBytes;
      x.bits[t][0] = load(own);
      x.bits[t][1] = load(own + kChunkBytes / 2);
      if (kFp8) x.scales[t] = reinterpret_cast<float2*>(from.scales_of(chunk))[4 * t + part];
    }
    return x;
  }

  // Lane i gets the scale of this warp's block of weights in step i.
  MLAFUSE_DEVICE float block_scales(const Weights& w, bool per_token, int first_row) const {
    const int step = min(int(threadIdx.x % kWarpSize), kSteps - 1);
    if (!kFp8 || per_token) return 1;
    return *w.scales.at<float>(first_row / kGroup, step * kWarps + warp);
  }

  // Consumes a buffer that has been filled.
  MLAFUSE_DEVICE void add(Ring& ring, const Ring::Cursor& cursor, const uint8_t* buffer,
                          const Operand& x, float block_scales, int step) {
    const uint8_t* from = buffer + (quad * kPitch + warp * kChunkBytes + part * 16);
    const float scale = kFp8 && kSteps > 1 ? shuffle(block_scales, step) : block_scales;
    float products[kRowTiles][kTiles][4]{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint8_t* upper = from + r * kTileRows * kPitch + i * kChunkBytes / 2;
        multiply(kFp8 ? products[r] : sums[r], load(upper), load(upper + 8 * kPitch), x, i);
      }
    }
    if (cursor.refills > 0) {
      fence_proxy_async();
      ring.empty[cursor.index].arrive();
    }
    if constexpr (kFp8) {
      for_each_sum([&](int r, int t, int i) {
        const float both = (i % 2 ? x.scales[t].y : x.scales[t].x) * scale;
        sums[r][t][i] = fmaf(products[r][t][i], both, sums[r][t][i]);
      });
    }
  }

  // A thread's part in the result: two neighbouring rows of every kStride-th token.
  static constexpr int kPairs = kRows / 2, kStride = kWarps * kWarpSize / kPairs;

  static MLAFUSE_DEVICE int pair_row() { return threadIdx.x % kPairs * 2; }

  static MLAFUSE_DEVICE float2 row_scales(const Weights& w, bool per_token, int first_row) {
    if (!kFp8 || !per_token) return {1, 1};
    const int row = first_row + pair_row();
    return {*w.scales.at<float>(row), *w.scales.at<float>(row + 1)};
  }

  // Adds up the warps' sums, and calls `take(token, pair)` with the thread's part of the result.
  template <class Take>
  MLAFUSE_DEVICE void finish(float* shared, float2 row_scales, Take take) {
    for_each_sum([&](int r, int t, int i) {
      const int token = t * kTileTokens + 2 * part + i % 2, row = r * kTileRows + i / 2 * 8 + quad;
      if (token < tokens) shared[token * kSumsPitch + warp * kRows + row] = sums[r][t][i];
    });
    sync_first_threads<kWarps * kWarpSize>();
#pragma unroll
    for (int first = 0; first < kTiles * kTileTokens; first += kStride) {
      const int token = first + threadIdx.x / kPairs;
      if (token >= tokens) break;
      const float2* terms = reinterpret_cast<float2*>(shared + token * kSumsPitch + pair_row());
      float2 sum = terms[0];
#pragma unroll
      for (int i = 1; i < kWarps; ++i) sum.x += terms[i * kPairs].x, sum.y += terms[i * kPairs].y;
      take(token, pack(Bf16{}, sum.x * row_scales.x, sum.y * row_scales.y));
    }
  }

 private:
  template <class Visit>
  static MLAFUSE_DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles * 4; ++i) visit(i / 4 / kTiles, i / 4 % kTiles, i % 4);
  }

  // On sm90 only `wgmma` multiplies FP8, and it needs 64 rows. Float16 gives the same products.
  static MLAFUSE_DEVICE void multiply(float (&to)[kTiles][4], uint4 upper, uint4 lower,
                                      const Operand& x, int half) {
    const auto word = [](uint4 v, int i) {
      return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
    };
    const auto four = [&](uint4 v, int i) {
      return kFp8 ? widen_fp8(word(v, i)) : uint2{word(v, 2 * i), word(v, 2 * i + 1)};
    };
#pragma unroll
    for (int i = 0; i < (kFp8 ? 4 : 2); ++i) {
      const uint2 a = four(upper, i), b = four(lower, i);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma(std::conditional_t<kFp8, Fp16, Bf16>{}, to[t], uint4{a.x, b.x, a.y, b.y},
            four(x.bits[t][half], i));
      }
    }
  }
};

}  // namespace mlafuse
