// The first kernel: the router's logits, in parts that the other two add up.
#pragma once

#include "arguments.cuh"

namespace mlafuse::moe {

// A block multiplies 8 experts by 8 tokens over one split, and each of its warps takes 256 columns.
constexpr int kRouterRows = 8, kRouterWarpColumns = 256;
constexpr int kRouterSums = kRouterRows * kTileTokens;
// A thread finishes each sum, so a block needs that many.
constexpr int kMinRouterHidden = kRouterSums / kWarpSize * kRouterWarpColumns * kRouterSplits;

// Each kind of MoE block has a copy, as each is a translation unit.
static __global__ void __maxnreg__(kRouterRegisters)
    router_kernel(const __grid_constant__ Block p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    const Router& router = p.router;
    const int warp = warp_index(), quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
    const int split = blockIdx.x % kRouterSplits, split_columns = p.hidden / kRouterSplits;
    const int tile = blockIdx.x / kRouterSplits, row_tiles = router.experts / kRouterRows;
    const int first_expert = tile % row_tiles * kRouterRows;
    const int first_token = tile / row_tiles * kTileTokens;

    const uint16_t* row = router.weights.at<uint16_t>(first_expert + quad) + split * split_columns;
    if (!first_token && !warp && !part) tma_prefetch(row, 2 * split_columns);
    pdl_wait();
    pdl_launch_dependents();

    constexpr int kLoadColumns = 4 * kVector, kLoads = kRouterWarpColumns / kLoadColumns;
    const int column = warp * kRouterWarpColumns + part * kVector;
    const uint16_t* token = p.x.at<uint16_t>(min(first_token + quad, p.tokens - 1));
    uint4 weights[kLoads], x[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      x[i] = load(token + split * split_columns + column + i * kLoadColumns);
      weights[i] = load(row + column + i * kLoadColumns);
    }
    // The instruction's lower 8 rows repeat the upper ones for the other half of the columns.
    float even[4]{}, odd[4]{};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 a{weights[i].x, weights[i].z, weights[i].y, weights[i].w};
      mma(Bf16{}, even, a, {x[i].x, x[i].y});
      mma(Bf16{}, odd, a, {x[i].z, x[i].w});
    }

    float* sums = reinterpret_cast<float*>(shared_memory());  // [warps, tokens, experts]
    float* own = sums + warp * kRouterSums + 2 * part * kRouterRows + quad;
    own[0] = even[0] + odd[2];
    own[kRouterRows] = even[1] + odd[3];
    __syncthreads();
    const int out_token = first_token + threadIdx.x / kRouterRows;
    if (threadIdx.x >= kRouterSums || out_token >= p.tokens) return;
    float sum = 0;
    for (int i = threadIdx.x; i < blockDim.x / kWarpSize * kRouterSums; i += kRouterSums) {
      sum += sums[i];
    }
    const int expert = first_expert + threadIdx.x % kRouterRows;
    router.logits[(out_token * kRouterSplits + split) * router.experts + expert] = sum;
  }
}

static inline const char* launch_router(const Block& p, const Stream& stream) {
  const int warps = p.hidden / kRouterSplits / kRouterWarpColumns;
  const int tiles = p.router.experts / kRouterRows * ceil_div(p.tokens, kTileTokens);
  const int bytes = warps * kRouterSums * sizeof(float);
  const LaunchShape shape{tiles * kRouterSplits, warps * kWarpSize, bytes};
  return launch_max_shared(router_kernel, shape, stream, p);
}

}  // namespace mlafuse::moe
