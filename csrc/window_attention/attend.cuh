// Attention of up to 16 heads of one token over a block's share of the rows.
//
// Cache rows are on the wide side of the tensor cores, and heads on the narrow one. A tile takes
// three steps, with a barrier after the first two:
//   score       A warp multiplies its slice of the rows by that of the query, which it keeps.
//   soften      A warp takes a head of each eight, adds its slices, and updates its softmax.
//   accumulate  A warp sums its slice of the rows, with their scales in the weights.
// Scores are in powers of two, not of e.
#pragma once

#include "../sm90/widening.cuh"
#include "loader.cuh"

namespace mlafuse::window {

constexpr float kLog2E = 1.4426950409f;

// What passes from one step to the next. Rows are padded against bank conflicts.
template <int kTiles>
struct alignas(16) Handover {
  static constexpr int kHeads = kTiles * kTileHeads;

  float scores[kWarps][kHeads][kTileRows + 4];
  uint16_t weights[kHeads][kTileRows + kVector];  // times kOperandFactor
  float shrink[kHeads];  // what the earlier tiles' sums count for, under the new maximum
};

// The largest of a warp's floats, none of which is NaN.
MLAFUSE_DEVICE float warp_largest(float value) {
  const auto flip = [](uint32_t bits, bool negative) { return negative ? ~bits : bits ^ 1u << 31; };
  const uint32_t bits = __float_as_uint(value), largest = warp_max(flip(bits, bits >> 31));
  return __uint_as_float(flip(largest, !(largest >> 31)));
}

template <int kTiles>
class Attender {
 public:
  // The warp's slice of the weighted sums, in the order of its registers. See `column_of`.
  float sums[kSliceSteps][kTiles][4]{};
  // The softmax of head `warp` in each tile of heads. A lane keeps its own part of the total.
  float largest[kTiles], total[kTiles]{};

  MLAFUSE_DEVICE explicit Attender(Handover<kTiles>& memory) : memory(memory) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) largest[t] = kNoScore;
  }

  // Where in a row `sums[step][..][2 * lower + ..]` of a lane in `quad` belongs.
  static MLAFUSE_DEVICE int column_of(int slice, int step, int quad, int lower) {
    const int in_step = slice == kRopeSlice ? quad + 8 * lower : 2 * quad + lower;
    return slice * kSliceWidth + 16 * step + in_step;
  }

  // What `sums` lack. Widening FP8 and the weights' factor do not cancel.
  MLAFUSE_DEVICE float sum_factor() const { return has_rope() ? 1 / kOperandFactor : kSumFactor; }

  // Beside FP8, a lane takes four neighbouring values: see `widen_rows`. A column without a head
  // repeats the last one.
  MLAFUSE_DEVICE void read_query(const Attention& p, int token, int first_head) {
    const int first = warp * kSliceWidth + part * (has_rope() ? 2 : 4), gap = has_rope() ? 4 : 1;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int head = min(first_head + t * kTileHeads + quad, p.heads - 1);
      const auto* pairs = reinterpret_cast<uint32_t*>(p.query.at<uint16_t>(token, head) + first);
#pragma unroll
      for (int step = 0; step < kSliceSteps; ++step) {
        query[step][t] = {pairs[8 * step], pairs[8 * step + gap]};
      }
    }
  }

  // One instruction turns two FP8 values into float16, where bfloat16 takes three. So each head's
  // slice becomes float16 too, scaled by a power of two that brings its largest value near 2^14.
  MLAFUSE_DEVICE void prepare_query(float softmax_scale) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float undo = has_rope() ? 1 : to_float16(t);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        score_factors[t][odd] = shuffle(undo, 4 * (2 * part + odd)) * (softmax_scale * kLog2E);
      }
    }
  }

  MLAFUSE_DEVICE void score(const Tile& tile, int bands) const {
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      if (has_rope()) score_band<true>(tile, band);
      else score_band<false>(tile, band);
    }
  }

  // A lane takes two rows.
  MLAFUSE_DEVICE void soften(const Tile& tile) {
    static_assert(kTileRows == 2 * kWarpSize && kTileHeads == kWarps);
    const uint32_t live = reinterpret_cast<const uint16_t*>(tile.live)[lane];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int head = t * kTileHeads + warp;
      float2 scores{};
#pragma unroll
      for (int slice = 0; slice < kWarps; ++slice) {
        const float2 terms = reinterpret_cast<const float2*>(memory.scores[slice][head])[lane];
        scores.x += terms.x, scores.y += terms.y;
      }
      scores = {live & 0xff ? scores.x : -INFINITY, live >> 8 ? scores.y : -INFINITY};
      const float next = warp_largest(fmaxf(fmaxf(largest[t], scores.x), scores.y));
      const float shrink = fast_exp2(largest[t] - next);
      const float2 weights{fast_exp2(scores.x - next), fast_exp2(scores.y - next)};
      largest[t] = next;
      total[t] = fmaf(total[t], shrink, weights.x + weights.y);
      store(&memory.weights[head][2 * lane],
            pack(Bf16{}, weights.x * kOperandFactor, weights.y * kOperandFactor));
      if (lane == 0) memory.shrink[head] = shrink;
    }
  }

  MLAFUSE_DEVICE void accumulate(const Tile& tile, int bands) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float2 shrink = reinterpret_cast<float2*>(memory.shrink + t * kTileHeads)[part];
#pragma unroll
      for (int i = 0; i < 4 * kSliceSteps; ++i) {
        sums[i / 4][t][i % 4] *= i % 2 ? shrink.y : shrink.x;
      }
    }
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      if (has_rope()) accumulate_band<true>(tile, band);
      else accumulate_band<false>(tile, band);
    }
  }

 private:
  Handover<kTiles>& memory;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4, part = lane % 4;
  uint2 query[kSliceSteps][kTiles];
  float score_factors[kTiles][2];  // of the two heads whose scores the lane holds

  MLAFUSE_DEVICE bool has_rope() const { return warp == kRopeSlice; }

  // Returns the factor that undoes the scaling.
  MLAFUSE_DEVICE float to_float16(int t) {
    uint32_t sizes = 0;
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step) {
      sizes = larger_magnitudes(larger_magnitudes(sizes, query[step][t].x), query[step][t].y);
    }
    const float2 two = unpack(Bf16{}, sizes);
    const float size = reduce_lanes<4>(fmaxf(fmaxf(two.x, two.y), 0x1p-100f), Max{});
    const uint32_t exponent = (__float_as_uint(size) >> 23) - 14;
    const float factor = __uint_as_float((254 - exponent) << 23);
    const auto convert = [&](uint32_t pair) {
      return pack(Fp16{}, unpack(Bf16{}, pair).x * factor, unpack(Bf16{}, pair).y * factor);
    };
#pragma unroll
    for (int step = 0; step < kSliceSteps; ++step) {
      query[step][t] = {convert(query[step][t].x), convert(query[step][t].y)};
    }
    return __uint_as_float(exponent << 23);
  }

  // The 32 bytes from `byte` on of the warp's slice, in one half of a band: first the earlier 16
  // bytes of its first and last eight rows, and then the later 16.
  template <bool kTransposed>
  MLAFUSE_DEVICE uint4 read_rows(const Tile& tile, int band, int half, int byte) const {
    const int place = Row::place(lane % 16, lane / 16 * sizeof(uint4), byte);
    const uint8_t* slice = tile.values[band] + warp * kSliceWidth;
    return ldmatrix<kTransposed>(slice + half * 16 * Row::kBytes + place);
  }

  // The exponent of a row's scale in the warp's slice, with the bias of float32 and bfloat16.
  MLAFUSE_DEVICE uint32_t scale_code(const Tile& tile, int row) const {
    return reinterpret_cast<const uint8_t*>(tile.scales + row)[warp];
  }

  template <bool kRope>
  MLAFUSE_DEVICE void score_band(const Tile& tile, int band) const {
    float products[2][kTiles][4]{}, scales[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto multiply = [&](auto type, uint4 keys, int step) {
#pragma unroll
        for (int t = 0; t < kTiles; ++t) mma(type, products[half][t], keys, query[step][t]);
      };
      const auto widened = [](uint32_t upper, uint32_t lower) -> uint4 {
        const uint2 a = widen_fp8(upper), b = widen_fp8(lower);
        return {a.x, b.x, a.y, b.y};
      };
#pragma unroll
      for (int step = 0; step < kSliceSteps; step += kRope ? 1 : 2) {
        const uint4 keys = read_rows<false>(tile, band, half, step * (kRope ? 32 : 16));
        if constexpr (kRope) {
          multiply(Bf16{}, keys, step);
        } else {
          multiply(Fp16{}, widened(keys.x, keys.y), step);
          multiply(Fp16{}, widened(keys.z, keys.w), step + 1);
        }
      }
    }
    const int first_row = band * kBandRows + quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = kRope ? 1 : __uint_as_float(scale_code(tile, first_row + 8 * i) << 23);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kTiles; ++j) {
        const int t = j / 2, odd = j % 2;
        memory.scores[warp][t * kTileHeads + 2 * part + odd][first_row + 8 * i] =
            products[i / 2][t][i % 2 * 2 + odd] * scales[i] * score_factors[t][odd];
      }
    }
  }

  template <bool kRope>
  MLAFUSE_DEVICE void accumulate_band(const Tile& tile, int band) {
    // The scales of the lane's two rows in each eight, as bfloat16. They are powers of two, so the
    // weights take them without another rounding.
    const auto scale_pair = [&](int eight) {
      const int row = band * kBandRows + 8 * eight + 2 * part;
      return scale_code(tile, row) << 7 | scale_code(tile, row + 1) << 23;
    };
    uint4 weights[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const uint16_t* own = memory.weights[t * kTileHeads + lane % 8] + band * kBandRows;
      weights[t] = ldmatrix<false>(own + lane / 8 * 8);
    }
    if constexpr (!kRope) {
      const uint4 scales{scale_pair(0), scale_pair(1), scale_pair(2), scale_pair(3)};
#pragma unroll
      for (int t = 0; t < kTiles; ++t) weights[t] = times_bf16(weights[t], scales);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto multiply = [&](uint4 values, int step) {
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          const uint4 all = weights[t];
          mma(Bf16{}, sums[step][t], values, half ? uint2{all.z, all.w} : uint2{all.x, all.y});
        }
      };
      // ldmatrix moves pairs of bytes, so a word has two neighbouring values of two rows.
      const auto widened = [](uint32_t early, uint32_t late) -> uint4 {
        return {widen_pair<0, 2>(early), widen_pair<1, 3>(early), widen_pair<0, 2>(late),
                widen_pair<1, 3>(late)};
      };
#pragma unroll
      for (int step = 0; step < kSliceSteps; step += kRope ? 1 : 2) {
        const uint4 values = read_rows<true>(tile, band, half, step * (kRope ? 32 : 16));
        if constexpr (kRope) {
          multiply({values.x, values.z, values.y, values.w}, step);
        } else {
          multiply(widened(values.x, values.y), step);
          multiply(widened(values.z, values.w), step + 1);
        }
      }
    }
  }
};

}  // namespace mlafuse::window
