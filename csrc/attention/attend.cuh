// The first kernel: attention over a block's share of the rows.
//
// Cache rows are on the wide side of the tensor cores, and columns on the narrow one, so heads are
// padded only to a multiple of 8. A tile takes three steps, with a barrier after the first two:
//   score       A warp takes half the rows and a quarter of the width, and keeps that query.
//   soften      Eight lanes take a column, add its quarters, and update its softmax.
//   accumulate  A warp takes all rows and an eighth of the latent.
#pragma once

#include <type_traits>

#include "../sm90/widening.cuh"
#include "rows.cuh"

namespace mlafuse::attention {

constexpr int kQuarters = kLatentWidth / kScaleWidth;

template <Layout kLayout, int kTiles>
struct alignas(16) AttendMemory {
  static constexpr int kColumns = kTiles * kTileColumns, kTileBytes = Loader<kLayout>::kTileBytes;
  static constexpr int kQueryBytes = kColumns * Row<kPlain>::kBytes;
  static constexpr int kLastStage = (kStages - 1) * kTileBytes;

  // The query passes through the last stage before that is first filled.
  uint8_t ring[kLastStage + (kQueryBytes > kTileBytes ? kQueryBytes : kTileBytes)];
  // Rows of these two are padded against bank conflicts. In kScaled, each quarter of the latent
  // has weights of its own, which include its scales.
  float scores[kQuarters][kColumns][kTileRows + 4];
  uint16_t weights[kLayout == kScaled ? kQuarters : 1][kColumns][kTileRows + kVector];
  float query_factors[kQuarters][kColumns];  // that undo `to_halves`
  float shrink[kColumns];  // what the earlier tiles' sums count for, under the new maximum
  typename Loader<kLayout>::Positions positions;
  Schedule schedule;
};

// One unit's part of a block's share.
template <Layout kLayout, int kTiles>
struct Segment {
  using Memory = AttendMemory<kLayout, kTiles>;
  using Bytes = Row<kLayout>;
  static constexpr int kSteps = kScaleWidth / 16, kSliceTiles = kSliceWidth / 16;
  static constexpr int kColumnLanes = kThreads / (kMaxColumnTiles * kTileColumns);
  // One instruction turns two FP8 values into float16, where bfloat16 takes three. But the other
  // operand must then fit float16's range, which weights with a scale for each row would not.
  static constexpr bool kHalves = kLayout == kFp8;
  using Element = std::conditional_t<kHalves, Fp16, Bf16>;
  static constexpr float kWeightFactor = kHalves ? 0x1p14f : Bytes::kNarrow ? kOperandFactor : 1;
  static constexpr float kResultFactor = kHalves ? 0x1p-14f : Bytes::kNarrow ? kSumFactor : 1;
  static_assert(kColumnLanes == kRowLanes && kTileRows == 4 * kColumnLanes);

  const Attention& p;
  Memory& memory;
  const int token;
  const Unit unit;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, quad = lane / 4;
  const int quarter = warp / 2, own_column = threadIdx.x / kColumnLanes;
  const float cache_scale = p.cache.scale ? *p.cache.scale : 1.0f;
  uint2 query[kSteps + 1][kTiles];  // The last step is the RoPE part's.
  float sums[kSliceTiles][kTiles][4]{};
  float largest = kNoScore, total = 0;

  // With `early`, the previous kernel may still be writing the query and some rows.
  MLAFUSE_DEVICE void run(int first_tile, int tiles, bool early) {
    if (!early) copy_query();
    Loader<kLayout> loader(p, token, unit, first_tile, tiles);
    if (early) {
      pdl_wait();
      copy_query();
    }
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) loader.issue(memory.ring, memory.positions);
    pdl_launch_dependents();
    const int visible = unit.length - (unit.tokens - 1 - own_column / p.heads);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    read_query();
#pragma unroll 1
    for (uint32_t tile = 0; tile < tiles; ++tile) {
      const uint8_t* rows = memory.ring + tile % kStages * Memory::kTileBytes;
      score(rows);
      __syncthreads();
      loader.issue(memory.ring, memory.positions);
      if (warp < 2 * kTiles) soften(rows, memory.positions[tile % kStages], visible);
      cp_async_wait<kStages - 2>();
      __syncthreads();
      accumulate(rows);
    }
    write_partials();
  }

 private:
  MLAFUSE_DEVICE void copy_query() const {
    if (own_column >= Memory::kColumns) return;
    const bool present = own_column < unit.tokens * p.heads;
    const int column = present ? own_column : 0;
    const auto* from = p.query.at<uint16_t>(token + column / p.heads, column % p.heads);
    Row<kPlain>::copy(memory.ring + Memory::kLastStage,
                      present ? reinterpret_cast<const uint8_t*>(from) : nullptr);
  }

  // Beside FP8, a lane takes four neighbouring values: see `widen_rows`.
  MLAFUSE_DEVICE void read_query() {
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      const bool narrow = step < kSteps ? Bytes::kNarrow : Bytes::kNarrowRope;
      const int own = 2 * quarter * (step < kSteps ? kScaleWidth : 16);
      const int fixed = 2 * (step < kSteps ? 16 * step : kLatentWidth);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        const auto at = [&](int byte, int later) {
          return memory.ring + Memory::kLastStage + t * kTileColumns * Row<kPlain>::kBytes +
                 Row<kPlain>::place(quad, own + byte, fixed + later);
        };
        if (narrow) {
          const uint2 bits = *reinterpret_cast<const uint2*>(at(lane % 4 * sizeof(uint2), 0));
          const uint4 magnified = magnify({bits.x, bits.y});
          query[step][t] = kHalves ? bits : uint2{magnified.x, magnified.y};
        } else {
          const auto pair = [&](int later) {
            return *reinterpret_cast<const uint32_t*>(at(lane % 4 * sizeof(uint32_t), later));
          };
          query[step][t] = {pair(0), pair(sizeof(uint4))};
        }
      }
    }
    if constexpr (kHalves) to_halves();
  }

  // Each column's quarter is scaled by a power of two, so that its largest value is near 2^14.
  MLAFUSE_DEVICE void to_halves() {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      uint32_t largest_pair = 0;
#pragma unroll
      for (int step = 0; step <= kSteps; ++step) {
        largest_pair = larger_magnitudes(largest_pair, query[step][t].x);
        largest_pair = larger_magnitudes(largest_pair, query[step][t].y);
      }
      const float2 two = unpack(Bf16{}, largest_pair);
      const float size = reduce_lanes<4>(fmaxf(fmaxf(two.x, two.y), 0x1p-100f), Max{});
      const float undo = __uint_as_float(__float_as_uint(size) & 0x7f800000) * 0x1p-14f;
      const float factor = __uint_as_float(0x7f000000 - __float_as_uint(undo));
      const auto convert = [&](uint32_t pair) {
        return pack(Fp16{}, unpack(Bf16{}, pair).x * factor, unpack(Bf16{}, pair).y * factor);
      };
#pragma unroll
      for (int step = 0; step <= kSteps; ++step) {
        query[step][t] = {convert(query[step][t].x), convert(query[step][t].y)};
      }
      if (warp % 2 == 0 && lane % 4 == 0) {
        memory.query_factors[quarter][t * kTileColumns + quad] = undo;
      }
    }
  }

  static MLAFUSE_DEVICE uint4 widen_keys(uint32_t upper, uint32_t lower) {
    if constexpr (!kHalves) return widen_rows(upper, lower);
    const uint2 a = widen_fp8(upper), b = widen_fp8(lower);
    return {a.x, b.x, a.y, b.y};
  }

  MLAFUSE_DEVICE void multiply(float (&to)[kTiles][4], uint4 keys, int step) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) mma(Element{}, to[t], keys, query[step][t]);
  }

  static MLAFUSE_DEVICE float row_scale(const uint8_t* rows, int row, int of_quarter) {
    if constexpr (kLayout != kScaled) return 1;
    return reinterpret_cast<const float*>(rows + Bytes::place(row, Bytes::kScales))[of_quarter];
  }

  MLAFUSE_DEVICE void score(const uint8_t* rows) const {
    const int first_row = warp % 2 * 16, half = lane / 16 * sizeof(uint4);
    const auto read = [&](int own, int fixed) {
      return ldmatrix<false>(rows + Bytes::place(first_row + lane % 16, own, fixed));
    };
    float products[kTiles][4]{}, rope[kTiles][4]{};
    const int own_rope = Bytes::kNarrowRope ? 16 * quarter : 32 * quarter + half;
    const uint4 rotated = read(own_rope, Bytes::kRope);
    // Where both parts are of one kind, they share their sums.
    constexpr bool kAlike = Bytes::kNarrow == Bytes::kNarrowRope;
    multiply(kAlike ? products : rope,
             Bytes::kNarrowRope ? widen_keys(rotated.x, rotated.y) : rotated, kSteps);
#pragma unroll
    for (int step = 0; step < kSteps; step += Bytes::kNarrow ? 2 : 1) {
      const uint4 keys =
          read(quarter * kScaleWidth * Bytes::kValueBytes + half, 16 * step * Bytes::kValueBytes);
      multiply(products, Bytes::kNarrow ? widen_keys(keys.x, keys.y) : keys, step);
      if constexpr (Bytes::kNarrow) multiply(products, widen_keys(keys.z, keys.w), step + 1);
    }
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int own_row = first_row + 8 * lower + quad;
      const float scale = kHalves ? 1 : kResultFactor * row_scale(rows, own_row, quarter);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int t = i / 2, place = 2 * lower + i % 2;
        const float product = products[t][place];
        memory.scores[quarter][t * kTileColumns + lane % 4 * 2 + i % 2][own_row] =
            kAlike ? product * scale : fmaf(product, scale, rope[t][place]);
      }
    }
  }

  // A lane takes four rows. It keeps its own part of the column's total.
  MLAFUSE_DEVICE void soften(const uint8_t* rows, const int* positions, int visible) {
    const int first_row = lane % kColumnLanes * 4;
    float scores[4]{}, next = largest;
#pragma unroll
    for (int part = 0; part < kQuarters; ++part) {
      const Quad terms = load_quad(&memory.scores[part][own_column][first_row]);
      const float factor = kHalves ? memory.query_factors[part][own_column] : 1;
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = fmaf(terms.value[i], factor, scores[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool counts = positions[first_row + i] < visible;
      scores[i] = counts ? scores[i] * (p.softmax_scale * cache_scale) : -INFINITY;
      next = fmaxf(next, scores[i]);
    }
    next = reduce_lanes<kColumnLanes>(next, Max{});
    const float shrink = fast_exp(largest - next);
    largest = next;
    total *= shrink;
    if (first_row == 0) memory.shrink[own_column] = shrink;
#pragma unroll
    for (int i = 0; i < 4; ++i) total += scores[i] = fast_exp(scores[i] - next);
#pragma unroll
    for (int part = 0; part < (kLayout == kScaled ? kQuarters : 1); ++part) {
      const auto weight = [&](int i) {
        return scores[i] * kWeightFactor * row_scale(rows, first_row + i, part);
      };
      store(&memory.weights[part][own_column][first_row],
            uint2{pack(Element{}, weight(0), weight(1)), pack(Element{}, weight(2), weight(3))});
    }
  }

  // The A operands for 16 latent values: of the tile's first 16 rows, and of its last.
  MLAFUSE_DEVICE void read_values(const uint8_t* rows, int tile, uint4 (&values)[2]) const {
    const auto read = [&](int later) {
      const int own = warp * kSliceWidth * Bytes::kValueBytes;
      return ldmatrix<true>(rows + Bytes::place(lane, own, 16 * tile * Bytes::kValueBytes + later));
    };
    const uint4 left = read(0);
    if constexpr (Bytes::kNarrow) {
      // ldmatrix moves pairs of bytes, so a word has two neighbouring values of two rows.
      const auto operand = [](uint32_t early, uint32_t late) -> uint4 {
        if constexpr (kHalves) {
          const uint2 a = widen_fp8(__byte_perm(early, 0, 0x3120));
          const uint2 b = widen_fp8(__byte_perm(late, 0, 0x3120));
          return {a.x, a.y, b.x, b.y};
        }
        return {widen_pair<0, 2>(early), widen_pair<1, 3>(early), widen_pair<0, 2>(late),
                widen_pair<1, 3>(late)};
      };
      values[0] = operand(left.x, left.y), values[1] = operand(left.z, left.w);
    } else {
      const uint4 right = read(sizeof(uint4));
      values[0] = {left.x, right.x, left.y, right.y};
      values[1] = {left.z, right.z, left.w, right.w};
    }
  }

  MLAFUSE_DEVICE void accumulate(const uint8_t* rows) {
    const auto& shared_weights = memory.weights[kLayout == kScaled ? quarter : 0];
    uint4 weights[kTiles];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      weights[t] = ldmatrix<false>(&shared_weights[t * kTileColumns + lane % 8][lane / 8 * 8]);
      const float2 shrink = reinterpret_cast<float2*>(memory.shrink + t * kTileColumns)[lane % 4];
#pragma unroll
      for (int i = 0; i < 4 * kSliceTiles; ++i) {
        sums[i / 4][t][i % 4] *= i % 2 ? shrink.y : shrink.x;
      }
    }
#pragma unroll
    for (int tile = 0; tile < kSliceTiles; ++tile) {
      uint4 values[2];
      read_values(rows, tile, values);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma(Element{}, sums[tile][t], values[0], {weights[t].x, weights[t].y});
        mma(Element{}, sums[tile][t], values[1], {weights[t].z, weights[t].w});
      }
    }
  }

  // `Attention::latent_at` undoes this order.
  MLAFUSE_DEVICE void write_partials() {
    const int first = (blockIdx.x + token) * p.columns(), columns = unit.tokens * p.heads;
    total = reduce_lanes<kColumnLanes>(total, Sum{});
    if (own_column < columns && lane % kColumnLanes == 0) {
      p.softmaxes[first + own_column] = {largest, total};
    }
    const float factor = Bytes::kNarrow ? kResultFactor * cache_scale : 1;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int t = i / 2, odd = i % 2, column = t * kTileColumns + lane % 4 * 2 + odd;
      if (column >= columns) continue;
      float* to = p.partials + (first + column) * kLatentWidth + warp * kSliceWidth + 4 * quad;
#pragma unroll
      for (int tile = 0; tile < kSliceTiles; tile += 2) {
        store(to + 16 * tile, Quad{{sums[tile][t][odd] * factor, sums[tile][t][odd + 2] * factor,
                                    sums[tile + 1][t][odd] * factor,
                                    sums[tile + 1][t][odd + 2] * factor}});
      }
    }
  }
};

// Two blocks fit an SM, where their shared memory does.
template <Layout kLayout, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles < kMaxColumnTiles ? 2 : 1)
    attend_kernel(const __grid_constant__ Attention p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    auto& memory = *reinterpret_cast<AttendMemory<kLayout, kTiles>*>(shared_memory());
    Schedule& schedule = memory.schedule;
    if (!p.settled) pdl_wait();
    if (p.settled) pdl_launch_dependents();
    const int share = schedule.build(p), from = blockIdx.x * share, to = from + share;
    bool early = p.settled && !p.context.selection.data;
#pragma unroll 1
    for (int token = schedule.first_past(p, from); token < p.tokens && schedule.starts[token] < to;
         ++token) {
      const Unit unit = schedule.units[token];
      const int start = schedule.starts[token];
      const int first = max(from - start, 0), end = min(to - start, unit.tiles());
      if (first >= end) continue;
      if (!early) pdl_wait();
      Segment<kLayout, kTiles>{p, memory, token, unit}.run(first, end - first, early);
      early = false;
      __syncthreads();
    }
    // Idle blocks make room at once. But the kernel must not end before the previous one.
    if (!blockIdx.x) pdl_wait();
  }
}

}  // namespace mlafuse::attention
