// Residual add, RMSNorm and FP8 quantisation in one pass: a row stays in registers.
//
// A block takes a row. In a small batch one multiprocessor's own bandwidth would be the limit, so
// there a cluster of blocks shares the row.
#pragma once

#include <type_traits>

#include "entry.cuh"
#include "fp8.cuh"

namespace mlafuse {

struct NormQuant {
  enum Scaling : int32_t { kNone, kStatic, kToken, kGroup64, kGroup128 };

  View x, residual, sum, normed, quantised, scales;
  const void* weight;
  Quantiser quantiser;
  float epsilon;
  int32_t tokens, width;
  Scaling scaling;
  int32_t packed_scales, float_weight, fp16;
};

constexpr int kNormThreads = 512;
constexpr int kClusterBlocks = 4;
constexpr int kClusterTokens = 64;

// ClusterMailbox for a block on its own.
struct BlockMailbox {
  float2 pairs[kNormThreads / kTeam];

  MLAFUSE_DEVICE void open() {}

  MLAFUSE_DEVICE float2 exchange(float2 pair) {
    const uint32_t lane = threadIdx.x % kTeam;
    if (lane == 0) pairs[threadIdx.x / kTeam] = pair;
    __syncthreads();
    return lane < blockDim.x / kTeam ? pairs[lane] : float2{};
  }
};

MLAFUSE_DEVICE void store_group_scale(const NormQuant& p, int64_t token, int group, bool last,
                                      float scale) {
  if (!p.packed_scales) {
    *p.scales.at<float>(token, group) = scale;
    return;
  }
  uint8_t* word = reinterpret_cast<uint8_t*>(p.scales.at<int32_t>(token, group / 4));
  word[group % 4] = __float_as_uint(scale) >> 23;
  if (last) {
#pragma unroll 1
    for (int unused = group % 4 + 1; unused < 4; ++unused) word[unused] = 0;
  }
}

template <class T, bool kFloatWeight, bool kGroups, int kVectors, int kBlocks = 1>
__global__ void __launch_bounds__(kNormThreads) norm_quant_kernel(const NormQuant p) {
  __shared__ std::conditional_t<kBlocks == 1, BlockMailbox, ClusterMailbox<kBlocks>> mailbox;
  mailbox.open();
  const int64_t token = kBlocks == 1 ? blockIdx.x : blockIdx.y;
  const uint32_t thread = kBlocks == 1 ? threadIdx.x : blockIdx.x * blockDim.x + threadIdx.x;
  const auto column = [&](int v) -> int { return (v * blockDim.x + thread) * kVector; };

  if (token == 0) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const char* weight = static_cast<const char*>(p.weight);
      if (column(v) < p.width) prefetch(weight + column(v) * (kFloatWeight ? 4 : 2));
    }
  }
  await_previous_kernel();

  uint4 bits[kVectors]{}, residual[kVectors]{};
  Either weight[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    bits[v] = load(p.x.at<uint16_t>(token) + column(v));
    if (p.residual.data) residual[v] = load(p.residual.at<uint16_t>(token) + column(v));
    weight[v].read(p.weight, column(v), kFloatWeight);
  }
  const bool is_static = !kGroups && p.scaling == NormQuant::kStatic;
  const float static_scale = is_static ? *p.scales.at<float>(0) : 1.0f;

  // The norm is (x * weight) * inverse_rms. Rounding keeps order, so the largest magnitude can be
  // found before the second factor is known, and one barrier serves both reductions.
  Floats x[kVectors];
  float squares = 0, largest[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    x[v] = widen<T>(bits[v]);
    if (p.residual.data) {
      const Floats addend = widen<T>(residual[v]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) x[v][i] += addend[i];
      if (column(v) < p.width) store(p.sum.at<uint16_t>(token) + column(v), narrow<T>(x[v]));
    }
    squares += sum_of_squares(x[v]);
    const Floats factor = weight[v].template floats<T>(kFloatWeight);
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[v][i] *= factor[i];
    largest[v] = largest_magnitude(x[v]);
  }

  constexpr int kScales = kGroups ? kVectors : 1;  // that a thread uses
  const int group_shift = p.scaling == NormQuant::kGroup128 ? 7 : 6;
  squares = reduce_lanes<kTeam>(squares, Sum{});
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if constexpr (kGroups) {
      largest[v] = reduce_lanes<64 / kVector>(largest[v], Max{});
      largest[v] = fmaxf(largest[v], shuffle_xor(largest[v], group_shift == 7 ? 64 / kVector : 0));
    } else {
      largest[0] = fmaxf(largest[0], largest[v]);
    }
  }
  if constexpr (!kGroups) largest[0] = reduce_lanes<kTeam>(largest[0], Max{});
  const float inverse_width = reciprocal(p.width);
  const float2 partial = mailbox.exchange({squares, largest[0]});
  squares = reduce_lanes<kTeam>(partial.x, Sum{});
  if constexpr (!kGroups) largest[0] = reduce_lanes<kTeam>(partial.y, Max{});
  const float inverse_rms = rsqrtf(fmaf(squares, inverse_width, p.epsilon));

  // The host's quantiser would see rounded values.
  Scale scales[kScales];
#pragma unroll
  for (int v = 0; v < kScales; ++v) {
    const float magnitude = unpack(T{}, pack(T{}, largest[v] * inverse_rms, 0)).x;
    scales[v] = is_static ? given_scale(static_scale) : p.quantiser.scale_for(magnitude);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[v][i] *= inverse_rms;
    bits[v] = narrow<T>(x[v]);
  }
  release_next_kernel();

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    if (p.normed.data) store(p.normed.at<uint16_t>(token) + column(v), bits[v]);
    if (!kGroups && p.scaling == NormQuant::kNone) continue;
    const uint2 codes = p.quantiser.encode(widen<T>(bits[v]), scales[v % kScales]);
    store(p.quantised.at<uint8_t>(token) + column(v), codes);
  }
  if constexpr (kGroups) {
    // Lane v of a group stores the scale that the group's lanes share for their vector v.
    const int v = threadIdx.x & ((1 << group_shift) / kVector - 1);
    const int group = column(v) >> group_shift;
    float scale = scales[0].value;
#pragma unroll
    for (int other = 1; other < kVectors; ++other) scale = v == other ? scales[other].value : scale;
    if (v < kVectors && column(v) < p.width) {
      store_group_scale(p, token, group, (group + 1) << group_shift == p.width, scale);
    }
  } else if (p.scaling == NormQuant::kToken && thread == 0) {
    *p.scales.at<float>(token) = scales[0].value;
  }
}

template <class T, bool kFloatWeight, bool kGroups>
const char* launch_norm_quant(const NormQuant& p, const Queue& queue) {
  const int vectors = p.width / kVector;
  const auto run = [&](auto kernel, int each) {
    return launch(kernel, dim3(p.tokens), ceil_div(vectors, each * kTeam) * kTeam, queue, p);
  };
  if (vectors <= kNormThreads / 2) return run(norm_quant_kernel<T, kFloatWeight, kGroups, 1>, 1);
  if constexpr (kHasClusters) {
    if (queue.from_sm90 && p.tokens <= kClusterTokens && vectors <= kTeam * kTeam) {
      const int threads = ceil_div(vectors, kClusterBlocks * kTeam) * kTeam;
      return launch(norm_quant_kernel<T, kFloatWeight, kGroups, 1, kClusterBlocks>,
                    dim3(kClusterBlocks, p.tokens), threads, queue, p, true);
    }
  }
  if (vectors <= 2 * kNormThreads) return run(norm_quant_kernel<T, kFloatWeight, kGroups, 2>, 2);
  return run(norm_quant_kernel<T, kFloatWeight, kGroups, 4>, 4);
}

template <class T>
const char* launch_norm_quant(const NormQuant& p, const Queue& queue) {
  constexpr const char* (*kLaunchers[2][2])(const NormQuant&, const Queue&) = {
      {launch_norm_quant<T, false, false>, launch_norm_quant<T, false, true>},
      {launch_norm_quant<T, true, false>, launch_norm_quant<T, true, true>}};
  return kLaunchers[p.float_weight][p.scaling >= NormQuant::kGroup64](p, queue);
}

inline const char* norm_quant(const NormQuant& p, const Queue& queue) {
  if (p.tokens == 0) return nullptr;
  return p.fp16 ? launch_norm_quant<Fp16>(p, queue) : launch_norm_quant<Bf16>(p, queue);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(norm_quant, mlafuse::NormQuant, mlafuse::norm_quant)
