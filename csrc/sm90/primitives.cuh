// The sm90 instructions that the fused projections need. python_tests/emulation has their twins.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse {

struct Launch {
  int blocks, threads, shared_bytes, cluster = 1;
};

constexpr int kMaxSharedBytes = 227 << 10;

}  // namespace mlafuse

#ifdef __CUDACC__

// Kernels have a body for sm90 alone: elsewhere they have not been measured.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 900
#define MLAFUSE_FOR_SM90 true
#else
#define MLAFUSE_FOR_SM90 false
#endif

namespace mlafuse {

MLAFUSE_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t bytes[];
  return bytes;
}

MLAFUSE_DEVICE uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// The thread's team, in a form that the compiler knows to be the same in all its lanes.
MLAFUSE_DEVICE int team_index() { return __shfl_sync(0xffffffffu, threadIdx.x / kTeam, 0); }

template <class Value>
MLAFUSE_DEVICE Value from_lane(Value value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

MLAFUSE_DEVICE void sync_team() { __syncwarp(); }

// True in one lane of a whole team. The compiler knows that, and issues copies without a loop.
MLAFUSE_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A barrier for the block's first kThreads threads. All teams that share memory must come to every
// one: compute-sanitizer's racecheck orders accesses by how many barriers their teams have passed.
template <int kThreads>
MLAFUSE_DEVICE void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The one exception, for all of a block's threads just before they end.
template <int kThreads>
MLAFUSE_DEVICE void leave_together() {
  sync_team();
  asm volatile("bar.sync 3, %0;" ::"n"(kThreads) : "memory");
}

// Completes this thread's reads of shared memory. Without it an arrival can overtake them, and the
// copy engine overwrite what they were to read.
MLAFUSE_DEVICE void finish_reading() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders nothing but the opening of signals.
MLAFUSE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Passes from phase to phase whenever its arrivals, and all the bytes they announced, have come.
struct Signal {
  uint64_t state;

  MLAFUSE_DEVICE void open(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  MLAFUSE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  MLAFUSE_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Until the phase of this parity is over.
  MLAFUSE_DEVICE void await(uint32_t parity) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }

  // Has the copy engine bring global memory here, and count it in.
  MLAFUSE_DEVICE void fetch(void* to, const void* from, uint32_t bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)) : "memory");
  }

  // Stores at `to` in the cluster's block `rank`, and counts that in there.
  MLAFUSE_DEVICE void send(void* to, uint32_t word, uint32_t rank) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];"
                 ::"r"(remote(to, rank)), "r"(remote(this, rank)), "r"(word) : "memory");
  }

  MLAFUSE_DEVICE void send(void* to, uint4 words, uint32_t rank) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(remote(to, rank)), "r"(remote(this, rank)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
  }

  static MLAFUSE_DEVICE uint32_t remote(const void* here, uint32_t rank) {
    uint32_t there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(there) : "r"(shared_address(here)), "r"(rank));
    return there;
  }
};

// As `prefetch`, into the multiprocessor's own cache.
MLAFUSE_DEVICE void prefetch_near(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

// Starts a copy from global to shared memory. The same thread must await it.
MLAFUSE_DEVICE void start_copy(uint4* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
               ::"r"(shared_address(to)), "l"(from) : "memory");
}

MLAFUSE_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values, as `mma` takes them. Each lane points to one row.
template <bool kTransposed>
MLAFUSE_DEVICE uint4 load_matrices(const void* row) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(shared_address(row)) : "memory");
  }
  return m;
}

// As `launch`. Kernels share a multiprocessor only if they split its memory alike, so all of these
// ask for the most shared memory.
template <class Params>
const char* launch_sharing(void (*kernel)(Params), Launch shape, const Queue& queue,
                           const Params& params) {
  if (const char* error = select_device(queue)) return error;
  cudaLaunchAttribute options[3]{};
  uint32_t count = 0;
  options[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  options[count++].val.programmaticStreamSerializationAllowed = 1;
#if MLAFUSE_FROM_CUDA_12_8
  options[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  options[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
#else
  const cudaError_t refusal = cudaFuncSetAttribute(
      kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  if (refusal) return message_of(refusal);
#endif
  if (shape.cluster > 1) {
    options[count].id = cudaLaunchAttributeClusterDimension;
    options[count++].val.clusterDim = {uint32_t(shape.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(shape.blocks),
                                  dim3(shape.threads),
                                  size_t(shape.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  options,
                                  count};
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  return message_of(error ? error : cudaLaunchKernelEx(&config, kernel, params));
}

}  // namespace mlafuse

#else
#include "host_hopper.h"
#endif
