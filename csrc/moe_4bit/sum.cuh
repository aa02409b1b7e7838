// The third kernel: adds each token's terms in a fixed order, and the shared expert's result.
//
// A block owns 32 outputs of up to 8 tokens. Some of its warps read the terms, while the others
// multiply the shared expert's activations.
#pragma once

#include "shared_expert.cuh"
#include "tuning.cuh"

namespace mlafuse::moe::four_bit {

constexpr int kSumOutputs = kSharedBands * kBandOutputs;
constexpr int kTermWarps = kTileTokens, kSharedWarps = 4;
constexpr int kSumThreads = (kTermWarps + kSharedWarps) * kWarpSize;

struct SumMemory {
  float routed[kTermWarps][kSumOutputs];
  float shared[kSharedWarps][kTileTokens][kSumOutputs + 4];  // padded against bank conflicts
};

template <class Shared>
struct SumBlock {
  static_assert(kSumOutputs == kWarpSize);

  const Params& params;
  const Block& p = params.block;
  SumMemory& memory = *reinterpret_cast<SumMemory*>(shared_memory());
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int first_output = blockIdx.x % (p.hidden / kSumOutputs) * kSumOutputs;
  const int first_token = blockIdx.x / (p.hidden / kSumOutputs) * kTileTokens;
  const int count = min(p.tokens - first_token, kTileTokens), token_warps = kTermWarps / count;

  MLAFUSE_DEVICE void run() const {
    pdl_wait();
    pdl_launch_dependents();
    const bool is_real = warp < count && params.visited[first_token + warp];
    if (warp < count * token_warps) add_terms();
    if (warp >= kTermWarps) multiply_shared();
    __syncthreads();
    if (warp >= count) return;
    float sum = 0;
    for (int i = 0; i < token_warps; ++i) sum += memory.routed[warp * token_warps + i][lane];
#pragma unroll
    for (int i = 0; i < kSharedWarps; ++i) sum += memory.shared[i][warp][lane];
    uint16_t* out = p.out.at<uint16_t>(first_token + warp) + first_output;
    out[lane] = pack(Bf16{}, is_real ? sum : 0, 0);
  }

 private:
  // Eight lanes read a term. Lane i has its outputs i, i + 8, i + 16 and i + 24.
  MLAFUSE_DEVICE void add_terms() const {
    constexpr int kLanes = kSumOutputs / 4, kWarpTerms = kWarpSize / kLanes, kAhead = 8;
    const int token = first_token + warp / token_warps, apart = token_warps * kWarpTerms;
    const uint32_t tiles = tiles_of(p), terms = p.router.top_k * tiles;
    const uint32_t visited = params.visited[token];
    const float* own =
        params.terms + int64_t(token) * terms * p.hidden + first_output + lane % kLanes * 4;
    Quad sum{};
#pragma unroll 1
    for (uint32_t first = warp % token_warps * kWarpTerms + lane / kLanes; first < terms;
         first += kAhead * apart) {
      Quad read[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * apart < terms) read[i] = load_quad(own + (first + i * apart) * p.hidden);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const uint32_t term = first + i * apart;
        if (term >= terms || !(visited >> term / tiles & 1)) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) sum.value[j] += read[i].value[j];
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      sum.value[j] += shuffle_xor(sum.value[j], kLanes);
      sum.value[j] += shuffle_xor(sum.value[j], 2 * kLanes);
      if (lane < kLanes) memory.routed[warp][j * kLanes + lane] = sum.value[j];
    }
  }

  MLAFUSE_DEVICE void multiply_shared() const {
    const uint16_t* token = p.activations + (first_token + min(lane / 4, count - 1)) * p.width;
    const int own = warp - kTermWarps, width = p.shared_visits() ? p.width : 0;
    const Matrices& of = p.shared.down;
    const auto* row = of.weights.at<typename Shared::Element>(0, first_output + lane / 4);
    SharedSums sums{};
    // A warp waits for two neighbouring groups at a time.
#pragma unroll 1
    for (int first = own * kStepInputs; first < width; first += kSharedWarps * kStepInputs) {
      const float2 scales = Shared::scales(of, first_output, first_output, first);
      Shared weights[kStepGroups];
      uint4 x[kStepGroups];
#pragma unroll
      for (int group = 0; group < kStepGroups; ++group) {
        const int input = first + group * kGroup + lane % 4 * kVector;
        weights[group].read(row + input, of.weights.inner);
        x[group] = load(token + input);
      }
#pragma unroll
      for (int i = 0; i < kStepGroups; ++i) weights[i].add_product(sums, x[i], scales);
    }
#pragma unroll
    for (int i = 0; i < 4 * kSharedBands; ++i) {
      memory.shared[own][column_of(i)][output_of(i / 4, i % 4)] = sums[i / 4][i % 4];
    }
  }
};

template <class Shared>
__global__ void __maxnreg__(kSumRegisters) sum_kernel(const __grid_constant__ Params p) {
  if constexpr (MLAFUSE_FOR_SM90) SumBlock<Shared>{p}.run();
}

}  // namespace mlafuse::moe::four_bit
