// The MoE block's tuning, for an H200.
#pragma once

namespace mlafuse::moe {

// Under PDL the gate-up kernel shares an SM first with the router and then with the down kernel.
// Each has two warps on a scheduler, so a thread of each has 256 registers between them.
constexpr int kGateUpRegisters = 168, kSideRegisters = 88;

// CUDA keeps 1 KiB of an SM's shared memory for each block, and rounds a block's up to 128 bytes.
constexpr int kSharedBytesPerSm = 228 << 10, kReservedBytesPerBlock = 1024 + 128;

// Ring depths. The gate-up kernel's keeps memory busy, and leaves the down kernel room for all of
// one token's weights on a rank of eight.
constexpr int kGateUpBuffers = 4, kMaxDownBuffers = 16;

// The down kernel takes some 5 us to start and to route, so it is let go when every gate-up block
// has this many steps left. Any earlier, its loads would hold those steps up.
constexpr int kLeadSteps = 14;

}  // namespace mlafuse::moe
