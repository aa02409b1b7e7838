// The MoE block's tuning, for an H200.
#pragma once

namespace mlafuse::moe {

// Under PDL the gate-up kernel shares an SM first with the router and then with the down kernel.
// Each has two warps on a scheduler, so a thread of each has 256 registers between them.
constexpr int kGateUpRegisters = 168, kSideRegisters = 88;

// CUDA keeps 1 KiB of an SM's shared memory for each block, and rounds a block's up to 128 bytes.
constexpr int kSharedBytesPerSm = 228 << 10, kReservedBytesPerBlock = 1024 + 128;

struct Tuning {
  int gate_up_buffers = 4;
  int down_buffers = 16;
  int lead_steps = 14;
  int knobs = 1;
};

}  // namespace mlafuse::moe
