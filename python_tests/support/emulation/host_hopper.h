// CPU versions of csrc/sm90/primitives.cuh. Shared memory starts as NaNs, and a copy lands only
// when it is waited for, so that a missing wait shows.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#define __grid_constant__
#define __maxnreg__(registers)
#define MLAFUSE_FOR_SM90 true

using std::max, std::min;

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
inline uint32_t atomicOr(uint32_t* at, uint32_t bits) { return std::exchange(*at, *at | bits); }
inline uint32_t atomicAdd(uint32_t* at, uint32_t more) { return std::exchange(*at, *at + more); }
inline uint32_t atomicExch(uint32_t* at, uint32_t value) { return std::exchange(*at, value); }

inline uint32_t atomicCAS(uint32_t* at, uint32_t expected, uint32_t value) {
  return std::exchange(*at, *at == expected ? value : *at);
}

namespace emulation {

struct Copy {
  void* to;
  const void* from;
  uint32_t bytes;
};

struct alignas(128) Line { uint8_t bytes[128]; };
inline std::vector<Line> shared[kMaxBlocks];
inline Barrier named_barriers[kMaxBlocks], cluster;
inline std::vector<Copy> started[kMaxThreads];
inline std::deque<std::vector<Copy>> committed[kMaxThreads];
inline std::vector<std::vector<Copy>> fetched;  // for each mbarrier that has been initialised

inline void land(std::vector<Copy>& copies) {
  for (const Copy& copy : copies) memcpy(copy.to, copy.from, copy.bytes);
  copies.clear();
}

}  // namespace emulation

namespace mlafuse {

inline uint8_t* shared_memory() {
  return reinterpret_cast<uint8_t*>(emulation::shared[emulation::rank()].data());
}
inline uint32_t shared_address(const void* at) { return reinterpret_cast<uintptr_t>(at); }
inline int warp_index() { return threadIdx.x / kWarpSize; }
template <class Value>
Value shuffle(Value value, int lane) { return emulation::share(value)[lane]; }
inline bool elect_one() { return threadIdx.x % kWarpSize == 0; }
inline void fence_proxy_async() {}
inline void sync_warp() { emulation::share(0); }
inline void sync_cluster() { emulation::cluster.wait(); }
inline void sync_when_known(uint32_t) { __syncthreads(); }
inline void pause(int) {}
inline float fast_exp(float x) { return std::exp(x); }
inline float fast_exp2(float x) { return std::exp2(x); }

inline uint32_t warp_max(uint32_t value) {
  const uint32_t* lanes = emulation::share(value);
  return *std::max_element(lanes, lanes + kWarpSize);
}

inline uint32_t warp_sum(uint32_t value) {
  const uint32_t* lanes = emulation::share(value);
  return std::accumulate(lanes, lanes + kWarpSize, 0u);
}

inline uint32_t ballot(bool vote) { return warp_sum(uint32_t(vote) << threadIdx.x % kWarpSize); }

template <int kLow, int kHigh>
uint32_t sign_extend_bytes(uint32_t word) {
  return uint16_t(int8_t(word >> 8 * kLow)) | uint32_t(int8_t(word >> 8 * kHigh)) << 16;
}

inline uint4 times_bf16(uint4 a, uint4 b) {
  const auto times = [](uint32_t pair, uint32_t factors) {
    const float2 left = unpack(Bf16{}, pair), right = unpack(Bf16{}, factors);
    return pack(Bf16{}, left.x * right.x, left.y * right.y);
  };
  return {times(a.x, b.x), times(a.y, b.y), times(a.z, b.z), times(a.w, b.w)};
}

inline uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
  const float2 x = unpack(Bf16{}, a), y = unpack(Bf16{}, b), z = unpack(Bf16{}, c);
  return pack(Bf16{}, std::fma(x.x, y.x, z.x), std::fma(x.y, y.y, z.y));
}

inline uint32_t larger_magnitudes(uint32_t sizes, uint32_t pair) {
  const float2 a = unpack(Bf16{}, sizes), b = unpack(Bf16{}, pair);
  return pack(Bf16{}, std::fmax(a.x, std::fabs(b.x)), std::fmax(a.y, std::fabs(b.y)));
}

template <int kThreads>
void sync_first_threads() {
  emulation::Barrier& barrier = emulation::named_barriers[emulation::rank()];
  barrier.participants = kThreads;
  barrier.wait();
}

template <int kThreads>
void sync_before_exit() {
  __syncthreads();
}

struct Mbarrier {
  int64_t bytes : 22;
  uint64_t arrivals : 10, missing : 10, phase : 1, index : 21;

  void init(uint32_t count) {
    *this = {0, count, count, 0, emulation::fetched.size()};
    emulation::fetched.emplace_back();
  }

  void arrive() { arrive_expect_tx(0); }
  void arrive_expect_tx(uint32_t extra_bytes) { --missing, complete_tx(-int(extra_bytes)); }

  void arrive_after_copies() {
    auto& own = emulation::started[emulation::thread];
    emulation::fetched[index].insert(emulation::fetched[index].end(), own.begin(), own.end());
    own.clear();
    arrive();
  }

  void wait(uint32_t parity) {
    while (phase == parity) emulation::yield();
    emulation::land(emulation::fetched[index]);
    ++emulation::progress;
  }

  void tma_load(void* to, const void* from, uint32_t size) {
    emulation::fetched[index].push_back({to, from, size});
    complete_tx(size);
  }

  void tma_stream(void* to, const void* from, uint32_t size) { tma_load(to, from, size); }

  template <class Word>
  void store_remote(void* to, Word word, uint32_t rank) {
    const auto there = [&](void* here) {
      const auto offset = static_cast<uint8_t*>(here) - shared_memory();
      return reinterpret_cast<uint8_t*>(emulation::shared[rank].data()) + offset;
    };
    memcpy(there(to), &word, sizeof word);
    reinterpret_cast<Mbarrier*>(there(this))->complete_tx(sizeof word);
  }

  void complete_tx(int size) {
    bytes -= size;
    if (!bytes && !missing) phase ^= 1, missing = arrivals;
    ++emulation::progress;
  }
};

// Lets a census name the kernels that need a cluster. They cannot run here.
template <int kBlocks>
struct ClusterExchange {
  void init() { std::abort(); }
  float2 exchange(float2) { std::abort(); }
};

inline void prefetch_l1(const void*) {}
inline void tma_prefetch(const void*, uint32_t) {}
inline void cp_async_wait_all() { emulation::land(emulation::started[emulation::thread]); }

inline void cp_async(uint4* to, const void* from) {
  emulation::started[emulation::thread].push_back({to, from, sizeof *to});
}

// The destination is spoilt at once, so that a copy which starts too early shows.
inline void cp_async_alone(void* to, const void* from) {
  memset(to, 0xff, sizeof(uint4));
  cp_async(static_cast<uint4*>(to), from);
}

inline void cp_async_commit() {
  using namespace emulation;
  committed[thread].emplace_back().swap(started[thread]);
}

template <int kPending>
void cp_async_wait() {
  auto& groups = emulation::committed[emulation::thread];
  for (; groups.size() > kPending; groups.pop_front()) emulation::land(groups.front());
}

template <bool kTransposed>
uint4 ldmatrix(const void* row) {
  const uint4* rows = emulation::share(*static_cast<const uint4*>(row));
  const int quad = threadIdx.x % kWarpSize / 4, first = threadIdx.x % 4 * 2;
  const auto pair = [&](int matrix) {
    const auto at = [&](int i, int j) -> uint32_t {
      return reinterpret_cast<const uint16_t*>(rows + 8 * matrix + i)[j];
    };
    return kTransposed ? at(first, quad) | at(first + 1, quad) << 16
                       : at(quad, first) | at(quad, first + 1) << 16;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline uint2 widen_fp8(uint32_t codes) {
  static const std::vector<uint32_t> halves = [] {
    std::vector<uint32_t> all;
    for (int code = 0; code < 256; ++code) {
      const int exponent = code >> 3 & 15;
      const float size = std::ldexp(code % 8 + (exponent ? 8 : 0), std::max(exponent, 1) - 10);
      all.push_back(pack(Fp16{}, code % 128 == 127 ? NAN : code < 128 ? size : -size, 0));
    }
    return all;
  }();
  const auto half = [&](int i) { return halves[codes >> 8 * i & 0xff]; };
  return {half(0) | half(1) << 16, half(2) | half(3) << 16};
}

template <class Params>
const char* launch_max_shared(void (*kernel)(Params), LaunchShape shape, const Stream&,
                              const Params& params) {
  using namespace emulation;
  if (shape.shared_bytes > kMaxSharedBytes) return "too much shared memory";
  if (kCensus) return record_launch(kernel);
  body = [&] { kernel(params); };
  blockDim = dim3(shape.threads), gridDim = dim3(shape.blocks);
  for (int first = 0; first < shape.blocks; first += shape.cluster) {
    for (int i = 0; i < shape.cluster; ++i) {
      shared[i].resize((shape.shared_bytes + sizeof(Line) - 1) / sizeof(Line));
      memset(shared[i].data(), 0xff, shared[i].size() * sizeof(Line));
    }
    memset(named_barriers, 0, sizeof named_barriers);
    cluster = {uint32_t(shape.cluster * shape.threads), 0, 0};
    fetched.clear();
    if (!run_blocks(first, shape.cluster)) return "a barrier or mbarrier was never reached";
  }
  return nullptr;
}

}  // namespace mlafuse
