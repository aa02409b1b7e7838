// A linear layer for a few tokens, such as o_proj. Its weights are FP8 or bfloat16.
//
// They go from L2 straight to registers, where a fetch during earlier kernels has left them. A
// block takes 16 rows for each 8 tokens, so that it never loads more input than FP8 weights. Its
// warps split the columns, and add up their sums in a fixed order.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "../common/shapes.cuh"
#include "../common/vector.cuh"
#include "../sm90/widening.cuh"

namespace mlafuse {

struct Linear {
  View x, out;
  View weights;  // [rows, bytes]
  View scales;   // [rows / scale_rows, chunks], or absent for 16-bit weights
  int32_t tokens, rows, row_bytes, scale_rows;
};

namespace o_proj {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 16, kTileTokens = 8;  // of one tensor-core instruction
constexpr int kChunkBytes = 128;                // of each row, that a warp multiplies in a step

template <bool kFp8, int kTiles>
struct Block {
  static constexpr int kRows = kTiles * kTileRows, kTokens = kTiles * kTileTokens;
  static constexpr int kAhead = kTiles == 1 ? 2 : 1;  // chunks that a warp asks for at once
  static constexpr int kSteps = kFp8 ? 8 : 4;         // instructions along a chunk

  using Sums = float[kWarps][kTokens][kRows + 4];  // padded against bank conflicts

  // A lane's share of a chunk of 16 rows: in two of them, 16 bytes of each half.
  struct Weights {
    uint4 bits[2][2];
    float scales[2];
  };

  const Linear& p;
  const int warp = warp_index(), quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
  const int first_row = blockIdx.x * kRows, chunks = p.row_bytes / kChunkBytes;
  float sums[kTiles][kTiles][4]{};  // by tile of rows, then of tokens

  MLAFUSE_DEVICE void run() {
    if (threadIdx.x < kRows) {
      tma_prefetch(p.weights.at<uint8_t>(first_row + threadIdx.x), p.row_bytes);
    }
    pdl_wait();
#pragma unroll 1
    for (int first = warp; first < chunks; first += kAhead * kWarps) {
      Weights weights[kAhead][kTiles];
#pragma unroll
      for (int i = 0; i < kAhead * kTiles; ++i) {
        const int chunk = min(first + i / kTiles * kWarps, chunks - 1);
        weights[i / kTiles][i % kTiles] = read_weights(i % kTiles, chunk);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * kWarps < chunks) multiply(weights[i], first + i * kWarps);
      }
    }
    pdl_launch_dependents();
    add_and_write();
  }

 private:
  static MLAFUSE_DEVICE uint32_t word(uint4 bits, int i) {
    return i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w;
  }

  MLAFUSE_DEVICE Weights read_weights(int tile, int chunk) const {
    Weights weights;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = first_row + tile * kTileRows + 8 * lower + quad;
      const uint8_t* from = p.weights.at<uint8_t>(row) + chunk * kChunkBytes + part * sizeof(uint4);
      weights.bits[lower][0] = load_streaming(from);
      weights.bits[lower][1] = load_streaming(from + kChunkBytes / 2);
      weights.scales[lower] = kFp8 ? *p.scales.at<float>(row / p.scale_rows, chunk) : 1;
    }
    return weights;
  }

  // The input is read in the order of the weights. A column without a token repeats the last one.
  MLAFUSE_DEVICE void read_input(uint2 (&x)[kSteps], int tile, int chunk) const {
    constexpr int kValues = 16 * kSteps, kRun = kValues / 8;  // in a chunk; in a lane's 16 bytes
    const int token = min(tile * kTileTokens + quad, p.tokens - 1);
    const uint16_t* from = p.x.at<uint16_t>(token) + chunk * kValues + part * kRun;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      uint4 bits = load(from + step / (kSteps / 2) * (kValues / 2) + step % (kSteps / 2) * 4);
      if (kFp8) bits = times_bf16(bits, kOperandFactor);
      x[step] = {bits.x, bits.y}, x[step + 1] = {bits.z, bits.w};
    }
  }

  static MLAFUSE_DEVICE uint4 operand(const Weights& weights, int step) {
    const int half = step / (kSteps / 2), i = step % (kSteps / 2);
    const uint4 upper = weights.bits[0][half], lower = weights.bits[1][half];
    if constexpr (kFp8) return widen_rows(word(upper, i), word(lower, i));
    return {word(upper, 2 * i), word(lower, 2 * i), word(upper, 2 * i + 1), word(lower, 2 * i + 1)};
  }

  MLAFUSE_DEVICE void multiply(const Weights (&weights)[kTiles], int chunk) {
    uint2 x[kTiles][kSteps];
#pragma unroll
    for (int t = 0; t < kTiles; ++t) read_input(x[t], t, chunk);
#pragma unroll
    for (int r = 0; r < kTiles; ++r) {
      float products[kTiles][4]{};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint4 rows = operand(weights[r], step);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) mma(Bf16{}, products[t], rows, x[t][step]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        float& sum = sums[r][i / 4][i % 4];
        sum = fmaf(products[i / 4][i % 4], weights[r].scales[i % 4 / 2], sum);
      }
    }
  }

  MLAFUSE_DEVICE void add_and_write() const {
    Sums& shared = *reinterpret_cast<Sums*>(shared_memory());
#pragma unroll
    for (int i = 0; i < kTiles * kTiles * 4; ++i) {
      const int r = i / 4 / kTiles, t = i / 4 % kTiles, place = i % 4;
      shared[warp][t * kTileTokens + 2 * part + place % 2][r * kTileRows + place / 2 * 8 + quad] =
          sums[r][t][place];
    }
    __syncthreads();
    constexpr float kFactor = kFp8 ? kSumFactor : 1;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < p.tokens * kRows / 2; pair += kThreads) {
      const int token = pair / (kRows / 2), row = pair % (kRows / 2) * 2;
      float2 sum{};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const float2 terms = *reinterpret_cast<float2*>(&shared[i][token][row]);
        sum.x += terms.x, sum.y += terms.y;
      }
      store(p.out.at<uint16_t>(token) + first_row + row,
            pack(Bf16{}, sum.x * kFactor, sum.y * kFactor));
    }
  }
};

// An SM holds the blocks for 64 rows at once, and so an H100 all of a 7,168-wide model's.
template <bool kFp8, int kTiles>
__global__ void __launch_bounds__(kThreads, 4 / kTiles)
    linear_kernel(const __grid_constant__ Linear p) {
  if constexpr (MLAFUSE_FOR_SM90) Block<kFp8, kTiles>{p}.run();
}

template <bool kFp8, int kTiles = 1>
const char* launch_tiles(const Linear& p, const Stream& stream) {
  using Shape = Block<kFp8, kTiles>;
  if constexpr (Shape::kTokens < kMaxLinearTokens) {
    if (p.tokens > Shape::kTokens) return launch_tiles<kFp8, 2 * kTiles>(p, stream);
  }
  const LaunchShape shape{p.rows / Shape::kRows, kThreads, sizeof(typename Shape::Sums)};
  return launch_max_shared(linear_kernel<kFp8, kTiles>, shape, stream, p);
}

}  // namespace o_proj

inline const char* linear(const Linear& p, const Stream& stream) {
  if (p.tokens > kMaxLinearTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  return p.scales.data ? o_proj::launch_tiles<true>(p, stream)
                       : o_proj::launch_tiles<false>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(linear, Linear)
#endif
