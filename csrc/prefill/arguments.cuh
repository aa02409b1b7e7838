// What the kernels of sparse attention are given, and what passes between them.
#pragma once

#include "../attention/arguments.cuh"
#include "../sm90/warpgroup.cuh"

namespace mlafuse::prefill {

using attention::Cache, attention::Context, attention::Layout;

// A band is a run of one request's tokens, which attend together to all the rows that any of them
// selects. A column is one head of one of those tokens.
constexpr int kMaxBandTokens = 8, kColumns = Panel::kSize;
constexpr int kStepRows = Panel::kSize;  // of the cache, that a block takes in one step

// An entry has a slot in its low bits, and above them a bit for each token that selects it.
constexpr int kSlotBits = 32 - kMaxBandTokens;
constexpr uint32_t kSlotMask = (1u << kSlotBits) - 1;

struct alignas(16) Band {
  int32_t first, tokens;  // counted within the chunk. A spare band has no tokens.
  int32_t steps;          // Its entries fill that many. The last may end in some with no token.
};

constexpr int kRunRows = 64;  // A run is that many slots, from a multiple of it on.

// A bfloat16 copy of the runs of an FP8 cache that bands of several tokens select from. If it has
// no room for all of them, each band widens its own rows, to the same bits.
struct Copy {
  uint8_t* rows;        // scratch: [capacity, kRunRows, bytes], or null
  uint32_t* directory;  // scratch that starts as zeros: the three things below
  int32_t capacity;

  MLAFUSE_DEVICE uint32_t* count() const { return directory; }     // of the runs asked for
  MLAFUSE_DEVICE uint32_t* runs() const { return directory + 1; }  // [capacity]
  MLAFUSE_DEVICE uint32_t* places() const { return runs() + capacity; }  // by run, from 1 on

  MLAFUSE_DEVICE bool holds_all() const { return *count() <= capacity; }
};

struct Prefill {
  View absorbed, rotated, out;
  Cache cache;
  Context context;    // with `starts`, and without `owners`
  Copy copy;
  Band* bands;        // scratch: [band_count()]
  uint32_t* entries;  // scratch: [chunk_tokens, room()]. A band has its own tokens' rows of it.
  int32_t tokens, heads;
  int32_t band_tokens;   // at most
  int32_t chunk_tokens;  // that one round of launches takes, which bounds the scratch
  int32_t chunk_start;   // set by the launcher
  float softmax_scale;

  __host__ __device__ int room() const {
    return (context.selection_width + kStepRows - 1) / kStepRows * kStepRows;
  }

  __host__ __device__ int chunk_size() const {
    return chunk_tokens < tokens - chunk_start ? chunk_tokens : tokens - chunk_start;
  }

  // Each request may end in a short band, and so may the padding after the last.
  __host__ __device__ int band_count() const {
    return chunk_size() / band_tokens + context.requests + 1;
  }
};

}  // namespace mlafuse::prefill
