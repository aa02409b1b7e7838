// Hopper's TMA, mbarriers, clusters and ldmatrix. The tests have CPU versions of them.
#pragma once

#include "../common/platform.cuh"

namespace mlafuse {

struct LaunchShape {
  int blocks, threads, shared_bytes, cluster = 1;
};

constexpr int kMaxSharedBytes = 227 << 10;

// Lays out a block's shared memory. The launcher uses the total, and the kernel the offsets.
struct SharedLayout {
  int bytes = 0;

  __host__ __device__ int take(int size) {
    const int offset = bytes;
    bytes += (size + 15) & ~15;
    return offset;
  }
};

#if defined(__HIP__)
template <int kBlocks>
struct ClusterExchange;  // named, but never used
#elif defined(__CUDACC__)

// Kernels that stream weights have a body for sm90 alone: elsewhere they have not been measured.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 900
#define MLAFUSE_FOR_SM90 true
#else
#define MLAFUSE_FOR_SM90 false
#endif

MLAFUSE_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t bytes[];
  return bytes;
}

MLAFUSE_DEVICE uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// The thread's warp, in a form that the compiler knows to be the same in all its lanes.
MLAFUSE_DEVICE int warp_index() { return __shfl_sync(0xffffffffu, threadIdx.x / kWarpSize, 0); }

template <class Value>
MLAFUSE_DEVICE Value shuffle(Value value, int lane) {
  return __shfl_sync(0xffffffffu, value, lane);
}

MLAFUSE_DEVICE void sync_warp() { __syncwarp(); }

MLAFUSE_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }
MLAFUSE_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(0xffffffffu, value); }
MLAFUSE_DEVICE uint32_t warp_sum(uint32_t value) { return __reduce_add_sync(0xffffffffu, value); }

// Results under 2^-126 become zero.
MLAFUSE_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

MLAFUSE_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.4426950409f); }

// Spins for this many of the SM's clock cycles.
MLAFUSE_DEVICE void pause(int cycles) {
  for (const uint32_t start = clock(); uint32_t(clock()) - start < cycles;) {}
}

// Two bytes of a word, as two int16.
template <int kLow, int kHigh>
MLAFUSE_DEVICE uint32_t sign_extend_bytes(uint32_t word) {
  uint32_t pair;
  constexpr int kSelector = 0x8080 + 0x11 * kLow + 0x1100 * kHigh;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kSelector));
  return pair;
}

// Eight bfloat16 values times eight others.
MLAFUSE_DEVICE uint4 times_bf16(uint4 a, uint4 b) {
  const auto times = [](uint32_t pair, uint32_t factors) {
    asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
    return pair;
  };
  return {times(a.x, b.x), times(a.y, b.y), times(a.z, b.z), times(a.w, b.w)};
}

// a b + c for pairs of bfloat16, rounded once.
MLAFUSE_DEVICE uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// For each half of two pairs of bfloat16, the larger magnitude. NaN is ignored.
MLAFUSE_DEVICE uint32_t larger_magnitudes(uint32_t sizes, uint32_t pair) {
  asm("{ .reg .b32 size;\nabs.bf16x2 size, %1;\nmax.bf16x2 %0, %0, size; }"
      : "+r"(sizes) : "r"(pair));
  return sizes;
}

// True in one lane of a converged warp. The compiler then issues TMA loads without a lane loop.
MLAFUSE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// A named barrier for the block's first kThreads threads. All warps that share memory must reach
// every one: compute-sanitizer's racecheck orders accesses by the barriers that a warp has passed.
template <int kThreads>
MLAFUSE_DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// A block barrier that a thread reaches only once it has `word`. A plain one may let a load from
// shared memory lag, and a TMA load can then overwrite the data before it is read.
MLAFUSE_DEVICE void sync_when_known(uint32_t word) { __syncthreads_or(word); }

// A barrier for the whole block, producer warp included, just before it exits.
template <int kThreads>
MLAFUSE_DEVICE void sync_before_exit() {
  sync_warp();
  asm volatile("bar.sync 3, %0;" ::"n"(kThreads) : "memory");
}

// Completes this thread's reads of shared memory. Without it an mbarrier arrival can overtake them,
// and a TMA load can then overwrite the data before it is read.
MLAFUSE_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A relaxed cluster barrier: it orders mbarrier initialisation, and no other memory access.
MLAFUSE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// A phase completes when all arrivals, and all the bytes that they expect, have come.
struct Mbarrier {
  uint64_t state;

  MLAFUSE_DEVICE void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  MLAFUSE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives when the copies that this thread has started with cp_async are complete.
  MLAFUSE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 ::"r"(shared_address(this)) : "memory");
  }

  MLAFUSE_DEVICE void arrive_expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Waits until the phase of this parity has completed.
  MLAFUSE_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }

  // A TMA bulk copy from global to shared memory, whose bytes complete on this mbarrier.
  MLAFUSE_DEVICE void tma_load(void* to, const void* from, uint32_t bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)) : "memory");
  }

  // The same, for memory that is read only once: L2 evicts it first.
  MLAFUSE_DEVICE void tma_stream(void* to, const void* from, uint32_t bytes) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)), "l"(from), "r"(bytes),
        "r"(shared_address(this)), "l"(policy) : "memory");
  }

  // Stores at `to` in the cluster's block `rank`. The bytes complete on that block's mbarrier.
  MLAFUSE_DEVICE void store_remote(void* to, uint32_t word, uint32_t rank) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];"
                 ::"r"(remote(to, rank)), "r"(remote(this, rank)), "r"(word) : "memory");
  }

  MLAFUSE_DEVICE void store_remote(void* to, uint4 words, uint32_t rank) {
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

// Writes a pair of floats from every warp of a cluster to the shared memory of all its blocks.
// The stores (st.async) complete on an mbarrier, which spares the cluster a memory fence.
template <int kBlocks>
struct ClusterExchange {
  float2 pairs[kWarpSize];
  uint64_t barrier;

  // Every thread calls this, as early as it can.
  MLAFUSE_DEVICE void init() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      const uint32_t bytes = kBlocks * (blockDim.x / kWarpSize) * sizeof(float2);
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
#if MLAFUSE_FROM_CUDA_12_8
          "mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;\n"
#else
          "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;\n"
#endif
          "fence.mbarrier_init.release.cluster;"
          ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // Every thread calls this once, with its warp's pair. Lane i receives warp i's, or zeros.
  MLAFUSE_DEVICE float2 exchange(float2 pair) {
    const uint32_t lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane < kBlocks) {
      asm volatile(
          "{ .reg .b32 slot, barrier;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
          " [slot], {%3, %4}, [barrier]; }"
          ::"r"(shared_address(pairs + blockIdx.x * warps + threadIdx.x / kWarpSize)),
          "r"(shared_address(&barrier)), "r"(lane), "f"(pair.x), "f"(pair.y) : "memory");
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred full;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 full, [%1], 0;\n"
          "selp.u32 %0, 1, 0, full; }" : "=r"(done) : "r"(shared_address(&barrier)) : "memory");
    }
#endif
    return lane < kBlocks * warps ? pairs[lane] : float2{};
  }
};

// Has TMA fetch memory into L2. A hint only, so it may precede pdl_wait.
MLAFUSE_DEVICE void tma_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

MLAFUSE_DEVICE void prefetch_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

// Starts a copy from global to shared memory. The same thread must wait for it.
MLAFUSE_DEVICE void cp_async(uint4* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
               ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The same, without fetching the rest of the source's line.
MLAFUSE_DEVICE void cp_async_alone(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               ::"r"(shared_address(to)), "l"(from) : "memory");
}

MLAFUSE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies.
MLAFUSE_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last kPending groups.
template <int kPending>
MLAFUSE_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values, as `mma` takes them. Each lane points to one row.
template <bool kTransposed>
MLAFUSE_DEVICE uint4 ldmatrix(const void* row) {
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

// As `launch`, with dynamic shared memory. Two kernels can share an SM only if their carve-outs of
// shared memory are the same, so all of these ask for the largest.
template <class Params>
const char* launch_max_shared(void (*kernel)(Params), LaunchShape shape, const Stream& stream,
                              const Params& params) {
  if (const char* error = select_device(stream)) return error;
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
  const cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads),
                                  size_t(shape.shared_bytes), cudaStream_t(stream.handle), options,
                                  count};
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  return message_of(error ? error : cudaLaunchKernelEx(&config, kernel, params));
}
#endif

}  // namespace mlafuse

#if !defined(__CUDACC__) && !defined(__HIP__)
#include "host_hopper.h"
#endif
