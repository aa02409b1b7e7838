// DeepSeek-V4's boundary between two sublayers: the streams' update, the next mixes and the norm.
#ifndef __HIP__  // AMD builds have no such entry

#include <algorithm>

#include "../common/entry.cuh"
#include "boundary.cuh"

namespace mlafuse {
namespace hyper {

// No cluster waits for another. A large batch gets as many as fit at once, each of which fetches
// the weights once.
template <int kColumns, class Projection>
const char* launch_clusters(HyperConnection p, const Stream& stream) {
  constexpr auto kKernel = boundary_kernel<kColumns, Projection>;
  using Memory = typename Block<kColumns>::Memory;
  static_assert(sizeof(Memory) <= (kColumns == kNarrowColumns ? 113 << 10 : kMaxSharedBytes),
                "an SM must hold two narrow blocks, or a wide one");
  const int blocks = p.hidden / kColumns;
  LaunchShape shape{blocks, Block<kColumns>::kThreads, sizeof(Memory), blocks};
  int resident = 0;
  if (const char* error = allow_large_clusters<kKernel>(shape, stream, resident)) return error;
  // Each token of a tile needs a block as its owner.
  p.tile_tokens = std::min(kTileTokens, blocks);
  if (!Projection::kLoops) {
    const int share = ceil_div(p.tokens, std::min(resident, kFloatClusters));
    p.tile_tokens = std::min(p.tile_tokens, share);
  }
  const int tiles = ceil_div(p.tokens, p.tile_tokens);
  shape.blocks *= Projection::kLoops ? std::min(resident, tiles) : tiles;
  return launch_max_shared(kKernel, shape, stream, p);
}

template <int kColumns>
const char* launch_blocks(const HyperConnection& p, const Stream& stream) {
  return p.in_float ? launch_clusters<kColumns, FloatProjection>(p, stream)
                    : launch_clusters<kColumns, SplitProjection>(p, stream);
}

}  // namespace hyper

inline const char* hyper_connection(const HyperConnection& p, const Stream& stream) {
  using namespace hyper;
  // Such a row also fills its last word of packed scales.
  if (p.hidden <= 0 || p.hidden % kWideColumns || p.hidden > kMaxClusterBlocks * kWideColumns) {
    return "there is no kernel for this shape";
  }
  if (p.tokens == 0) return nullptr;
  return p.hidden <= kMaxClusterBlocks * kNarrowColumns ? launch_blocks<kNarrowColumns>(p, stream)
                                                        : launch_blocks<kWideColumns>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(hyper_connection, HyperConnection)
#endif
