// A small batch's MoE block with 4-bit experts. Its router, its routing and the order of its
// kernels are those of ../moe/moe.cu.
//
// A Model names the format of the routed experts' Weights, the same with fewer outputs where that
// can be had, the Shared expert's format, and what chooses the experts.
#pragma once

#include <algorithm>

#include "../moe/router.cuh"
#include "../sm90/clusters.cuh"
#include "down.cuh"
#include "gate_up.cuh"

namespace mlafuse::moe::four_bit {

template <class Model, class Weights>
const char* launch_down(const Params& params, const Stream& stream) {
  const DownMemory<Weights> memory(params.block);
  const LaunchShape shape{params.block.hidden / memory.kOutputs, kThreads, memory.layout.bytes};
  return launch_max_shared(down_kernel<Model, Weights>, shape, stream, params);
}

template <class Model>
const char* launch_block(const Params& params, const Stream& stream) {
  using Weights = typename Model::Weights;
  const Block& p = params.block;
  if (p.hidden % kClusterInputs || p.hidden < kMinRouterHidden ||
      p.hidden > kMaxUnitSteps * kClusterInputs || p.tokens > kMax4BitMoeTokens) {
    return "there is no kernel for this shape";
  }
  if (p.tokens == 0) return nullptr;
  // As many clusters as fit with an SM for each block. One that had to wait would double the time.
  const LaunchShape alone{kClusterBlocks, kThreads, kMaxSharedBytes, kClusterBlocks};
  int clusters = 0;
  if (const char* error = allow_large_clusters<gate_up_kernel<Model>>(alone, stream, clusters)) {
    return error;
  }
  clusters = std::min(clusters, p.multiprocessors / kClusterBlocks);
  const int bytes = GateUpMemory<Weights>(p).layout.bytes;
  const LaunchShape shape{clusters * kClusterBlocks, kThreads, bytes, kClusterBlocks};
  if (const char* error = launch_router(p, stream)) return error;
  if (const char* error = launch_max_shared(gate_up_kernel<Model>, shape, stream, params)) {
    return error;
  }
  if (p.hidden > kMaxNarrowHidden) return launch_down<Model, Weights>(params, stream);
  return launch_down<Model, typename Model::NarrowWeights>(params, stream);
}

}  // namespace mlafuse::moe::four_bit
