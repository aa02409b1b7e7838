// Everything that differs between CUDA and HIP.
#pragma once

#include <cstdint>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#else
#include "host_platform.h"  // The tests run the kernels on the CPU.
#endif

#define MLAFUSE_DEVICE __device__ __forceinline__
#define MLAFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace mlafuse {

// On AMD, a "warp" is 32 lanes of a wave, so a 64-lane wave is two warps. No shuffle crosses a
// warp's edge, and so no kernel depends on the wave width.
constexpr int kWarpSize = 32;

// Tags for the two 16-bit element types. Values travel as pairs in a uint32_t.
struct Bf16 {};
struct Fp16 {};

// The CUDA or HIP stream that a kernel is launched on, and its device.
struct Stream {
  void* handle;
  int32_t device;
  int32_t from_sm90;  // the device has programmatic dependent launch (PDL) and clusters
};

template <class Params>
using Launcher = const char* (*)(const Params&, const Stream&);

#if defined(__CUDACC__) && !defined(__HIP__)

// Cold code goes out of line: at decode sizes, instruction fetches are much of a kernel's time.
#define MLAFUSE_COLD inline __device__ __noinline__

// CUDA 12.6 has neither a relaxed arrival at an mbarrier nor a carve-out for a single launch.
#define MLAFUSE_FROM_CUDA_12_8 (CUDART_VERSION >= 12080)

constexpr bool kHasMma = true;
constexpr bool kHasClusters = true;

MLAFUSE_DEVICE float shuffle_xor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

// As fmaxf, but returns NaN if either value is NaN.
MLAFUSE_DEVICE float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

// Waits for the previous kernel, which PDL lets overlap. Call it before touching global memory.
MLAFUSE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it was launched with PDL. Call it only just before the last
// stores, as the hosts' own quantisers do: their GEMMs are untested with an earlier trigger.
MLAFUSE_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A hint only, so it may precede pdl_wait.
MLAFUSE_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// An evict-first load, for memory that is not read again.
MLAFUSE_DEVICE uint4 load_streaming(const void* from) {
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

// sum[16 x 8] += a[16 x 16] b[16 x 8], in the fragment layout of PTX's m16n8k16.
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

inline const char* message_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// The caller has selected the device in torch, but this library links its own CUDA runtime.
inline const char* select_device(const Stream& stream) {
  int current = -1;
  const cudaError_t error = cudaGetDevice(&current);
  return message_of(error || current == stream.device ? error : cudaSetDevice(stream.device));
}

// Returns null, or the driver's message. With `clustered`, each row of the grid is a cluster.
template <class Params>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Stream& stream,
                   const Params& params, bool clustered = false) {
  cudaLaunchAttribute options[2]{};
  options[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].id = cudaLaunchAttributeClusterDimension;
  options[1].val.clusterDim = {grid.x, 1, 1};
  const cudaLaunchConfig_t config{grid,    dim3(threads),
                                  0,       static_cast<cudaStream_t>(stream.handle),
                                  options, stream.from_sm90 ? 1u + clustered : 0u};
  if (const char* error = select_device(stream)) return error;
  return message_of(cudaLaunchKernelEx(&config, kernel, params));
}

#else

#define MLAFUSE_COLD MLAFUSE_DEVICE  // a call would need scratch memory

MLAFUSE_DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, kWarpSize); }
MLAFUSE_DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
MLAFUSE_DEVICE void pdl_wait() {}
MLAFUSE_DEVICE void pdl_launch_dependents() {}
MLAFUSE_DEVICE void prefetch_l2(const void*) {}
MLAFUSE_DEVICE uint4 load_streaming(const void* from) { return *static_cast<const uint4*>(from); }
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
constexpr bool kHasMma = false;
template <class T>
__device__ void mma(T, float (&sum)[4], uint4 a, uint2 b);

template <class Params>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Stream& stream,
                   Params params) {
  void* arguments[] = {&params};
  const hipError_t error =
      hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, dim3(threads), arguments, 0,
                      static_cast<hipStream_t>(stream.handle));
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}
#endif

#endif

MLAFUSE_DEVICE float2 unpack(Bf16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

}  // namespace mlafuse
