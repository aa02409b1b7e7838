// How the experts' work is divided among clusters, blocks and warps.
//
// A routed unit is 64 of a visit's activations: their gate and up projection, and then their down
// projection. A shared unit is only the first of these, for 16 activations. A cluster takes a unit,
// and its blocks take stages of it. In a stage each half of the consumer warps has a box of steps:
//   gate-up  The first half has the gate and the second the up projection, of the same inputs.
//   down     Each has outputs of its own. The second may be past the last.
#pragma once

#include "tiles.cuh"
#include "tuning.cuh"

namespace mlafuse::moe::four_bit {

constexpr int kBoxSteps = kConsumerWarps / 2;
// A box spans this much of the hidden size, as its inputs or as its outputs.
constexpr int kBoxSpan = kBoxSteps * kStepInputs;
static_assert(kStepInputs == kTileOutputs && kBoxSpan == kConsumerWarps * kGroup);

// A shared unit has a band of the gate and one of the up projection.
constexpr int kSharedBands = 2, kSharedActivations = kBandOutputs;

struct Unit {
  int visit, first;  // `first` counts activations
};

struct Share {
  const Block& p;
  const int routed_units;  // of the whole batch
  const int rank = blockIdx.x % kClusterBlocks;
  const int cluster = blockIdx.x / kClusterBlocks, clusters = gridDim.x / kClusterBlocks;
  const int turns = uint32_t(routed_units - cluster + clusters - 1) / clusters;
  const int boxes = uint32_t(p.hidden) / (kClusterBlocks * kBoxSpan);  // of the block, in a row

  // Where in the hidden size the block's box starts.
  MLAFUSE_DEVICE int start_of(int box) const { return (box * kClusterBlocks + rank) * kBoxSpan; }

  MLAFUSE_DEVICE Unit routed_unit(int turn) const {
    const uint32_t first = (cluster + turn * clusters) * kTileOutputs;
    return {p.shared_visits() + int(first / p.width), int(first % p.width)};
  }

  // The last clusters may have one turn fewer. They take all the shared units if they have time.
  template <class Take>
  MLAFUSE_DEVICE void for_each_shared_unit(Take take) const {
    const int units = uint32_t(p.shared_visits() * p.width) / kSharedActivations;
    const int light = clusters - uint32_t(routed_units) % clusters;
    const int takers = units <= kSharedUnitsInAGap * light ? light : clusters;
    const int place = clusters - 1 - cluster;
#pragma unroll 1
    for (int unit = place; place < takers && unit < units; unit += takers) {
      const uint32_t first = unit * kSharedActivations;
      take(Unit{int(first / p.width), int(first % p.width)});
    }
  }

  // Calls `take(turn, is_down, unit)`. A turn has its own unit's gate-up, and then the down
  // projection of the unit before, whose activations have meanwhile crossed the cluster. So the
  // first turn has no down projection, and one more turn follows, whose gate-up has no unit.
  template <class Take>
  MLAFUSE_DEVICE void for_each_projection(Take take) const {
    Unit unit{}, last{};
#pragma unroll 1
    for (int i = 0; turns && i <= 2 * turns + 1; i += i ? 1 : 2) {
      const bool is_down = i & 1;
      if (!is_down) last = unit, unit = routed_unit(i / 2);
      take(i / 2, is_down, is_down ? last : unit);
    }
  }
};

}  // namespace mlafuse::moe::four_bit
