// DeepSeek-V4's decode attention, over the window and the pooled rows, in one launch. A cluster
// takes up to 16 heads of one token. docs/architecture.md has its design.
#ifndef __HIP__  // AMD builds have no such entry

#include "../common/entry.cuh"
#include "../sm90/clusters.cuh"
#include "combine.cuh"

namespace mlafuse {
namespace window {

constexpr int kMaxTokens = 64, kMaxHeads = 32;  // as in the fusion's limits.py

// The ring's last tile is also the inbox, which leaves the SM room for a block of the next kernel.
template <int kTiles>
struct Memory {
  Tile ring[kStages];
  Handover<kTiles> handover;
  Softmaxes<kTiles> softmaxes;

  MLAFUSE_DEVICE Inbox<kTiles>& inbox() {
    static_assert(sizeof(Inbox<kTiles>) <= sizeof(Tile::values));
    return *reinterpret_cast<Inbox<kTiles>*>(&ring[kStages - 1]);
  }
};

// Has L2 fetch the start of the token's row of the table, which a selection leads into.
MLAFUSE_DEVICE void prefetch_table(const Source& source, int request) {
  const int entry = threadIdx.x * (128 / sizeof(int32_t));
  if (entry < source.table_width) prefetch_l2(source.table.at<int32_t>(request) + entry);
}

template <int kTiles>
MLAFUSE_DEVICE void attend(const Attention& p, Memory<kTiles>& memory) {
  const uint32_t cluster = p.split.over_blocks(blockIdx.x);
  const uint32_t rank = blockIdx.x & (p.split.blocks - 1);
  const int token = cluster / p.token_clusters();
  const int first_head = cluster % p.token_clusters() * kTiles * kTileHeads;
  if (!p.settled) pdl_wait();
  if (p.overlap_next) pdl_launch_dependents();
  const Combiner<kTiles> combiner(p, memory.inbox(), memory.softmaxes, rank, first_head);
  const Share share(p, token, rank);
  combiner.init();
  cluster_arrive();

  // The previous kernel may still be writing the query, the caches and the selection.
  Loader loader(p, share);
  const bool selects = p.pooled.table.data && share.end > share.window_rows;
  if (selects) {
    prefetch_table(p.pooled, share.request);
  } else {
    loader.start();
    if (p.settled) loader.prefetch();
  }
  pdl_wait();
  Attender<kTiles> attender(memory.handover);
  attender.read_query(p, token, first_head);
  if (selects) loader.start();
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) loader.issue(memory.ring);
  attender.prepare_query(p.softmax_scale);
  cp_async_wait<kStages - 2>();
  __syncthreads();

#pragma unroll 1
  for (uint32_t i = 0; i * kTileBands < share.bands(); ++i) {
    const Tile& tile = memory.ring[i % kStages];
    const int bands = min(share.bands() - int(i) * kTileBands, kTileBands);
    attender.score(tile, bands);
    __syncthreads();
    loader.issue(memory.ring);
    attender.soften(tile);
    cp_async_wait<kStages - 2>();
    __syncthreads();
    attender.accumulate(tile, bands);
  }

  // Every block must have made its mbarrier, and be done with any rows that lie in its inbox.
  cluster_wait();
  if (share.longest > (kStages - 1) * kTileRows) {
    fence_proxy_async();
    __syncthreads();
    sync_cluster();
  }
  combiner.send(attender);
  pdl_launch_dependents();
  combiner.receive(token);
}

template <int kTiles>
__global__ void __maxnreg__(128) window_kernel(const __grid_constant__ Attention p) {
  if constexpr (MLAFUSE_FOR_SM90) attend(p, *reinterpret_cast<Memory<kTiles>*>(shared_memory()));
}

template <int kTiles>
const char* launch_clusters(const Attention& p, const Stream& stream) {
  const LaunchShape shape{p.tokens * p.token_clusters() * p.split.blocks, kThreads,
                          sizeof(Memory<kTiles>), p.split.blocks};
  return launch_max_shared(window_kernel<kTiles>, shape, stream, p);
}

inline bool is_supported(const Attention& p) {
  const auto [head_tiles, blocks] = p.split;
  return p.tokens <= kMaxTokens && p.heads <= kMaxHeads && (head_tiles == 1 || head_tiles == 2) &&
         blocks > 1 && kMaxClusterBlocks % blocks == 0;
}

}  // namespace window

using WindowAttention = window::Attention;

inline const char* window_attention(const WindowAttention& p, const Stream& stream) {
  if (!window::is_supported(p)) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  return p.split.head_tiles == 1 ? window::launch_clusters<1>(p, stream)
                                 : window::launch_clusters<2>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(window_attention, WindowAttention)
#endif
