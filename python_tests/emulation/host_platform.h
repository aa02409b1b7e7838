// Runs csrc's kernels on the CPU: each thread of a block is a coroutine, and barriers, shuffles
// and the tensor-core instruction hand control on until every participant has arrived.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct float2 { float x, y; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 {
  uint32_t x, y;
  dim3(uint32_t x = 1, uint32_t y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }

inline uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = a | uint64_t(b) << 32;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

namespace emulation {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 15;
inline ucontext_t scheduler, threads[kMaxThreads];
inline std::function<void()> body;
inline uint64_t progress;

struct Barrier {
  uint32_t arrived = 0, generation = 0;

  void wait(uint32_t participants) {
    const uint32_t mine = generation;
    ++progress;
    if (++arrived == participants) arrived = 0, ++generation;
    while (generation == mine) swapcontext(&threads[threadIdx.x], &scheduler);
  }
};
inline Barrier block, teams[kMaxThreads / 32];

// Shows each lane of a team the values of all 32. Two buffers alternate, so one barrier suffices.
template <class Value>
const Value* share(Value value) {
  static Value values[2][kMaxThreads];
  Barrier& team = teams[threadIdx.x / 32];
  Value* buffer = values[team.generation % 2];
  buffer[threadIdx.x] = value;
  team.wait(32);
  return buffer + threadIdx.x / 32 * 32;
}

// False when some thread waits for one that will never come.
inline bool run_block() {
  static std::vector<char> stacks(kMaxThreads * kStackBytes);
  static bool finished[kMaxThreads];
  for (uint32_t i = 0; i < blockDim.x; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    threads[i].uc_link = &scheduler;
    finished[i] = false;
    makecontext(&threads[i], [] { body(), finished[threadIdx.x] = true, ++progress; }, 0);
  }
  for (bool running = true; running;) {
    const uint64_t before = progress;
    running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
      running |= !finished[threadIdx.x];
    }
    if (running && progress == before) return false;
  }
  return true;
}

}  // namespace emulation

inline void __syncthreads() { emulation::block.wait(blockDim.x); }

inline float __shfl_xor(float value, int mask, int) {
  return emulation::share(value)[(threadIdx.x % 32) ^ mask];
}

namespace mlafuse {

constexpr bool kHasMma = true;

// m16n8k16, by the fragment layout in the PTX manual.
template <class T>
void mma(T type, float (&sum)[4], uint4 a, uint2 b) {
  struct Fragments { uint32_t a[4], b[2]; };
  const Fragments* lanes = emulation::share(Fragments{{a.x, a.y, a.z, a.w}, {b.x, b.y}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k += 2) {
      const float2 left = unpack(type, lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2]);
      const float2 right = unpack(type, lanes[column * 4 + k % 8 / 2].b[k / 8]);
      sum[i] += left.x * right.x + left.y * right.y;
    }
  }
}

template <class Params, class Queue>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Queue&,
                   const Params& params) {
  emulation::body = [&] { kernel(params); };
  blockDim = dim3(threads);
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      if (!emulation::run_block()) return "a barrier or shuffle was not reached by all";
    }
  }
  return nullptr;
}

}  // namespace mlafuse
