// The barriers between a producer and its consumers.
#pragma once

#include "primitives.cuh"

namespace mlafuse {

// Issuing a TMA load stalls while too many are in flight, so the producer thread does nothing else.
struct Ring {
  static constexpr int kMaxBuffers = 8;

  Mbarrier full[kMaxBuffers], empty[kMaxBuffers];

  struct Cursor {
    int buffers, refills;  // `refills` counts the buffers that are yet to be filled again
    int index = 0, lap = 0;

    MLAFUSE_DEVICE Cursor(int buffers, int steps) : buffers(buffers), refills(steps - buffers) {}

    MLAFUSE_DEVICE void advance() {
      --refills;
      if (++index == buffers) index = 0, ++lap;
    }
  };

  MLAFUSE_DEVICE void wait(const Cursor& cursor) { full[cursor.index].wait(cursor.lap & 1); }

  // Called by the kWarps consumers and the producer, which share the work because a warp
  // initialises only one mbarrier at a time. A block barrier must follow.
  template <int kWarps>
  MLAFUSE_DEVICE void init(int warp) {
    if (!elect_one()) return;
#pragma unroll 1
    for (int i = warp; i < kMaxBuffers; i += kWarps + 1) {
      full[i].init(1);
      empty[i].init(kWarps * kWarpSize);
    }
  }
};

}  // namespace mlafuse
