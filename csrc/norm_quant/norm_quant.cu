// Residual add, RMSNorm and quantisation in one pass: a row stays in registers.

#include <type_traits>

#include "../common/entry.cuh"
#include "../common/microscaling.cuh"
#include "../sm90/primitives.cuh"

namespace mlafuse {

struct NormQuant {
  enum Scaling : int32_t { kNone, kStatic, kToken, kGroup64, kGroup128, kMxfp8, kMxfp4, kNvfp4 };
  enum Layout : int32_t { kStrided, kPacked, kSwizzled };  // of the scales

  View x, residual, sum, normed, quantised, scales;
  const void* weight;
  const float* global_scale;  // for kNvfp4; null means 1
  Quantiser quantiser;
  float epsilon;
  int32_t tokens, width;
  Scaling scaling;
  Layout layout;
  int32_t float_weight, fp16;
};

constexpr int kNormThreads = 512;
// A block takes a row, or a cluster shares it: up to kClusterTokens because one SM's bandwidth
// would be the limit, and beyond kWaveTokens because small blocks keep more loads in flight.
constexpr int kClusterBlocks = 4, kClusterTokens = 64;
constexpr int kWaveTokens = 384;  // whose blocks all run at once on an H100
constexpr int kClusterVectors = kWarpSize * kWarpSize;  // a lane receives each warp's partial sums
constexpr int kMaxGridRows = (1 << 16) - 1;             // CUDA's limit on gridDim.y
// A narrow row gets a thread for each vector in smaller batches than this, else half as many.
constexpr int kNarrowVectors = kNormThreads / 2, kNarrowTokens = 2048;

// ClusterExchange for a block on its own.
struct BlockExchange {
  float2 pairs[kNormThreads / kWarpSize];

  MLAFUSE_DEVICE void init() {}

  MLAFUSE_DEVICE float2 exchange(float2 pair) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    if (lane == 0) pairs[threadIdx.x / kWarpSize] = pair;
    __syncthreads();
    return lane < blockDim.x / kWarpSize ? pairs[lane] : float2{};
  }
};

// The values that share a scale: a row, an FP8 group or a microscaling block.
enum class Span { kRow, kGroup, kBlock };

// Stores a one-byte scale. In the padded layouts, a row's last also zeroes the rest of its word.
MLAFUSE_DEVICE void store_scale_code(const NormQuant& p, int64_t token, int index, bool last,
                                     uint32_t code) {
  if (p.layout == NormQuant::kStrided) {
    *p.scales.at<uint8_t>(token, index) = code;
    return;
  }
  uint8_t* word = p.layout == NormQuant::kSwizzled
                      ? swizzled_word(p.scales, token, index / 4)
                      : reinterpret_cast<uint8_t*>(p.scales.at<int32_t>(token, index / 4));
  word[index % 4] = code;
  if (last) {
#pragma unroll 1
    for (int unused = index % 4 + 1; unused < 4; ++unused) word[unused] = 0;
  }
}

// One vector of a microscaling format. `magnitude` is its block's largest.
MLAFUSE_DEVICE void store_microscaled(const NormQuant& p, int64_t token, int column,
                                      const Floats& x, float magnitude, float global) {
  const bool is_nvfp4 = p.scaling == NormQuant::kNvfp4, is_fp4 = p.scaling != NormQuant::kMxfp8;
  const BlockScale scale =
      is_nvfp4 ? nvfp4_scale(magnitude, global, p.quantiser.fp8) : mx_scale(magnitude, is_fp4);
  uint8_t* row = p.quantised.at<uint8_t>(token);
  const uint32_t kept = magnitude == magnitude ? ~0u : 0;
  if (is_fp4) {
    store(row + column / 2, encode_fp4(x, scale.inverse) & kept);
  } else {
    const uint2 codes = p.quantiser.fp8.encode(times(x, scale.inverse));
    store(row + column, uint2{codes.x & kept, codes.y & kept});
  }
  const int shift = is_nvfp4 ? 4 : 5, block = column >> shift;
  if (block << shift == column) {
    store_scale_code(p, token, block, (block + 1) << shift == p.width, scale.code);
  }
}

template <class T, bool kFloatWeight, Span kSpan, int kVectors, int kBlocks = 1>
__global__ void __launch_bounds__(kNormThreads) norm_quant_kernel(const NormQuant p) {
  constexpr bool kGroups = kSpan != Span::kRow;
  const int64_t token = kBlocks == 1 ? blockIdx.x : blockIdx.y;
  const uint32_t thread = kBlocks == 1 ? threadIdx.x : blockIdx.x * blockDim.x + threadIdx.x;
  const auto column = [&](int v) -> int { return (v * blockDim.x + thread) * kVector; };
  if (kSpan == Span::kBlock && token >= p.tokens) {  // a row that pads the swizzled scales
    pdl_wait();
    for (int word = thread; word < p.scales.outer / 4; word += kBlocks * blockDim.x) {
      store(swizzled_word(p.scales, token, word), 0u);
    }
    return;
  }
  __shared__ std::conditional_t<kBlocks == 1, BlockExchange, ClusterExchange<kBlocks>> partials;
  partials.init();

  if (token == 0) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const char* weight = static_cast<const char*>(p.weight);
      if (column(v) < p.width) prefetch_l2(weight + column(v) * (kFloatWeight ? 4 : 2));
    }
  }
  // The hints are this prefetch and the evict-first load. In a larger batch both cost bandwidth.
  const bool hints = kBlocks == 1 && kVectors > 1 && p.tokens <= kWaveTokens;
  if (hints && p.residual.data && thread % 4 == 0) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column(v) < p.width) prefetch_l2(p.residual.at<uint16_t>(token) + column(v));
    }
  }
  pdl_wait();

  uint4 bits[kVectors]{}, residual[kVectors]{};
  RawVector weight[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    const uint16_t* from = p.x.at<uint16_t>(token) + column(v);
    bits[v] = hints ? load_streaming(from) : load(from);
    if (p.residual.data) residual[v] = load(p.residual.at<uint16_t>(token) + column(v));
    weight[v].read(p.weight, column(v), kFloatWeight);
  }
  const bool is_static = !kGroups && p.scaling == NormQuant::kStatic;
  const float static_scale = is_static ? *p.scales.at<float>(0) : 1.0f;
  const float global_scale = kSpan == Span::kBlock && p.global_scale ? *p.global_scale : 1.0f;

  // The norm is (x * weight) * inverse_rms. Rounding is monotonic, so the largest magnitude can be
  // found before the second factor is known, and one barrier serves both reductions.
  Floats x[kVectors];
  float squares = 0, largest[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    x[v] = widen<T>(bits[v]);
    if (p.residual.data) {
      x[v] = plus(x[v], widen<T>(residual[v]));
      if (column(v) < p.width) store(p.sum.at<uint16_t>(token) + column(v), narrow<T>(x[v]));
    }
    squares += sum_of_squares(x[v]);
    const Floats factor = weight[v].template floats<T>(kFloatWeight);
#pragma unroll
    for (int i = 0; i < kVector; ++i) x[v][i] *= factor[i];
    largest[v] = largest_magnitude<std::conditional_t<kSpan == Span::kBlock, MaxOrNan, Max>>(x[v]);
  }

  constexpr int kScales = kGroups ? kVectors : 1;  // that a thread uses
  const int group_shift = p.scaling == NormQuant::kGroup128 ? 7 : 6;
  squares = reduce_lanes<kWarpSize>(squares, Sum{});
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if constexpr (kSpan == Span::kBlock) {
      largest[v] = reduce_lanes<16 / kVector>(largest[v], MaxOrNan{});
      const int partner = p.scaling == NormQuant::kNvfp4 ? 0 : 16 / kVector;
      largest[v] = max_or_nan(largest[v], shuffle_xor(largest[v], partner));
    } else if constexpr (kGroups) {
      largest[v] = reduce_lanes<64 / kVector>(largest[v], Max{});
      largest[v] = fmaxf(largest[v], shuffle_xor(largest[v], group_shift == 7 ? 64 / kVector : 0));
    } else {
      largest[0] = fmaxf(largest[0], largest[v]);
    }
  }
  if constexpr (!kGroups) largest[0] = reduce_lanes<kWarpSize>(largest[0], Max{});
  const float inverse_width = reciprocal(p.width);
  const float2 partial = partials.exchange({squares, largest[0]});
  squares = reduce_lanes<kWarpSize>(partial.x, Sum{});
  if constexpr (!kGroups) largest[0] = reduce_lanes<kWarpSize>(partial.y, Max{});
  const float inverse_rms = rsqrtf(fmaf(squares, inverse_width, p.epsilon));

  // The scales come from values rounded to T, which is what the host's quantiser would see.
  Scale scales[kScales];
#pragma unroll
  for (int v = 0; v < kScales; ++v) {
    largest[v] = unpack(T{}, pack(T{}, largest[v] * inverse_rms, 0)).x;
    if constexpr (kSpan != Span::kBlock) {
      scales[v] = is_static ? given_scale(static_scale) : p.quantiser.scale_for(largest[v]);
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) bits[v] = narrow<T>(times(x[v], inverse_rms));
  pdl_launch_dependents();

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    if (p.normed.data) store(p.normed.at<uint16_t>(token) + column(v), bits[v]);
    if constexpr (kSpan == Span::kBlock) {
      store_microscaled(p, token, column(v), widen<T>(bits[v]), largest[v], global_scale);
    } else if (kGroups || p.scaling != NormQuant::kNone) {
      const uint2 codes = p.quantiser.encode(widen<T>(bits[v]), scales[v % kScales]);
      store(p.quantised.at<uint8_t>(token) + column(v), codes);
    }
  }
  if constexpr (kSpan == Span::kGroup) {
    // Lane v of a group stores the scale that the group's lanes share for their vector v.
    const int v = threadIdx.x & ((1 << group_shift) / kVector - 1);
    const int group = column(v) >> group_shift;
    float scale = scales[0].value;
#pragma unroll
    for (int other = 1; other < kVectors; ++other) scale = v == other ? scales[other].value : scale;
    if (v >= kVectors || column(v) >= p.width) return;
    if (p.layout == NormQuant::kStrided) {
      *p.scales.at<float>(token, group) = scale;
    } else {
      const bool last = (group + 1) << group_shift == p.width;
      store_scale_code(p, token, group, last, __float_as_uint(scale) >> 23);
    }
  } else if constexpr (kSpan == Span::kRow) {
    if (p.scaling == NormQuant::kToken && thread == 0) *p.scales.at<float>(token) = scales[0].value;
  }
}

template <class T, bool kFloatWeight, Span kSpan>
const char* launch_norm_quant(const NormQuant& p, const Stream& stream) {
  const int vectors = p.width / kVector;
  const int padding = p.layout == NormQuant::kSwizzled ? -p.tokens & (kSwizzleRows - 1) : 0;
  const int rows = p.tokens + padding;
  const auto run = [&](auto kernel, int per_thread) {
    return launch(kernel, dim3(rows), whole_warps(ceil_div(vectors, per_thread)), stream, p);
  };
  if (vectors <= kNarrowVectors && p.tokens < kNarrowTokens) {
    return run(norm_quant_kernel<T, kFloatWeight, kSpan, 1>, 1);
  }
  if constexpr (kHasClusters) {
    const bool large = p.tokens > kWaveTokens && rows <= kMaxGridRows && vectors > kNormThreads;
    if (stream.from_sm90 && (p.tokens <= kClusterTokens || large) && vectors <= kClusterVectors) {
      const int threads = whole_warps(ceil_div(vectors, kClusterBlocks));
      return launch(norm_quant_kernel<T, kFloatWeight, kSpan, 1, kClusterBlocks>,
                    dim3(kClusterBlocks, rows), threads, stream, p, true);
    }
  }
  if (vectors <= 2 * kNormThreads) return run(norm_quant_kernel<T, kFloatWeight, kSpan, 2>, 2);
  return run(norm_quant_kernel<T, kFloatWeight, kSpan, 4>, 4);
}

template <class T, bool kFloatWeight>
Launcher<NormQuant> launcher_for(NormQuant::Scaling scaling) {
  if (scaling >= NormQuant::kMxfp8) return launch_norm_quant<T, kFloatWeight, Span::kBlock>;
  if (scaling >= NormQuant::kGroup64) return launch_norm_quant<T, kFloatWeight, Span::kGroup>;
  return launch_norm_quant<T, kFloatWeight, Span::kRow>;
}

inline const char* norm_quant(const NormQuant& p, const Stream& stream) {
  if (p.tokens == 0) return nullptr;
  const auto fp16 = p.float_weight ? launcher_for<Fp16, true> : launcher_for<Fp16, false>;
  const auto bf16 = p.float_weight ? launcher_for<Bf16, true> : launcher_for<Bf16, false>;
  return (p.fp16 ? fp16 : bf16)(p.scaling)(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(norm_quant, NormQuant)
