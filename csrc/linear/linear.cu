// A linear layer for a few tokens, such as o_proj.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "../common/shapes.cuh"
#include "../sm90/product.cuh"

namespace mlafuse {

struct Linear {
  View x, out;
  Matrix matrix;
  int32_t tokens;
  int32_t settled;  // whether the weights may be read while earlier kernels run
};

namespace o_proj {

constexpr int kRowTiles = 4;  // so that an H100 has an SM for each block of a 7,168-wide model

// While attention runs, the warps load their rows one after another. All at once, they would fill
// memory's queues, and attention's last loads and stores would wait behind them.
constexpr int kStaggerCycles = 1100;

// With few tokens, a block fits an SM beside one of attention's second kernel.
template <bool kFp8, int kTokenTiles>
__global__ void __maxnreg__(kTokenTiles == 1 ? 128 : kTokenTiles == 2 ? 144 : 224)
    linear_kernel(const __grid_constant__ Linear p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Block = Product<kFp8, kRowTiles, kTokenTiles>;
    auto& memory = *reinterpret_cast<typename Block::Memory*>(shared_memory());
    Block block{p.matrix, memory, int(blockIdx.x * Block::kRows), p.tokens};
    block.init();
    __syncthreads();
    if (!p.settled) {
      block.prefetch(0);
      pdl_wait();
    }
    if (p.settled) pause(block.warp * kStaggerCycles);
    block.stage();
    if (p.settled) block.prefetch(Block::kSlabBytes);
    pdl_wait();
    block.multiply([&](int token, int column) { return load(p.x.at<uint16_t>(token) + column); });
    pdl_launch_dependents();
    block.finish([&](int token, int row, float2 sums) {
      store(p.out.at<uint16_t>(token) + block.first_row + row, pack(Bf16{}, sums.x, sums.y));
    });
  }
}

template <bool kFp8, int kTokenTiles>
const char* launch_blocks(const Linear& p, const Stream& stream) {
  using Block = Product<kFp8, kRowTiles, kTokenTiles>;
  const LaunchShape shape{p.matrix.rows / Block::kRows, Block::kThreads,
                          sizeof(typename Block::Memory)};
  return launch_max_shared(linear_kernel<kFp8, kTokenTiles>, shape, stream, p);
}

template <bool kFp8>
const char* launch_linear(const Linear& p, const Stream& stream) {
  if (p.tokens > 16) return launch_blocks<kFp8, 4>(p, stream);
  return p.tokens > 8 ? launch_blocks<kFp8, 2>(p, stream) : launch_blocks<kFp8, 1>(p, stream);
}

}  // namespace o_proj

inline const char* linear(const Linear& p, const Stream& stream) {
  if (p.tokens > kMaxLinearTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  return p.matrix.scales.data ? o_proj::launch_linear<true>(p, stream)
                              : o_proj::launch_linear<false>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(linear, Linear)
#endif
