// The tuning of the MoE block with 4-bit experts. It is reasoned, and has not been measured.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse::moe::four_bit {

// So many blocks split the hidden size of the gate and the up projection.
constexpr int kClusterBlocks = 4;

// A block of each kernel fits an SM's registers together.
constexpr int kGateUpRegisters = 128, kDownRegisters = 128;

// The depths of a warp's ring. At one token, most of the down projection's weights arrive while the
// gate-up kernel runs. At 32, the down kernel's rings and sums fill shared memory.
constexpr int kGateUpStages = 4;
__host__ __device__ constexpr int down_stages(int outputs) { return outputs == 32 ? 9 : 5; }

// Up to this hidden size, down blocks of 64 outputs would leave half the SMs idle. They take 32.
constexpr int kMaxNarrowHidden = 4096;

}  // namespace mlafuse::moe::four_bit
