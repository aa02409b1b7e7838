// SiLU of a row's first half times its second half, quantised to FP8 in groups of 128.

#include "../common/entry.cuh"
#include "../common/fp8.cuh"

namespace mlafuse {

struct SiluQuant {
  View x, quantised, scales;
  Quantiser quantiser;
  int32_t rows, width, fp16;  // `width` is that of the result
};

constexpr int kSiluThreads = 256, kSiluGroup = 128;
constexpr int kSiluLanes = kSiluGroup / kVector, kSiluGroupsInBlock = kSiluThreads / kSiluLanes;

// An expert's rows are narrow, so blocks take runs of groups, whichever rows those are in.
template <class T>
__global__ void __launch_bounds__(kSiluThreads) silu_quant_kernel(const SiluQuant p) {
  const uint32_t index = blockIdx.x * kSiluGroupsInBlock + threadIdx.x / kSiluLanes;
  const uint32_t groups = p.width / kSiluGroup, row = index / groups, group = index - row * groups;
  const uint32_t lane = threadIdx.x % kSiluLanes, column = group * kSiluGroup + lane * kVector;
  const bool inside = row < uint32_t(p.rows);  // The others still take part in the shuffles.
  pdl_wait();
  uint4 gate_bits{}, up_bits{};
  if (inside) {
    gate_bits = load(p.x.at<uint16_t>(row) + column);
    up_bits = load(p.x.at<uint16_t>(row) + p.width + column);
  }

  // SiLU and the product are each rounded to T, as they are between separate kernels.
  Floats x = widen<T>(gate_bits);
#pragma unroll
  for (int i = 0; i < kVector; ++i) x[i] *= fast_reciprocal(1.0f + expf(-x[i]));
  x = widen<T>(narrow<T>(x));
  const Floats up = widen<T>(up_bits);
#pragma unroll
  for (int i = 0; i < kVector; ++i) x[i] *= up[i];
  x = widen<T>(narrow<T>(x));

  const Scale scale = p.quantiser.scale_for(reduce_lanes<kSiluLanes>(largest_magnitude(x), Max{}));
  const uint2 codes = p.quantiser.encode(x, scale);
  pdl_launch_dependents();
  if (!inside) return;
  store(p.quantised.at<uint8_t>(row) + column, codes);
  if (lane == 0) *p.scales.at<float>(row, group) = scale.value;
}

inline const char* silu_quant(const SiluQuant& p, const Stream& stream) {
  if (p.rows == 0) return nullptr;
  const dim3 grid(ceil_div(int64_t(p.rows) * (p.width / kSiluGroup), kSiluGroupsInBlock));
  const auto kernel = p.fp16 ? silu_quant_kernel<Fp16> : silu_quant_kernel<Bf16>;
  return launch(kernel, grid, kSiluThreads, stream, p);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(silu_quant, SiluQuant)
