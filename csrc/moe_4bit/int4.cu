// Kimi-K2.5's MoE block: INT4 experts, and a bfloat16 shared one.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "int4.cuh"
#include "launch.cuh"

namespace mlafuse {
namespace moe::four_bit {

struct Kimi {
  using Format = Int4;
  using Shared = PlainShared;

  static MLAFUSE_DEVICE BestScores<Sigmoid> chooser(const Params&) { return {}; }
};

}  // namespace moe::four_bit

using Int4MoeBlock = moe::four_bit::Params;

inline const char* int4_moe_block(const Int4MoeBlock& p, const Stream& stream) {
  return moe::four_bit::launch_block<moe::four_bit::Kimi>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(int4_moe_block, Int4MoeBlock)
#endif
