// Decode attention for few heads, through W_UV. docs/architecture.md has its design.
//
// Unless the caller says that all else is settled, the first kernel lets the second start only
// after its own pdl_wait. So the second may read anything but the partial results at once.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "attend.cuh"
#include "values.cuh"

namespace mlafuse {
namespace attention {

template <Layout kLayout, int kTiles = 1>
const char* launch_attend(const Attention& p, const Stream& stream) {
  if constexpr (kTiles < kMaxColumnTiles) {
    if (p.columns() > kTiles * kTileColumns) return launch_attend<kLayout, 2 * kTiles>(p, stream);
  }
  const LaunchShape shape{p.split.blocks, kThreads, sizeof(AttendMemory<kLayout, kTiles>)};
  return launch_max_shared(attend_kernel<kLayout, kTiles>, shape, stream, p);
}

inline const char* launch_values(const Attention& p, const Stream& stream) {
  const int clusters = p.heads * ceil_div(p.tokens, kClusterTokens);
  const LaunchShape shape{clusters * kClusterBlocks, kThreads, ValuesMemory(p).layout.bytes,
                          kClusterBlocks};
  return launch_max_shared(w_uv_kernel, shape, stream, p);
}

}  // namespace attention

using DecodeAttention = attention::Attention;

inline const char* decode_attention(const DecodeAttention& p, const Stream& stream) {
  using namespace attention;
  if (p.tokens > kMaxAttentionTokens || p.columns() > kMaxAttentionHeads) {
    return "there is no kernel for this shape";
  }
  if (p.tokens == 0) return nullptr;
  const Launcher<Attention> launchers[] = {launch_attend<kPlain>, launch_attend<kFp8>,
                                           launch_attend<kScaled>};
  const char* error = launchers[p.cache.layout](p, stream);
  return error ? error : launch_values(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(decode_attention, DecodeAttention)
#endif
