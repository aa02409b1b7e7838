// DeepSeek-V4's MoE block: MXFP4 experts, and a shared one in block FP8.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "interleaved_mxfp4.cuh"
#include "launch.cuh"
#include "mxfp4.cuh"
#include "tiled_mxfp4.cuh"
#include "v4_routing.cuh"

namespace mlafuse {
namespace moe::four_bit {

template <class Routed>
struct DeepSeekV4 {
  using Format = Routed;
  using Shared = BlockFp8Shared;

  static MLAFUSE_DEVICE V4Chooser chooser(const Params& p) { return {p}; }
};

}  // namespace moe::four_bit

using Mxfp4MoeBlock = moe::four_bit::Params;

inline const char* mxfp4_moe_block(const Mxfp4MoeBlock& p, const Stream& stream) {
  using namespace moe::four_bit;
  switch (p.packing) {
    case Packing::kMarlin: return launch_block<DeepSeekV4<TiledMxfp4>>(p, stream);
    case Packing::kHumming: return launch_block<DeepSeekV4<Mxfp4>>(p, stream);
    case Packing::kFlashInfer: return launch_block<DeepSeekV4<InterleavedMxfp4>>(p, stream);
  }
  return "there is no kernel for this packing";
}

}  // namespace mlafuse

MLAFUSE_ENTRY(mxfp4_moe_block, Mxfp4MoeBlock)
#endif
