// The shared memory through which a block's warpgroups pass each step on.
#pragma once

#include "arguments.cuh"

namespace mlafuse::prefill {

constexpr int kStages = 2;
constexpr int kLatentPanels = kLatentWidth / Panel::kSize, kPanels = kLatentPanels + 1;
// Rows arrive in parts, so that their product starts early. The last part is the RoPE panel.
constexpr int kPartPanels = 2, kLatentParts = kLatentPanels / kPartPanels;
// In each round, these warpgroups sum a part of the latent each, which may then be loaded anew.
constexpr int kValueGroups = 2, kRounds = kLatentParts / kValueGroups;

struct Stage {
  Panel panels[kPanels];

  // The softmax's weights take the place of the RoPE keys, which only the scores need.
  MLAFUSE_DEVICE Panel& weights() { return panels[kLatentPanels]; }
};

struct Signals {
  Mbarrier loaded[kLatentParts + 1], weighted, freed[kRounds];
  float factors[kColumns];  // by which the sums so far must be multiplied

  MLAFUSE_DEVICE void init() {
    for (Mbarrier& part : loaded) part.init(kGroupThreads);
    weighted.init(kGroupThreads);
    for (Mbarrier& round : freed) round.init(kValueGroups * kGroupWarps);
  }
};

struct Memory {
  Panel query[kPanels];  // and at the end the output
  Stage stages[kStages];
  Signals signals[kStages];
  Mbarrier query_loaded, scored;
  float totals[kColumns];  // of the softmax's weights
};

// What every warpgroup of a block works from.
struct Task {
  const Prefill& p;
  Memory& memory;
  Band band;

  MLAFUSE_DEVICE const uint32_t* entries(int step) const {
    return p.entries + (int64_t(band.first) * p.room() + step * kStepRows);
  }

  MLAFUSE_DEVICE int columns() const { return band.tokens * p.heads; }

  MLAFUSE_DEVICE uint16_t* at(const View& view, uint32_t column) const {
    return view.at<uint16_t>(p.chunk_start + band.first + column / p.heads, column % p.heads);
  }
};

MLAFUSE_DEVICE uint32_t parity_of(uint32_t step) { return step / kStages % 2; }

// Parts are loaded in order. The weights are read in every round, so the RoPE panel is free last.
MLAFUSE_DEVICE void wait_until_free(Signals& signals, uint32_t step, int part) {
  if (step >= kStages && part % kValueGroups == 0 && part < kLatentParts) {
    signals.freed[part / kValueGroups].wait(parity_of(step - kStages));
  }
}

// A thread's accumulators belong to this column and to the one 8 on.
MLAFUSE_DEVICE int upper_column() {
  return threadIdx.x % kGroupThreads / kWarpSize * 16 + threadIdx.x % kWarpSize / 4;
}

}  // namespace mlafuse::prefill
