// What the kernel of window attention is given, and how a block divides its work.
#pragma once

#include "../attention/rows.cuh"
#include "../rope_store/v4_row.cuh"

namespace mlafuse::window {

using attention::kNoScore, attention::kThreads, attention::kWarps;

// A slice is the 64 values of a row that share a scale. Warp i takes slice i, and the last slice is
// the RoPE part.
constexpr int kSliceWidth = kV4Tile, kRopeSlice = kWarps - 1;
constexpr int kSliceSteps = kSliceWidth / 16;  // tensor-core instructions along a slice
static_assert(kWarps * kSliceWidth == kV4Width);

// The block copies a band of rows at once, and takes a tile of them between its barriers.
constexpr int kBandRows = attention::kTileRows, kTileBands = 2, kTileRows = kTileBands * kBandRows;
constexpr int kTileHeads = 8;  // of one tensor-core instruction
constexpr int kMaxClusterBlocks = kWarps;

// Some rows of one cache for each token. CacheRows in the fusion's call.py describes the fields.
struct Source {
  View values;   // [pages, page_size, bytes]. A page's scales follow its values.
  View indices;  // int32 [tokens, width]
  View table;    // int32 [requests, table_width]. Without it the indices are slots.
  const int32_t* lengths;
  const int32_t* owners;
  const uint8_t* valid;
  int32_t pages, page_size, width, requests, table_width;
};

// What a source says about one token. Without branches, all of these loads are in flight at once.
struct Extent {
  int length, valid, request;

  MLAFUSE_DEVICE Extent(const Source& source, int token)
      : length(source.lengths ? source.lengths[token] : source.width),
        valid(source.valid ? source.valid[token] : 1),
        request(source.owners ? source.owners[token] : 0) {}

  // How many of the token's indices count.
  MLAFUSE_DEVICE int rows(const Source& source) const {
    const bool known = !source.owners | (uint32_t(request) < uint32_t(source.requests));
    return max(0, min(length, source.width)) * min(valid, int(known));
  }
};

// The caller chooses these. fusions/window_attention/tuning.py has the reasons.
struct Split {
  int32_t head_tiles;  // that a cluster takes of one token: 1 or 2
  int32_t blocks;      // of a cluster: 2, 4 or 8

  MLAFUSE_DEVICE uint32_t over_blocks(uint32_t count) const { return count >> __popc(blocks - 1); }
};

struct Attention {
  View query, out;
  Source window, pooled;  // An absent source has a width of 0. The window has no table.
  const float* sinks;
  Split split;
  int32_t tokens, heads;
  int32_t settled;       // whether all but the query, caches and selection may be read at once
  int32_t overlap_next;  // whether the next kernel may start at once
  float softmax_scale;

  __host__ __device__ int token_clusters() const {
    const int cluster_heads = split.head_tiles * kTileHeads;
    return (heads + cluster_heads - 1) / cluster_heads;
  }
};

// A token's rows lie in one line: the window's, and then the pooled ones. Each block of a cluster
// takes as many whole bands of it. Only the device knows the lengths, since a CUDA graph is
// replayed with other ones.
struct Share {
  int token, request, window_rows;
  int longest;     // the most rows that any block of the cluster takes
  int first, end;  // this block's places in the line

  MLAFUSE_DEVICE Share(const Attention& p, int token, int rank) : token(token) {
    const Extent window(p.window, token), pooled(p.pooled, token);
    request = pooled.request;
    window_rows = window.rows(p.window);
    const uint32_t rows = window_rows + pooled.rows(p.pooled);
    const uint32_t all_bands = (rows + kBandRows - 1) / kBandRows;
    longest = p.split.over_blocks(all_bands + p.split.blocks - 1) * kBandRows;
    first = min(rank * longest, int(rows));
    end = min(first + longest, int(rows));
  }

  MLAFUSE_DEVICE int bands() const { return uint32_t(end - first + kBandRows - 1) / kBandRows; }
};

}  // namespace mlafuse::window
