// Hopper's warpgroup instructions, which need the sm_90a target. The tests have CPU versions.
#pragma once

#include "primitives.cuh"

namespace mlafuse {

constexpr int kGroupWarps = 4, kGroupThreads = kGroupWarps * kWarpSize;

// 64 rows of 64 bfloat16 values in shared memory, in wgmma's 128-byte swizzle.
struct alignas(1024) Panel {
  static constexpr int kSize = 64, kPieces = 8;  // A piece is 16 bytes of a row.

  uint4 pieces[kSize][kPieces];

  MLAFUSE_DEVICE uint4* piece(uint32_t row, uint32_t index) {
    return &pieces[row][index ^ row % kPieces];
  }
};

#if defined(__CUDACC__)

// Tells wgmma where an operand starts. Its next 8 rows are 1,024 bytes on, and its next 64 columns
// are in the next panel.
MLAFUSE_DEVICE uint64_t descriptor(const Panel& panel) {
  constexpr uint64_t kNextColumns = sizeof(Panel) / 16, kNextRows = 1024 / 16, kSwizzle128 = 1;
  const uint32_t low = (shared_address(&panel) & 0x3ffff) / 16 | kNextColumns << 16;
  return low | kNextRows << 32 | kSwizzle128 << 62;
}

#define MLAFUSE_SUMS_4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define MLAFUSE_SUMS_16(i) \
  MLAFUSE_SUMS_4(i), MLAFUSE_SUMS_4(i + 4), MLAFUSE_SUMS_4(i + 8), MLAFUSE_SUMS_4(i + 12)
#define MLAFUSE_SUMS_32(i) MLAFUSE_SUMS_16(i), MLAFUSE_SUMS_16(i + 16)
#define MLAFUSE_TEN(tens) \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" \
  #tens "7, %" #tens "8, %" #tens "9, "
#define MLAFUSE_THIRTY MLAFUSE_TEN() MLAFUSE_TEN(1) MLAFUSE_TEN(2)

// The accumulators of a warpgroup are laid out as those of `mma`: warp w has rows from 16 w, and
// sum[4 j + i] is in row lane / 4 + 8 (i / 2) and column 8 j + 2 (lane % 4) + i % 2.

// Starts sum[64 x 64] = a b^T, or adds that to the sum.
MLAFUSE_DEVICE void wgmma_by_rows(float (&sum)[32], const Panel& a, const Panel& b, bool adds) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {  // of 16 columns, which are two pieces
    asm volatile(
        "{ .reg .pred adds;\nsetp.ne.b32 adds, %34, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" MLAFUSE_THIRTY "%30, %31},"
        " %32, %33, adds, 1, 1, 0, 0; }"
        : MLAFUSE_SUMS_32(0)
        : "l"(descriptor(a) + 2 * step), "l"(descriptor(b) + 2 * step), "r"(int(adds || step))
        : "memory");
  }
}

// Starts sum[64 x 128] += a b, where b is two panels side by side.
MLAFUSE_DEVICE void wgmma_by_columns(float (&sum)[64], const Panel& a, const Panel* b) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {  // of 16 columns of a, and 16 rows of b
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" MLAFUSE_THIRTY MLAFUSE_TEN(3)
        MLAFUSE_TEN(4) MLAFUSE_TEN(5) "%60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 1;"
        : MLAFUSE_SUMS_32(0), MLAFUSE_SUMS_32(32)
        : "l"(descriptor(a) + 2 * step), "l"(descriptor(*b) + 16 * Panel::kPieces * step)
        : "memory");
  }
}

#undef MLAFUSE_SUMS_4
#undef MLAFUSE_SUMS_16
#undef MLAFUSE_SUMS_32
#undef MLAFUSE_TEN
#undef MLAFUSE_THIRTY

// Keeps the compiler from moving an access to accumulators across this point.
template <int kCount>
MLAFUSE_DEVICE void pin(float (&sum)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sum[i])::"memory");
}

// Comes before a run of wgmma, after the last other access to their accumulators.
MLAFUSE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

MLAFUSE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

MLAFUSE_DEVICE void wgmma_wait_all() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Trades registers with the block's other warpgroups. Every thread starts with kInitial.
template <int kRegisters, int kInitial>
MLAFUSE_DEVICE void set_registers() {
  if constexpr (kRegisters > kInitial) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

#endif

}  // namespace mlafuse

#if !defined(__CUDACC__)
#include "host_warpgroup.h"
#endif
