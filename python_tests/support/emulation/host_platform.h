// Runs csrc's kernels on the CPU: each thread of a block is a coroutine, and barriers, shuffles
// and the tensor-core instruction hand control on until every participant has arrived.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <vector>

#ifndef EMULATED_WAVE
#define EMULATED_WAVE 32
#endif

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct float2 { float x, y; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct dim3 {
  uint32_t x, y;
  dim3(uint32_t x = 1, uint32_t y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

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

constexpr int kMaxThreads = 8192, kMaxBlocks = 16, kStackBytes = 1 << 15, kWave = EMULATED_WAVE;
inline uint32_t thread;  // that is running, counted over its cluster
inline std::function<void()> body;
inline uint64_t progress;
inline bool finished[kMaxThreads];
inline uint32_t shared_at[2][kMaxThreads];  // the generation in which a lane last showed a value

// glibc's swapcontext makes a system call at every switch, so ucontext only starts a coroutine.
using Context = void* [5];
inline Context scheduler, threads[kMaxThreads];

// The compiler takes no __builtin_longjmp in a function that has a __builtin_setjmp.
[[noreturn, gnu::noinline]] inline void resume(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] inline void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) resume(to);
}

// Lets the other threads run. A thread that waits must call this in a loop.
inline void yield() { switch_context(threads[thread], scheduler); }

struct Barrier {
  uint32_t participants, arrived, generation;

  void wait() {
    const uint32_t mine = generation;
    ++progress, ++arrived;
    while (generation == mine) {
      if (arrived == participants) arrived = 0, ++generation;
      else yield();
    }
  }
};
inline Barrier blocks[kMaxBlocks], waves[kMaxThreads / kWave];

// Shows each lane of a wave the values of all. Two buffers alternate, so one barrier suffices.
template <class Value>
const Value* share(Value value) {
  static Value values[2][kMaxThreads];
  Barrier& wave = waves[thread / kWave];
  Value* buffer = values[wave.generation % 2];
  buffer[thread] = value;
  shared_at[wave.generation % 2][thread] = wave.generation;
  wave.wait();
  return buffer + thread / kWave * kWave;
}

inline void finish() {
  finished[thread] = true;
  ++progress, --waves[thread / kWave].participants;
}

// A census runs no kernel. It only lists those that are launched, and so can offer clusters too.
#ifdef EMULATED_CENSUS
constexpr bool kCensus = true;
#else
constexpr bool kCensus = false;
#endif
inline std::vector<const void*> launched;

template <class Kernel>
const char* record_launch(Kernel* kernel) {
  launched.push_back(reinterpret_cast<const void*>(kernel));
  return nullptr;
}

inline uint32_t rank() { return thread / blockDim.x; }

// Makes the coroutine of `thread`, which then runs one kernel after another.
[[gnu::noinline]] inline void create_thread() {
  // The extra cache line keeps the tops of the stacks in different cache sets.
  static char stacks[kMaxThreads][kStackBytes + 64];
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&start, [] { while (true) yield(), body(), finish(); }, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Runs `count` blocks side by side. False when some thread waits for one that will never come.
inline bool run_blocks(uint32_t first, uint32_t count = 1) {
  for (Barrier& block : blocks) block = {blockDim.x, 0, 0};
  for (Barrier& wave : waves) wave = {0, 0, wave.generation + 2};
  for (thread = 0; thread < count * blockDim.x; ++thread) {
    if (!finished[thread]) create_thread();  // It has never run, or was left in a deadlock.
    finished[thread] = false, ++waves[thread / kWave].participants;
  }
  for (bool running = true; running;) {
    const uint64_t before = progress;
    running = false;
    for (thread = 0; thread < count * blockDim.x; ++thread) {
      threadIdx.x = thread % blockDim.x, blockIdx.x = first + rank();
      if (!finished[thread]) switch_context(scheduler, threads[thread]);
      running |= !finished[thread];
    }
    if (running && progress == before) return false;
  }
  return true;
}

}  // namespace emulation

// Takes a kernel off the census's list. Null when there is none left.
extern "C" __attribute__((used, visibility("default")))
inline const void* emulation_take_launched() {
  if (emulation::launched.empty()) return nullptr;
  const void* kernel = emulation::launched.back();
  emulation::launched.pop_back();
  return kernel;
}

inline void __syncthreads() { emulation::blocks[emulation::rank()].wait(); }

// As HIP has it: a lane past the caller's run of `width` means the caller itself. A lane that takes
// no part gives NaN.
inline float __shfl_xor(float value, int mask, int width) {
  using emulation::kWave, emulation::thread;
  const int lane = thread % kWave, first = thread - lane;
  const int source = (lane ^ mask) < ((lane + width) & -width) ? lane ^ mask : lane;
  const uint32_t generation = emulation::waves[first / kWave].generation;
  const float* values = emulation::share(value);
  return emulation::shared_at[generation % 2][first + source] == generation ? values[source] : NAN;
}

namespace mlafuse {

constexpr bool kHasMma = emulation::kWave == 32;
constexpr bool kHasClusters = emulation::kCensus;

// m16n8k16, by the fragment layout in the PTX manual.
template <class T>
void mma(T type, float (&sum)[4], uint4 a, uint2 b) {
  struct Fragments { float2 a[4], b[2]; };
  const auto f = [&](uint32_t pair) { return unpack(type, pair); };
  const Fragments* lanes =
      emulation::share(Fragments{{f(a.x), f(a.y), f(a.z), f(a.w)}, {f(b.x), f(b.y)}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k += 2) {
      const float2 left = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
      const float2 right = lanes[column * 4 + k % 8 / 2].b[k / 8];
      sum[i] += left.x * right.x + left.y * right.y;
    }
  }
}

template <class Params, class Stream>
const char* launch(void (*kernel)(Params), dim3 grid, int threads, const Stream&,
                   const Params& params, bool /* clustered */ = false) {
  if (emulation::kCensus) return emulation::record_launch(kernel);
  emulation::body = [&] { kernel(params); };
  blockDim = dim3(threads), gridDim = grid;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (uint32_t block = 0; block < grid.x; ++block) {
      if (!emulation::run_blocks(block)) return "a barrier or shuffle was not reached by all";
    }
  }
  return nullptr;
}

}  // namespace mlafuse
