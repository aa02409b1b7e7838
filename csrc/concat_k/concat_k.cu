// Prefill's keys: each head's own part, then the RoPE part that all heads share.

#include "../common/entry.cuh"
#include "../common/vector.cuh"

namespace mlafuse {

struct ConcatK {
  View nope, rope, out;  // `out` is dense within a token
  int32_t tokens, heads, nope_width, rope_width;
};

constexpr int kConcatThreads = 128;
// From this many vectors there are enough to keep the memory busy with several for each thread.
constexpr int kLargeConcat = 1 << 18, kLargeConcatVectors = 3;

// Blocks follow the order of memory, which is 5% faster than taking the same heads of many tokens.
template <int kConcatVectors>
__global__ void __launch_bounds__(kConcatThreads) concat_k_kernel(const ConcatK p) {
  const uint32_t width = p.nope_width + p.rope_width, total = p.heads * width;
  const uint32_t parts = (total - 1) / (kConcatVectors * kConcatThreads * kVector) + 1;
  const uint32_t token = blockIdx.x / parts, part = blockIdx.x - token * parts;
  const auto offset = [&](int v) -> uint32_t {
    return ((part * kConcatVectors + v) * kConcatThreads + threadIdx.x) * kVector;
  };
  const uint16_t* from[kConcatVectors];
#pragma unroll
  for (int v = 0; v < kConcatVectors; ++v) {
    const int head = offset(v) / width, column = offset(v) % width;
    from[v] = column < p.nope_width ? p.nope.at<uint16_t>(token, head) + column
                                    : p.rope.at<uint16_t>(token) + column - p.nope_width;
    if (kConcatVectors == 1 && offset(v) < total) prefetch_l2(from[v]);
  }
  pdl_wait();
  uint4 bits[kConcatVectors]{};
#pragma unroll
  for (int v = 0; v < kConcatVectors; ++v) {
    if (offset(v) < total) bits[v] = load(from[v]);
  }
  pdl_launch_dependents();
#pragma unroll
  for (int v = 0; v < kConcatVectors; ++v) {
    if (offset(v) < total) store(p.out.at<uint16_t>(token) + offset(v), bits[v]);
  }
}

inline const char* concat_k(const ConcatK& p, const Stream& stream) {
  const int64_t vectors = int64_t(p.heads) * (p.nope_width + p.rope_width) / kVector;
  if (p.tokens == 0 || vectors == 0) return nullptr;
  const auto run = [&](auto kernel, int per_thread) {
    const dim3 grid(p.tokens * ceil_div(vectors, kConcatThreads * per_thread));
    return launch(kernel, grid, kConcatThreads, stream, p);
  };
  if (p.tokens * vectors < kLargeConcat) return run(concat_k_kernel<1>, 1);
  return run(concat_k_kernel<kLargeConcatVectors>, kLargeConcatVectors);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(concat_k, ConcatK)
