// The sum of a token's routed experts, times the routed scale, plus the shared expert's output.

#include "../common/entry.cuh"
#include "../common/vector.cuh"

namespace mlafuse {

struct MoeSum {
  View routed, shared, out;  // `shared` may be absent
  float scale;
  int32_t tokens, top_k, width, fp16;
};

constexpr int kSumThreads = 128;
constexpr int kSumLoads = 8;  // that a thread has in flight, beside the shared expert's

template <class T>
__global__ void __launch_bounds__(kSumThreads) moe_sum_kernel(const MoeSum p) {
  const uint32_t parts = uint32_t(p.width - 1) / (kSumThreads * kVector) + 1;
  const uint32_t token = blockIdx.x / parts, part = blockIdx.x - token * parts;
  const int column = (part * kSumThreads + threadIdx.x) * kVector;
  pdl_wait();
  if (column >= p.width) return;

  uint4 shared{};
  if (p.shared.data) shared = load_streaming(p.shared.at<uint16_t>(token) + column);
  Floats sum{};
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kSumLoads) {
    uint4 bits[kSumLoads]{};
#pragma unroll
    for (int k = 0; k < kSumLoads; ++k) {
      const uint16_t* from = p.routed.at<uint16_t>(token, first + k) + column;
      if (first + k < p.top_k) bits[k] = load_streaming(from);
    }
#pragma unroll
    for (int k = 0; k < kSumLoads; ++k) sum = plus(sum, widen<T>(bits[k]));
  }
  pdl_launch_dependents();
  store(p.out.at<uint16_t>(token) + column, narrow<T>(plus(times(sum, p.scale), widen<T>(shared))));
}

inline const char* moe_sum(const MoeSum& p, const Stream& stream) {
  if (p.tokens == 0) return nullptr;
  const dim3 grid(p.tokens * ceil_div(p.width, kSumThreads * kVector));
  const auto kernel = p.fp16 ? moe_sum_kernel<Fp16> : moe_sum_kernel<Bf16>;
  return launch(kernel, grid, kSumThreads, stream, p);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(moe_sum, MoeSum)
