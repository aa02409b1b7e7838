// Sparse attention for many tokens with few heads. docs/architecture.md has its design.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "attend.cuh"
#include "merge.cuh"

namespace mlafuse {
namespace prefill {

// Two blocks of the smaller kernel share an SM.
template <int kTokens = kMaxBandTokens / 2>
const char* launch_merge(const Prefill& p, const Stream& stream) {
  if constexpr (kTokens < kMaxBandTokens) {
    if (p.band_tokens > kTokens) return launch_merge<2 * kTokens>(p, stream);
  }
  const LaunchShape shape{p.band_count(), kMergeThreads, sizeof(MergeMemory<kTokens>)};
  return launch_max_shared(merge_kernel<kTokens>, shape, stream, p);
}

inline const char* launch_widen(const Prefill& p, const Stream& stream) {
  const LaunchShape shape{p.copy.capacity, kWidenThreads, 0};
  return p.copy.rows ? launch_max_shared(widen_kernel, shape, stream, p) : nullptr;
}

inline const char* launch_bands(const Prefill& p, const Stream& stream) {
  using attention::kPlain, attention::kScaled;
  const auto kernel = p.cache.layout == kPlain ? band_kernel<kPlain> : band_kernel<kScaled>;
  const LaunchShape shape{p.band_count(), kThreads, sizeof(Memory) + alignof(Memory)};
  return launch_max_shared(kernel, shape, stream, p);
}

}  // namespace prefill

using SparseAttention = prefill::Prefill;

inline const char* sparse_attention(SparseAttention p, const Stream& stream) {
  using namespace prefill;
  if (p.band_tokens > kMaxBandTokens || p.band_tokens * p.heads > kColumns ||
      p.context.selection_width > kMaxSelection || p.cache.layout == attention::kFp8) {
    return "there is no kernel for this shape";
  }
  for (p.chunk_start = 0; p.chunk_start < p.tokens; p.chunk_start += p.chunk_tokens) {
    if (const char* error = launch_merge(p, stream)) return error;
    if (const char* error = launch_widen(p, stream)) return error;
    if (const char* error = launch_bands(p, stream)) return error;
  }
  return nullptr;
}

}  // namespace mlafuse

MLAFUSE_ENTRY(sparse_attention, SparseAttention)
#endif
