// What the two kernels of decode attention are given, and what passes between them.
#pragma once

#include "../common/shapes.cuh"
#include "../common/vector.cuh"
#include "../sm90/primitives.cuh"

namespace mlafuse::attention {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 32;  // of the cache, that a block takes in one step
constexpr int kTileColumns = 8, kMaxColumnTiles = kMaxAttentionHeads / kTileColumns;
constexpr int kSliceWidth = kLatentWidth / kWarps;  // of the latent, that one warp sums
constexpr float kNoScore = -0x1p127f;  // The maximum of no scores is finite, so it makes no NaN.

enum Layout : int32_t { kPlain, kFp8, kScaled };  // as in formats/cache.py

struct Cache {
  View rows;           // [pages, page_size, bytes]
  const float* scale;  // of the whole cache, or null
  int32_t pages, page_size;
  Layout layout;
};

// The rows that each token attends to. All of these hold int32.
struct Context {
  View table;      // [requests, table_width] pages. Without it, a selection holds slots.
  View selection;  // [tokens, selection_width], or absent for dense attention
  const int32_t* lengths;  // of each request; or of each token's selection, and then optional
  const int32_t* starts;   // Each request's first token. Without it they have as many each.
  const int32_t* owners;   // beside a selection and a table, each token's request
  int32_t requests, table_width, selection_width;
};

// The caller chooses these. fusions/attention/tuning.py has the reasons.
struct Split {
  int32_t blocks;
  int32_t span;        // the most tokens of a request that share a pass over its rows
  int32_t min_tiles;   // that a block takes
  int32_t start_cost;  // of a unit, in tiles
};

// A column is one head of one token. The first kernel leaves a partial result for each column of
// each unit that a block meets, in slot `block + unit`.
struct Attention {
  View query, w_uv, out;  // w_uv is [heads, latent, value], or its transpose with `by_value`
  Cache cache;
  Context context;
  Split split;
  float* partials;      // scratch: [slots, columns, latent], not yet divided by the softmax's sum
  float2* softmaxes;    // scratch: [slots, columns] of the largest score, and the sum
  int32_t tokens, heads, value_width, by_value;
  int32_t settled;       // whether all but the query, cache and selection may be read at once
  int32_t overlap_next;  // whether the next kernel may start at once
  float softmax_scale;

  __host__ __device__ int columns() const { return split.span * heads; }

  // Partial results are in the order of a warp's registers, so that they move 16 bytes at a time.
  // This is where the float at `place` in a slice belongs.
  MLAFUSE_DEVICE int latent_at(int place) const {
    const int tile = place / 32 * 2 + place % 4 / 2, quad = place % 32 / 4, lower = place % 2;
    return 16 * tile + (cache.layout == kPlain ? quad + 8 * lower : 2 * quad + lower);
  }
};

}  // namespace mlafuse::attention
