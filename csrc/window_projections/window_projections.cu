// The prologue of DeepSeek-V4's attention for a small batch. docs/architecture.md has its design.
#ifndef __HIP__  // AMD builds have no such entries

#include "../common/entry.cuh"
#include "inputs.cuh"
#include "query.cuh"

namespace mlafuse {

inline const char* input_projections(const InputProjections& p, const Stream& stream) {
  using window_projections::launch_inputs;
  if (p.tokens > kMaxTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  if (p.tokens > 2 * kTileTokens) return launch_inputs<4>(p, stream);
  return p.tokens > kTileTokens ? launch_inputs<2>(p, stream) : launch_inputs<1>(p, stream);
}

inline const char* window_query(const WindowQuery& p, const Stream& stream) {
  using window_projections::launch_query;
  if (p.tokens > kMaxTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  if (p.tokens > 2 * kTileTokens) return launch_query<4>(p, stream);
  return p.tokens > kTileTokens ? launch_query<2>(p, stream) : launch_query<1>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(window_query, WindowQuery)
MLAFUSE_ENTRY(input_projections, InputProjections)
#endif
