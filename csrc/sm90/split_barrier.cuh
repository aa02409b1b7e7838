// `sync_cluster` in two halves, with work between them. The tests have CPU versions.
#pragma once

#include "primitives.cuh"

#if defined(__CUDACC__)
namespace mlafuse {

MLAFUSE_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// A thread must call this before it arrives again.
MLAFUSE_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

}  // namespace mlafuse
#else
#include "host_split_barrier.h"
#endif
