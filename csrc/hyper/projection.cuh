// The projection of the streams to a token's logits, over the columns of one warp.
#pragma once

#include "arguments.cuh"

namespace mlafuse::hyper {

constexpr int kRowTiles = kLogits / kTileTokens;

// As an mma leaves them: lane 4 q + i has logits q, q + 8 and q + 16 of tokens 2 i and 2 i + 1.
struct Products {
  float value[kRowTiles][2];
};

// A block's columns of every stream's weights. They stay in shared memory for all its tiles.
template <int kColumns>
struct Weights {
  // The padding puts the vectors of two neighbouring quads in different banks.
  alignas(16) float rows[kLogits][kStreams * kColumns + 4];
  Mbarrier loaded[kStreams];

  // Calls `copy(stream, to, from, bytes)` for each run of the block's weights.
  template <class Copy>
  MLAFUSE_DEVICE void for_each_run(const HyperConnection& p, int rank, Copy copy) {
#pragma unroll 1
    for (int stream = 0; stream < kStreams; ++stream) {
      const float* from = p.fn.at<float>(0) + stream * p.hidden + rank * kColumns;
#pragma unroll 4
      for (int row = 0; row < kLogits; ++row) {
        copy(stream, &rows[row][stream * kColumns], from + row * p.fn.outer, 4 * kColumns);
      }
    }
  }

  // One thread calls each of the next three.
  MLAFUSE_DEVICE void init() {
    for (Mbarrier& barrier : loaded) {
      barrier.init(1);
      barrier.arrive_expect_tx(kLogits * kColumns * sizeof(float));
    }
  }

  MLAFUSE_DEVICE void prefetch(const HyperConnection& p, int rank) {
    for_each_run(p, rank, [](int, float*, const float* from, int bytes) {
      tma_prefetch(from, bytes);
    });
  }

  MLAFUSE_DEVICE void fetch(const HyperConnection& p, int rank) {
    for_each_run(p, rank, [&](int stream, float* to, const float* from, int bytes) {
      loaded[stream].tma_load(to, from, bytes);
    });
  }

  // The thread's eight weights in a tile of rows. No other thread touches them.
  MLAFUSE_DEVICE float* own(int row_tile, int stream) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const int column = warp * kWarpColumns + lane % kQuadLanes * kVector;
    return &rows[row_tile * kTileTokens + lane / kQuadLanes][stream * kColumns + column];
  }
};

// A projection takes the streams one by one. Each comes as it was `mixed`, and `rounded`.
// It also sums the squares of the thread's values, in whichever form it projects.

// For a small batch: in float32 throughout, from the streams before they are rounded.
struct FloatProjection {
  static constexpr bool kLoops = false;  // Each tile has a cluster of its own.

  Products sums{};
  float squares = 0;

  template <int kColumns>
  static MLAFUSE_DEVICE void prepare(Weights<kColumns>&) {}

  template <int kColumns>
  MLAFUSE_DEVICE void add(Weights<kColumns>& weights, int stream, const Floats& mixed, uint4,
                          int tokens) {
    squares += sum_of_squares(mixed);
    weights.loaded[stream].wait(0);
    Quad own[kRowTiles][2];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      own[tile][0] = load_quad(weights.own(tile, stream));
      own[tile][1] = load_quad(weights.own(tile, stream) + 4);
    }
    const int part = threadIdx.x % kQuadLanes;
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      float dots[kRowTiles]{};
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float value = shuffle(mixed[i], token * kQuadLanes + part);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          dots[tile] = fmaf(own[tile][i / 4].value[i % 4], value, dots[tile]);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const float dot = reduce_lanes<kQuadLanes>(dots[tile], Sum{});
        if (token == 2 * part) sums.value[tile][0] += dot;
        if (token == 2 * part + 1) sums.value[tile][1] += dot;
      }
    }
  }

  MLAFUSE_DEVICE Products products() const { return sums; }
};

// For a large batch: on the tensor cores, from the streams as they are stored. A weight becomes the
// sum of two bfloat16, which has 16 significant bits where the host's TF32 has 11.
struct SplitProjection {
  static constexpr bool kLoops = true;  // A cluster takes one tile after another.

  float sums[kRowTiles][4]{};
  float squares = 0;

  // Turns every four weights, in place, into the first operand of an mma. Its upper eight rows hold
  // the weights rounded to bfloat16, and its lower eight what the rounding has left.
  template <int kColumns>
  static MLAFUSE_DEVICE void prepare(Weights<kColumns>& weights) {
#pragma unroll 1
    for (int stream = 0; stream < kStreams; ++stream) {
      weights.loaded[stream].wait(0);
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        float* four = weights.own(i / 2, stream) + i % 2 * 4;
        const uint4 bits = load(four);
        const uint2 first = split(bits.x, bits.y), second = split(bits.z, bits.w);
        store(four, uint4{first.x, first.y, second.x, second.y});
      }
    }
  }

  template <int kColumns>
  MLAFUSE_DEVICE void add(Weights<kColumns>& weights, int stream, const Floats&, uint4 rounded,
                          int) {
    squares += sum_of_squares(widen<Bf16>(rounded));
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const float* own = weights.own(tile, stream);
      mma(Bf16{}, sums[tile], load(own), uint2{rounded.x, rounded.y});
      mma(Bf16{}, sums[tile], load(own + 4), uint2{rounded.z, rounded.w});
    }
  }

  MLAFUSE_DEVICE Products products() const {
    Products whole;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      whole.value[tile][0] = sums[tile][0] + sums[tile][2];
      whole.value[tile][1] = sums[tile][1] + sums[tile][3];
    }
    return whole;
  }

 private:
  // The bits of two float32, as a pair of bfloat16 and the pair of their remainders.
  static MLAFUSE_DEVICE uint2 split(uint32_t first, uint32_t second) {
    const float a = __uint_as_float(first), b = __uint_as_float(second);
    const uint32_t pair = pack(Bf16{}, a, b);
    const float2 rounded = unpack(Bf16{}, pair);
    return {pair, pack(Bf16{}, a - rounded.x, b - rounded.y)};
  }
};

}  // namespace mlafuse::hyper
