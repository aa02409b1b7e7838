// Strided tensors, and the eight values that a lane moves at a time.
#pragma once

#include "platform.cuh"

namespace mlafuse {

constexpr int kVector = 8;

// Up to three dimensions, the last dense. Strides count elements; an absent tensor has no data.
struct View {
  void* data;
  int64_t outer, inner;

  template <class Element>
  MLAFUSE_DEVICE Element* at(int64_t i, int64_t j = 0) const {
    return static_cast<Element*>(data) + i * outer + j * inner;
  }
};

// A vector of int32 or int64.
struct Indices {
  const void* data;
  int64_t stride;
  int32_t length, wide;  // `wide` means int64

  MLAFUSE_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }

  __host__ __device__ const void* address(int64_t i) const {
    return static_cast<const int32_t*>(data) + (i * stride << wide);
  }
};

struct Floats {
  float value[kVector];

  MLAFUSE_DEVICE float& operator[](int i) { return value[i]; }
  MLAFUSE_DEVICE float operator[](int i) const { return value[i]; }
};

struct alignas(16) Quad {
  float value[4];
};

MLAFUSE_DEVICE uint4 load(const void* from) { return *static_cast<const uint4*>(from); }
MLAFUSE_DEVICE Quad load_quad(const float* from) { return *reinterpret_cast<const Quad*>(from); }

template <class Word>
MLAFUSE_DEVICE void store(void* to, Word word) {
  *static_cast<Word*>(to) = word;
}

// The first, or the second, values of two pairs, as a pair.
MLAFUSE_DEVICE uint32_t lows(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
MLAFUSE_DEVICE uint32_t highs(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

template <class T>
MLAFUSE_DEVICE Floats widen(uint4 bits) {
  const float2 a = unpack(T{}, bits.x), b = unpack(T{}, bits.y);
  const float2 c = unpack(T{}, bits.z), d = unpack(T{}, bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class T>
MLAFUSE_DEVICE uint4 narrow(const Floats& x) {
  return {pack(T{}, x[0], x[1]), pack(T{}, x[2], x[3]), pack(T{}, x[4], x[5]),
          pack(T{}, x[6], x[7])};
}

// Eight values of T or of float32, as loaded. Widening them later keeps other loads in flight.
struct RawVector {
  uint4 first{}, second{};

  MLAFUSE_DEVICE void read(const void* base, int64_t index, bool is_float) {
    const char* from = static_cast<const char*>(base) + index * (is_float ? 4 : 2);
    first = load(from);
    if (is_float) second = load(from + sizeof(uint4));
  }

  template <class T>
  MLAFUSE_DEVICE Floats floats(bool is_float) const {
    if (!is_float) return widen<T>(first);
    return {{__uint_as_float(first.x), __uint_as_float(first.y), __uint_as_float(first.z),
             __uint_as_float(first.w), __uint_as_float(second.x), __uint_as_float(second.y),
             __uint_as_float(second.z), __uint_as_float(second.w)}};
  }
};

MLAFUSE_DEVICE Floats plus(Floats x, const Floats& addend) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) x[i] += addend[i];
  return x;
}

MLAFUSE_DEVICE Floats times(Floats x, float factor) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) x[i] *= factor;
  return x;
}

MLAFUSE_DEVICE float sum_of_squares(const Floats& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

struct Sum {
  MLAFUSE_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  MLAFUSE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct MaxOrNan {
  MLAFUSE_DEVICE float operator()(float a, float b) const { return max_or_nan(a, b); }
};

// Max ignores NaN, and MaxOrNan keeps it.
template <class Combine = Max>
MLAFUSE_DEVICE float largest_magnitude(const Floats& x) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = Combine{}(largest, fabsf(x[i]));
  return largest;
}

// All-reduces within each aligned run of kLanes lanes. The whole warp must call it.
template <int kLanes, class Combine>
MLAFUSE_DEVICE float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int whole_warps(int threads) { return ceil_div(threads, kWarpSize) * kWarpSize; }

}  // namespace mlafuse
