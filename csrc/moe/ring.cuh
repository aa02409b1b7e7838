// A ring of shared-memory buffers that TMA fills. There is no producer warp, for which the SM has
// no registers left: after a block barrier each warp refills its own part of a buffer.
#pragma once

#include "arguments.cuh"

namespace mlafuse::moe {

struct Ring {
  Mbarrier* const full;
  uint8_t* const memory;
  const int buffers, buffer_bytes;
  int index = 0, parity = 0;

  // A block barrier must follow.
  MLAFUSE_DEVICE void init(int warp, int filling_warps = kWarps) const {
    if (!elect_one()) return;
#pragma unroll 1
    for (int i = warp; i < buffers; i += kWarps) full[i].init(filling_warps);
  }

  MLAFUSE_DEVICE uint8_t* buffer(int i) const { return memory + i * buffer_bytes; }

  // Waits for the next buffer.
  MLAFUSE_DEVICE const uint8_t* acquire() const {
    full[index].wait(parity);
    return buffer(index);
  }

  // Waits until all warps have read their buffers, so that those can be refilled. The barrier
  // completes the reads, and a proxy fence would also wait for the stores to global memory.
  static MLAFUSE_DEVICE void release() { __syncthreads(); }

  MLAFUSE_DEVICE void advance() {
    if (++index == buffers) index = 0, parity ^= 1;
  }
};

}  // namespace mlafuse::moe
