// Deals a batch's rows out to the blocks. Only the device knows the lengths, since a CUDA graph is
// replayed with other ones. Each block of both kernels works this out for itself.
//
// A unit is up to `span` tokens of one request, and has the number of its first token. All units'
// tiles lie in one line, which is cut into equal shares. So one long request among short ones is
// spread over many blocks.
#pragma once

#include "arguments.cuh"

namespace mlafuse::attention {

// `length` counts the positions that its last token sees. Each earlier token sees one fewer.
struct Unit {
  int request, length, tokens;

  MLAFUSE_DEVICE int tiles() const { return (length + kTileRows - 1) / kTileRows; }
};

// It lies in shared memory.
struct Schedule {
  Unit units[kMaxAttentionTokens];  // empty for a token that starts none
  int starts[kMaxAttentionTokens + 1];

  // Every thread of the block calls this. It returns a block's share of the line.
  MLAFUSE_DEVICE int build(const Attention& p) {
    static_assert(kMaxAttentionTokens < kThreads);
    const int token = threadIdx.x;
    if (token < p.tokens) units[token] = p.context.selection.data ? selected(p, token) : Unit{};
    __syncthreads();
    if (!p.context.selection.data) {
#pragma unroll 1
      for (int request = threadIdx.x; request < p.context.requests; request += kThreads) {
        add_request(p, request);
      }
      __syncthreads();
    }
    if (token - token % kWarpSize <= p.tokens) {
      int before = 0;
#pragma unroll 1
      for (int earlier = token % kWarpSize; earlier < token; earlier += kWarpSize) {
        before += cost(p, earlier);
      }
      const int own = token < p.tokens ? cost(p, token) : 0;
      const int start = warp_sum(before) + running_sum(own) - own;
      if (token <= p.tokens) starts[token] = start;
    }
    __syncthreads();
    return max(p.split.min_tiles, (starts[p.tokens] + p.split.blocks - 1) / p.split.blocks);
  }

  // The first token whose unit ends after this place in the line. Whole warps call this.
  MLAFUSE_DEVICE int first_past(const Attention& p, int place) const {
    int count = 0;
#pragma unroll 1
    for (int token = threadIdx.x % kWarpSize; token < p.tokens; token += kWarpSize) {
      count += starts[token + 1] <= place;
    }
    return warp_sum(count);
  }

 private:
  MLAFUSE_DEVICE int cost(const Attention& p, int token) const {
    const int tiles = units[token].tiles();
    return tiles ? tiles + p.split.start_cost : 0;
  }

  // Over this lane and the earlier ones.
  static MLAFUSE_DEVICE int running_sum(int value) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int gap = 1; gap < kWarpSize; gap *= 2) {
      const int earlier = shuffle(value, (lane - gap) & (kWarpSize - 1));
      if (lane >= gap) value += earlier;
    }
    return value;
  }

  static MLAFUSE_DEVICE int clamp(int value, int low, int high) {
    return max(low, min(value, high));
  }

  static MLAFUSE_DEVICE Unit selected(const Attention& p, int token) {
    const Context& context = p.context;
    const int request = context.owners ? context.owners[token] : 0;
    const int length = context.lengths ? context.lengths[token] : context.selection_width;
    const bool known = !context.owners || uint32_t(request) < uint32_t(context.requests);
    return {request, known ? clamp(length, 0, context.selection_width) : 0, 1};
  }

  MLAFUSE_DEVICE void add_request(const Attention& p, int request) {
    const Context& context = p.context;
    const int each = p.tokens / context.requests;
    const int first = context.starts ? context.starts[request] : request * each;
    const int end = context.starts ? context.starts[request + 1] : first + each;
    const int length = clamp(context.lengths[request], 0, context.table_width * p.cache.page_size);
    // With the length in the loop's bound, it is loaded together with the starts.
    const int last = length ? min(end, p.tokens) : 0;
#pragma unroll 1
    for (int token = max(first, 0); token < last; token += p.split.span) {
      const int tokens = min(p.split.span, last - token);
      units[token] = {request, max(length - (end - token - tokens), 0), tokens};
    }
  }
};

}  // namespace mlafuse::attention
