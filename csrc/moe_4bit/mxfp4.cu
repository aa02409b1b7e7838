// DeepSeek-V4's MoE block: MXFP4 experts, and a shared one in block FP8.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "launch.cuh"
#include "mxfp4.cuh"
#include "v4_routing.cuh"

namespace mlafuse {
namespace moe::four_bit {

struct DeepSeekV4 {
  using Format = Mxfp4;
  using Shared = BlockFp8Shared;

  static MLAFUSE_DEVICE V4Chooser chooser(const Params& p) { return {p}; }
};

}  // namespace moe::four_bit

using Mxfp4MoeBlock = moe::four_bit::Params;

inline const char* mxfp4_moe_block(const Mxfp4MoeBlock& p, const Stream& stream) {
  return moe::four_bit::launch_block<moe::four_bit::DeepSeekV4>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(mxfp4_moe_block, Mxfp4MoeBlock)
#endif
