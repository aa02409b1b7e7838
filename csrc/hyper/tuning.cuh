// The hyper-connection's tuning. No other values have been timed.
#pragma once

namespace mlafuse::hyper {

// A block's share of the hidden size. It is narrow if the largest cluster then covers a row, since
// a block's time at one token is mostly that of fetching and reading its weights.
constexpr int kNarrowColumns = 256, kWideColumns = 512;

// An SM holds one wide block, or two narrow ones, with this many registers a thread.
constexpr int kRegisters = 96;

// The float32 product takes a tile's tokens one by one, so its batch is spread over this many
// clusters. An H100 has about as many GPCs with an SM for each block.
constexpr int kFloatClusters = 7;

// Sinkhorn's iterations that fill the time until the other warps have collapsed the streams.
constexpr int kIterationsBeforeBarrier = 2;

}  // namespace mlafuse::hyper
