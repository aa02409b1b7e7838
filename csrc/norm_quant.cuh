// Residual add, RMSNorm and FP8 quantisation in one pass: a block holds its row in registers.
#pragma once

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

// Of values that are not negative. Every thread must call it, with fresh `partials` each time.
template <class Combine>
MLAFUSE_DEVICE float reduce_block(float value, Combine combine, float* partials) {
  constexpr int kTeams = kNormThreads / kTeam;
  value = reduce_lanes<kTeam>(value, combine);
  if (threadIdx.x % kTeam == 0) partials[threadIdx.x / kTeam] = value;
  __syncthreads();
  const unsigned team = threadIdx.x % kTeams;
  return reduce_lanes<kTeams>(team < blockDim.x / kTeam ? partials[team] : 0.0f, combine);
}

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

template <class T, bool kFloatWeight, bool kGroups, int kVectors>
__global__ void __launch_bounds__(kNormThreads) norm_quant_kernel(const NormQuant p) {
  __shared__ float partials[2][kNormThreads / kTeam];
  const int64_t token = blockIdx.x;
  const auto column = [&](int v) -> int { return (v * blockDim.x + threadIdx.x) * kVector; };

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

  Floats x[kVectors];
  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    x[v] = widen<T>(bits[v]);
    if (p.residual.data && column(v) < p.width) {
      const Floats addend = widen<T>(residual[v]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) x[v][i] += addend[i];
      store(p.sum.at<uint16_t>(token) + column(v), narrow<T>(x[v]));
    }
    squares += sum_of_squares(x[v]);
  }
  const float inverse_width = reciprocal(p.width);
  squares = reduce_block(squares, Sum{}, partials[0]);
  const float inverse_rms = rsqrtf(fmaf(squares, inverse_width, p.epsilon));

  float largest[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    bits[v] = normalise<T>(x[v], inverse_rms, weight[v].template floats<T>(kFloatWeight));
    if (p.normed.data && column(v) < p.width) {
      store(p.normed.at<uint16_t>(token) + column(v), bits[v]);
    }
    // The host's quantiser would see the rounded values.
    x[v] = widen<T>(bits[v]);
    largest[v] = largest_magnitude(x[v]);
  }
  if (!kGroups && p.scaling == NormQuant::kNone) return;

  Scale scales[kVectors];
  if constexpr (kGroups) {
    const int shift = p.scaling == NormQuant::kGroup128 ? 7 : 6;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      largest[v] = reduce_lanes<64 / kVector>(largest[v], Max{});
      const float neighbour = shuffle_xor(largest[v], 64 / kVector);
      scales[v] = p.quantiser.scale_for(shift == 7 ? fmaxf(largest[v], neighbour) : largest[v]);
      const int group = column(v) >> shift;
      if (column(v) == group << shift && column(v) < p.width) {
        store_group_scale(p, token, group, (group + 1) << shift == p.width, scales[v].value);
      }
    }
  } else {
    if (p.scaling == NormQuant::kToken) {
#pragma unroll
      for (int v = 1; v < kVectors; ++v) largest[0] = fmaxf(largest[0], largest[v]);
      scales[0] = p.quantiser.scale_for(reduce_block(largest[0], Max{}, partials[1]));
      if (threadIdx.x == 0) *p.scales.at<float>(token) = scales[0].value;
    } else {
      scales[0] = given_scale(static_scale);
    }
#pragma unroll
    for (int v = 1; v < kVectors; ++v) scales[v] = scales[0];
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    store(p.quantised.at<uint8_t>(token) + column(v), p.quantiser.encode(x[v], scales[v]));
  }
}

// The block's shape depends on the width alone, so a token's result never depends on its batch.
template <class T, bool kFloatWeight, bool kGroups>
const char* launch_norm_quant(const NormQuant& p, const Queue& queue) {
  const int vectors = p.width / kVector;
  const auto run = [&](auto kernel, int each) {
    return launch(kernel, dim3(p.tokens), ceil_div(vectors, each * kTeam) * kTeam, queue, p);
  };
#ifdef TUNE_NORM_V
  if (vectors <= TUNE_NORM_V * kNormThreads) return run(norm_quant_kernel<T, kFloatWeight, kGroups, TUNE_NORM_V>, TUNE_NORM_V);
#endif
  if (vectors <= kNormThreads / 2) return run(norm_quant_kernel<T, kFloatWeight, kGroups, 1>, 1);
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
