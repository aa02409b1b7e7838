// The indexer of sparse attention, between its projections and its scoring, in one launch. Blocks
// take one of three independent roles: queries, keys, and clearing the selection.

#include "../common/entry.cuh"
#include "../common/index_head.cuh"

namespace mlafuse {

struct IndexerGrid {
  Indexer params;
  uint32_t first_query_block, first_clearing_block;  // the keys' blocks come first
};

constexpr int kIndexerThreads = 128;

template <class T, bool kHadamard>
__global__ void __launch_bounds__(kIndexerThreads) indexer_kernel(const IndexerGrid grid) {
  const Indexer& p = grid.params;
  pdl_wait();
  if (blockIdx.x >= grid.first_clearing_block) {
    return clear_selection(p, blockIdx.x - grid.first_clearing_block);
  }
  const bool is_key = blockIdx.x < grid.first_query_block;
  const uint32_t block = is_key ? blockIdx.x : blockIdx.x - grid.first_query_block;
  const uint32_t wanted = (block * kIndexerThreads + threadIdx.x) / IndexHead<T>::kLanes;
  const uint32_t heads = is_key ? 1 : p.heads;
  const bool inside = wanted < p.tokens * heads;
  const uint32_t token = inside ? wanted / heads : 0, index = inside ? wanted % heads : 0;
  const uint16_t* source = is_key ? p.key.at<uint16_t>(token) : p.query.at<uint16_t>(token, index);
  index_head<T>(p, source, token, index, is_key, inside, kHadamard);
}

inline const char* indexer(const Indexer& p, const Stream& stream) {
  if (p.tokens == 0) return nullptr;
  constexpr int kHeads = kIndexerThreads / IndexHead<Bf16>::kLanes;
  IndexerGrid grid{p, uint32_t(p.pages.data ? ceil_div(p.tokens, kHeads) : 0), 0};
  grid.first_clearing_block =
      grid.first_query_block + ceil_div(int64_t(p.tokens) * p.heads, kHeads);
  const dim3 blocks(grid.first_clearing_block + (p.selection.data ? p.tokens : 0));
  const auto fp16 = p.hadamard ? indexer_kernel<Fp16, true> : indexer_kernel<Fp16, false>;
  const auto bf16 = p.hadamard ? indexer_kernel<Bf16, true> : indexer_kernel<Bf16, false>;
  return launch(p.fp16 ? fp16 : bf16, blocks, kIndexerThreads, stream, grid);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(indexer, Indexer)
