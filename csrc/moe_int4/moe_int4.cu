// A small batch's MoE block with INT4 experts and a bfloat16 shared one. Its router, its routing
// and the order of its kernels are those of ../moe/moe.cu.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "../moe/router.cuh"
#include "down.cuh"
#include "gate_up.cuh"

namespace mlafuse {

using Int4MoeBlock = moe::Block;

inline const char* int4_moe_block(const Int4MoeBlock& p, const Stream& stream) {
  using namespace moe::int4;
  using moe::kThreads;
  constexpr int kStep = kClusterWarps * kGroup;
  if (p.hidden % kStep || p.hidden < moe::kMinRouterHidden || p.hidden > kMaxWarpGroups * kStep ||
      p.tokens > kMaxInt4MoeTokens) {
    return "there is no kernel for this shape";
  }
  if (p.tokens == 0) return nullptr;
  // A cluster lies within one GPC, whose SMs need not divide by its size. So one is left out.
  const int clusters = (p.multiprocessors - 1) / kClusterBlocks;
  const LaunchShape up{clusters * kClusterBlocks, kThreads, GateUpMemory(p).layout.bytes,
                       kClusterBlocks};
  const LaunchShape down{p.hidden / kTileOutputs, kThreads, DownMemory(p).layout.bytes};
  if (const char* error = moe::launch_router(p, stream)) return error;
  if (const char* error = launch_max_shared(gate_up_kernel, up, stream, p)) return error;
  return launch_max_shared(down_kernel, down, stream, p);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(int4_moe_block, Int4MoeBlock)
#endif
