// A small batch's MoE block with 4-bit experts. Its router and its routing are those of ../moe.
//
// A Model names the routed experts' Format, the Shared expert's, and what chooses the experts.
#pragma once

#include <algorithm>

#include "../moe/router.cuh"
#include "experts.cuh"
#include "sum.cuh"

namespace mlafuse::moe::four_bit {

constexpr int kMaxHidden = 7168;

template <class Model>
const char* launch_block(const Params& params, const Stream& stream) {
  const Block& p = params.block;
  if (p.hidden % (kClusterBlocks * kBoxSpan) || p.hidden < kMinRouterHidden ||
      p.hidden > kMaxHidden || p.tokens > kMax4BitMoeTokens) {
    return "there is no kernel for this shape";
  }
  if (p.tokens == 0) return nullptr;
  using Format = typename Model::Format;
  using Shared = typename Model::Shared;
  Streams streams{{}, {}, {}, params, Ring::kMaxBuffers};
  for (const bool is_down : {false, true}) {
    MatrixMaps& maps = is_down ? streams.down : streams.gate_up;
    if (const char* error = Format::Boxes::encode(maps, Projection::of(p, is_down))) return error;
  }
  if (p.shared_visits()) {
    if (const char* error = encode_shared<Shared>(streams.shared, p)) return error;
  }
  const auto bytes = [&] { return ExpertsMemory<Model>(p, streams.stages).layout.bytes; };
  while (bytes() > kMaxSharedBytes) --streams.stages;
  // As many clusters as fit at once. One that had to wait would double the time.
  LaunchShape shape{kClusterBlocks, kConsumerThreads + kWarpSize, bytes(), kClusterBlocks};
  int clusters = 0;
  if (const char* error = allow_large_clusters<experts_kernel<Model>>(shape, stream, clusters)) {
    return error;
  }
  shape.blocks *= std::min(clusters, p.multiprocessors / kClusterBlocks);
  if (const char* error = launch_router(p, stream)) return error;
  if (const char* error = launch_max_shared(experts_kernel<Model>, shape, stream, streams)) {
    return error;
  }
  const int blocks = p.hidden / kSumOutputs * ceil_div(p.tokens, kTileTokens);
  const LaunchShape sum{blocks, kSumThreads, sizeof(SumMemory)};
  return launch_max_shared(sum_kernel<Shared>, sum, stream, params);
}

}  // namespace mlafuse::moe::four_bit
