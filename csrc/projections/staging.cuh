// Staging prepares a projection's input: residual add, RMSNorm and quantisation, each optional.
#pragma once

#include "../common/fp8.cuh"
#include "../common/shapes.cuh"
#include "../sm90/primitives.cuh"

namespace mlafuse {

constexpr int kGroup = 128;  // values that share a scale; a block of FP8 weights is kGroup square

struct Input {
  View x, residual, normed;     // `normed` receives a 16-bit copy
  const uint16_t* norm_weight;  // null skips the norm
  Quantiser quantiser;
  float epsilon;
  int32_t per_token;  // a row has one scale, and so has each row of the weights
};

// Rows ready to be multiplied. FP8 rows have a scale for each group, though all may be the same.
struct Staged {
  uint8_t *values, *scales;
  int32_t pitch, room;  // bytes from token to token; tokens for which each group has a scale

  MLAFUSE_DEVICE float* scales_of(int group) const {
    return reinterpret_cast<float*>(scales) + group * room;
  }
};

// Lets the compiler drop the encoder for other GPUs' FP8.
MLAFUSE_DEVICE Quantiser for_e4m3fn(Quantiser quantiser) {
  quantiser.fp8.fnuz = false;
  return quantiser;
}

// The block's first kThreads threads take kRows rows, kLanes lanes to a group. With kFirst the rows
// are the layer's input. Without it they are the q latent: always normed, and with no residual.
template <bool kFp8, int kWidth, int kRows, int kLanes, bool kFirst>
struct Stager {
  static constexpr int kGroups = kWidth / kGroup, kThreads = kRows * kGroups * kLanes;
  static constexpr int kVectors = kGroup / kLanes / kVector;
  static_assert(kThreads % kWarpSize == 0);

  using GroupStats = float2[kRows][kGroups];  // each group's sum of squares and largest magnitude

  const Input& in;
  const int row = kRows == 1 ? 0 : threadIdx.x / (kGroups * kLanes);
  const int group = threadIdx.x / kLanes - row * kGroups, part = threadIdx.x % kLanes;
  uint4 weight[kVectors]{}, normed[kVectors];
  float largest;

  MLAFUSE_DEVICE Stager(const Input& in) : in(in) {}

  MLAFUSE_DEVICE void prefetch_weight() const {
    if (norms()) prefetch_l2(in.norm_weight + threadIdx.x * kVectors * kVector);
  }

  MLAFUSE_DEVICE void read_weight() {
    if (!norms()) return;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) weight[v] = load(in.norm_weight + column(v));
  }

  // May contain a barrier, so each of the block's first kAll threads calls either this or `skip`.
  template <int kAll>
  MLAFUSE_DEVICE void norm(int token, GroupStats& stats, bool store_sum) {
    Floats x[kVectors];
    read(x, token, store_sum);
    float squares = 0, factor = 1;
    if (norms()) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        squares += sum_of_squares(x[v]);
        const Floats weights = widen<Bf16>(weight[v]);
#pragma unroll
        for (int i = 0; i < kVector; ++i) x[v][i] *= weights[i];
      }
    }
    // Rounding is monotonic, so the largest magnitude can be found before the last factor is known.
    largest = 0;
    if constexpr (kFp8) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) largest = fmaxf(largest, largest_magnitude(x[v]));
      largest = reduce_lanes<kLanes>(largest, Max{});
    }
    squares = reduce_lanes<kLanes>(squares, Sum{});
    if (gathers()) {
      if (part == 0) stats[row][group] = {squares, largest};
      sync_first_threads<kAll>();
      const float2 all = gather(stats[row]);
      if (norms()) factor = rsqrtf(fmaf(all.x, 1.0f / kWidth, in.epsilon));
      if (in.per_token) largest = all.y;
    }
    largest = unpack(Bf16{}, pack(Bf16{}, largest * factor, 0)).x;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) normed[v] = narrow<Bf16>(times(x[v], factor));
  }

  template <int kAll>
  MLAFUSE_DEVICE void skip() const {
    if (gathers()) sync_first_threads<kAll>();
  }

  // Calls `put(offset in the row, 16 bytes)` with the thread's values, and returns their scale.
  template <class Put>
  MLAFUSE_DEVICE float emit(Put put) const {
    if constexpr (kFp8) {
      Quantiser quantiser = for_e4m3fn(in.quantiser);
      const Scale scale = quantiser.scale_for(largest);
      const auto encode = [&] {
#pragma unroll
        for (int v = 0; v < kVectors; v += 2) {
          const uint2 low = quantiser.encode(widen<Bf16>(normed[v]), scale);
          const uint2 high = quantiser.encode(widen<Bf16>(normed[v + 1]), scale);
          put(column(v), uint4{low.x, low.y, high.x, high.y});
        }
      };
      // Branching here lets the compiler drop the same branch from every vector.
      if (__builtin_expect(quantiser.arithmetic == Quantiser::kDivide, false)) {
        encode();
      } else {
        quantiser.arithmetic = Quantiser::kReciprocal;
        encode();
      }
      return scale.value;
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) put(2 * column(v), normed[v]);
      return 1;
    }
  }

  MLAFUSE_DEVICE void write(int token, const Staged& to) const {
    uint8_t* values = to.values + token * to.pitch;
    const float scale = emit([&](int offset, uint4 bits) { store(values + offset, bits); });
    if (kFp8 && part == 0) to.scales_of(group)[token] = scale;
  }

  MLAFUSE_DEVICE void copy_normed(int token) const {
    if (!in.normed.data) return;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store(in.normed.at<uint16_t>(token) + column(v), normed[v]);
  }

 private:
  MLAFUSE_DEVICE bool norms() const { return !kFirst || in.norm_weight; }
  MLAFUSE_DEVICE bool gathers() const { return norms() || in.per_token; }

  // Vectors come in pairs, which make 16 bytes of FP8.
  MLAFUSE_DEVICE int column(int v) const {
    return group * kGroup + ((v / 2 * kLanes + part) * 2 + v % 2) * kVector;
  }

  MLAFUSE_DEVICE void read(Floats (&x)[kVectors], int token, bool store_sum) const {
    const bool adds = kFirst && in.residual.data;
    uint4 bits[kVectors], residual[kVectors]{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      bits[v] = load(in.x.at<uint16_t>(token) + column(v));
      if (adds) residual[v] = load(in.residual.at<uint16_t>(token) + column(v));
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) x[v] = widen<Bf16>(bits[v]);
    if (adds) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        x[v] = plus(x[v], widen<Bf16>(residual[v]));
        if (store_sum) store(in.residual.at<uint16_t>(token) + column(v), narrow<Bf16>(x[v]));
      }
    }
  }

  MLAFUSE_DEVICE float2 gather(const float2* groups) const {
    float2 all{};
#pragma unroll
    for (int i = 0; i < kGroups; i += kLanes) {
      if (i + kLanes > kGroups && i + part >= kGroups) break;
      const float2 stats = groups[i + part];
      all = {all.x + stats.x, fmaxf(all.y, stats.y)};
    }
    return {reduce_lanes<kLanes>(all.x, Sum{}), kFp8 ? reduce_lanes<kLanes>(all.y, Max{}) : 0};
  }
};

}  // namespace mlafuse
