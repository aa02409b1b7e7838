// Everything that differs between CUDA and HIP.
//
// Kernels work in teams of 32 lanes and never shuffle across a team's edge, so a 64-lane wave is
// simply two teams and no kernel depends on the wave width.
#pragma once

#include <cstdint>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#else
#include "host_platform.h"  // python_tests/emulation runs the kernels on the CPU
#endif

#define MLAFUSE_DEVICE __device__ __forceinline__
#define MLAFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace mlafuse {

constexpr int kTeam = 32;

// Tags for the two 16-bit element types. Values travel as pairs in a uint32_t.
struct Bf16 {};
struct Fp16 {};

// Where a kernel runs.
struct Queue {
  void* stream;
  int32_t device;
  int32_t from_sm90;  // programmatic dependent launch and clusters exist
};

#if defined(__CUDACC__) && !defined(__HIP__)

// Rare code goes out of line: at decode sizes, instruction fetches are much of a kernel's time.
#define MLAFUSE_RARE inline __device__ __noinline__

// CUDA 12.6 has neither a relaxed arrival at an mbarrier nor a carve-out for a single launch.
#define MLAFUSE_FROM_CUDA_12_8 (CUDART_VERSION >= 12080)

constexpr bool kHasMma = true;
constexpr bool kHasClusters = true;

MLAFUSE_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

// As fmaxf, but NaN wins.
MLAFUSE_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// No kernel reads or writes memory before this.
MLAFUSE_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start up, if it was launched to wait as above. Call it only just before the
// last stores, as the hosts' own quantisers do: their GEMMs are proven against no earlier signal.
MLAFUSE_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A hint only, so it may precede await_previous_kernel.
MLAFUSE_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// For memory that is read no more, and so may leave the caches first.
MLAFUSE_DEVICE uint4 load_last(const void* from) {
  uint4 bits;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(from) : "memory");
  return bits;
}

// 1 / x to within one unit in the last place: what a host's fast-math kernel divides with.
MLAFUSE_DEVICE float fast_reciprocal(float x) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return guess;
}

// 1 / x, correctly rounded where both are normal, without division's branch for the other cases.
MLAFUSE_DEVICE float reciprocal(float x) {
  const float guess = fast_reciprocal(x);
  return fmaf(guess, -fmaf(x, guess, -1.0f), guess);
}

MLAFUSE_DEVICE float2 unpack(Fp16, uint32_t pair) {
  return __half22float2(*reinterpret_cast<__half2*>(&pair));
}

MLAFUSE_DEVICE uint32_t pack(Fp16, float low, float high) {
  __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<uint32_t*>(&pair);
}

MLAFUSE_DEVICE uint32_t pack(Bf16, float low, float high) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<uint32_t*>(&pair);
}

// Four e4m3fn values as float16, which holds them exactly.
MLAFUSE_DEVICE uint2 widen_fp8(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high; }" : "=r"(pairs.x), "=r"(pairs.y) : "r"(codes));
  return pairs;
}

#if __CUDA_ARCH__ >= 890
#define MLAFUSE_WIDENS_FP8
#define MLAFUSE_HARDWARE_FNUZ false
// Saturates by itself, at e4m3fn's limit.
MLAFUSE_DEVICE uint32_t hardware_fp8(float low, float high, float) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

// sum[16 x 8] += a[16 x 16] b[16 x 8], spread over a team as PTX's m16n8k16 lays down.
#define MLAFUSE_MMA(Tag, type)                                                            \
  MLAFUSE_DEVICE void mma(Tag, float (&sum)[4], uint4 a, uint2 b) {                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                          \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                    \
  }
MLAFUSE_MMA(Bf16, "bf16")
MLAFUSE_MMA(Fp16, "f16")
#undef MLAFUSE_MMA

// A pair of floats from every team of a cluster, delivered to the shared memory of all its blocks.
// The stores count themselves in at a barrier, which spares the cluster a memory fence.
template <int kBlocks>
struct ClusterMailbox {
  float2 pairs[kTeam];
  uint64_t barrier;

  // Every thread calls this, as early as it can.
  MLAFUSE_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      const uint32_t bytes = kBlocks * (blockDim.x / kTeam) * sizeof(float2);
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
#if MLAFUSE_FROM_CUDA_12_8
          "mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [%0], %1;\n"
#else
          "mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 _, [%0], %1;\n"
#endif
          "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)), "r"(bytes) : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // Every thread calls this once, with its team's pair. Lane i receives team i's, or zeros.
  MLAFUSE_DEVICE float2 exchange(float2 pair) {
    const uint32_t lane = threadIdx.x % kTeam, teams = blockDim.x / kTeam;
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane < kBlocks) {
      asm volatile(
          "{ .reg .b32 slot, barrier;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
          " [slot], {%3, %4}, [barrier]; }" ::"r"(
              address(pairs + blockIdx.x * teams + threadIdx.x / kTeam)),
          "r"(address(&barrier)), "r"(lane), "f"(pair.x), "f"(pair.y) : "memory");
    }
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred full;\n"
          "mbarrier.try_wait.parity.shared::cta.b64 full, [%1], 0;\n"
          "selp.u32 %0, 1, 0, full; }" : "=r"(done) : "r"(address(&barrier)) : "memory");
    }
#endif
    return lane < kBlocks * teams ? pairs[lane] : float2{};
  }

  static MLAFUSE_DEVICE uint32_t address(void* shared) { return __cvta_generic_to_shared(shared); }
};

inline const char* message_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// The caller has made queue.device current for torch, whose runtime is not ours.
inline const char* select_device(const Queue& queue) {
  int current = -1;
  const cudaError_t error = cudaGetDevice(&current);
  return message_of(error || current == queue.device ? error : cudaSetDevice(queue.device));
}

// Returns null, or the driver's message.
// With `clustered`, each row of the grid is a cluster.
template <class Params>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Queue& queue,
                   const Params& params, bool clustered = false) {
  cudaLaunchAttribute options[2]{};
  options[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].id = cudaLaunchAttributeClusterDimension;
  options[1].val.clusterDim = {grid.x, 1, 1};
  const cudaLaunchConfig_t config{grid,    dim3(threads),
                                  0,       static_cast<cudaStream_t>(queue.stream),
                                  options, queue.from_sm90 ? 1u + clustered : 0u};
  if (const char* error = select_device(queue)) return error;
  return message_of(cudaLaunchKernelEx(&config, kernel, params));
}

#else

#define MLAFUSE_RARE MLAFUSE_DEVICE  // a call would need scratch memory

MLAFUSE_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask, kTeam); }
MLAFUSE_DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
MLAFUSE_DEVICE void await_previous_kernel() {}
MLAFUSE_DEVICE void release_next_kernel() {}
MLAFUSE_DEVICE void prefetch(const void*) {}
MLAFUSE_DEVICE uint4 load_last(const void* from) { return *static_cast<const uint4*>(from); }
MLAFUSE_DEVICE float reciprocal(float x) { return 1.0f / x; }
MLAFUSE_DEVICE float fast_reciprocal(float x) { return 1.0f / x; }

MLAFUSE_DEVICE float2 unpack(Fp16, uint32_t pair) {
  return {float(__builtin_bit_cast(_Float16, uint16_t(pair))),
          float(__builtin_bit_cast(_Float16, uint16_t(pair >> 16)))};
}

MLAFUSE_DEVICE uint32_t pack(Fp16, float low, float high) {
  return __builtin_bit_cast(uint16_t, _Float16(low)) |
         uint32_t(__builtin_bit_cast(uint16_t, _Float16(high))) << 16;
}

MLAFUSE_DEVICE uint32_t pack(Bf16, float low, float high) {
  const auto nearest_even = [](float value) -> uint32_t {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(low) | nearest_even(high) << 16;
}

#if defined(__gfx942__)
#define MLAFUSE_HARDWARE_FNUZ true
#elif defined(__gfx950__) || defined(__gfx1201__)
#define MLAFUSE_HARDWARE_FNUZ false
#endif
#ifdef MLAFUSE_HARDWARE_FNUZ
MLAFUSE_DEVICE uint32_t hardware_fp8(float low, float high, float limit) {
  const auto clamp = [=](float x) { return x > limit ? limit : x < -limit ? -limit : x; };
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamp(low), clamp(high), 0, false) & 0xffff;
}
#endif

#if defined(__HIP__)
constexpr bool kHasClusters = false;
template <int kBlocks>
struct ClusterMailbox;

constexpr bool kHasMma = false;
template <class T>
__device__ void mma(T, float (&sum)[4], uint4 a, uint2 b);

template <class Params>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Queue& queue,
                   Params params) {
  void* arguments[] = {&params};
  const hipError_t error =
      hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(threads), arguments, 0,
                      static_cast<hipStream_t>(queue.stream));
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}
#endif

#endif

MLAFUSE_DEVICE float2 unpack(Bf16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

}  // namespace mlafuse
