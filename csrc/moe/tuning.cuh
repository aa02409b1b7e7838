// The MoE block's tuning, for an H100 and an H200.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse::moe {

// Under PDL the gate-up kernel shares an SM first with the router and then with the down kernel.
// A scheduler has 512 registers a lane, for two warps of each, or three of the down kernel.
constexpr int kGateUpRegisters = 160, kRouterRegisters = 96, kDownRegisters = 64;

// CUDA keeps 1 KiB of an SM's shared memory for each block, and rounds a block's up to 128 bytes.
constexpr int kSharedBytesPerSm = 228 << 10, kReservedBytesPerBlock = 1024 + 128;

// Ring depths. The gate-up kernel's keeps memory busy, and leaves the down kernel room for all of
// one token's weights on a rank of eight.
constexpr int kGateUpBuffers = 4, kMaxDownBuffers = 16;

// The down kernel takes 5 to 10 us to start and to route, so it is let go when every gate-up block
// has this many tiles left. Its first loads are then spread out, or they would hold those tiles up.
__host__ __device__ constexpr int lead_tiles(int tokens) { return tokens <= 8 ? 3 : 5; }
constexpr int kDownStaggerCycles = 800;

}  // namespace mlafuse::moe
