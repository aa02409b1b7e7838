// An asynchronous copy of eight bytes. The tests have a CPU version of it.
#pragma once

#include "primitives.cuh"

#if defined(__CUDACC__)
namespace mlafuse {

// As `cp_async_alone`, and in the same groups.
MLAFUSE_DEVICE void cp_async_small(uint2* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
               ::"r"(shared_address(to)), "l"(from) : "memory");
}

}  // namespace mlafuse
#else
#include "host_small_copy.h"
#endif
