// The tuning of DeepSeek-V4's prologue. It is reasoned from an H100's budgets, not searched.
// kTiles counts a batch's tiles of eight tokens: 1, 2 or 4.
#pragma once

namespace mlafuse::window_projections {

// Every block of the input projections reads the whole input, so larger batches get fewer blocks.
// V4-Flash with an indexer then has two blocks for each SM, or one.
constexpr int kMaxInputRowTiles = 2;
template <int kTiles>
constexpr int kInputRowTiles = kTiles == 1 ? 1 : kMaxInputRowTiles;

// With one tile, two of those blocks leave an SM room for one of the query's.
template <int kTiles>
constexpr int kInputBuffers = kTiles == 1 ? 4 : 3;
template <int kTiles>
constexpr int kInputRegisters = kTiles == 1 ? 64 : kTiles == 2 ? 96 : 168;

// With an indexer, a rank of four of V4-Flash has 33 clusters. They are all resident only if an SM
// holds three blocks. Two tiles would then spill a few registers, and a wider q latent has no room.
template <int kWidth, int kTiles>
constexpr int kQueryRegisters = kWidth <= 1024 && kTiles == 1 ? 80 : 128;

// The vectors of input that a lane holds, or has asked for. More hide more of L2's latency.
template <int kTiles>
constexpr int kInputAhead = kTiles <= 2 ? 8 : 16;
constexpr int kQueryAhead = 8;

}  // namespace mlafuse::window_projections
