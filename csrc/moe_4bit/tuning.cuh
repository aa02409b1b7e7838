// The tuning of the MoE block with 4-bit experts, for an H200.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse::moe::four_bit {

// Widening keeps an SM busy only with four warps to a scheduler. One more warp is the producer.
constexpr int kConsumerWarps = 16, kConsumerThreads = kConsumerWarps * kWarpSize;

// Pairs can use every SM. Larger clusters leave some idle.
constexpr int kClusterBlocks = 2;

// With fewer registers the experts' kernel would spill. The sum's blocks fit an SM in twos.
constexpr int kExpertRegisters = 96, kSumRegisters = 80;

// A cluster that has one routed unit fewer than others has time for this many shared ones.
constexpr int kSharedUnitsInAGap = 3;

}  // namespace mlafuse::moe::four_bit
