// The indexer's query, and its key's way into the cache. A cluster takes a head: its two blocks
// multiply half the rows each, and send the results to the first. A further cluster takes the keys.
//
// It starts only when the A projection is complete, and runs beside the q projection. It waits for
// that at its end, so that the next kernel's wait covers both.
#pragma once

#include "../common/index_head.cuh"
#include "../sm90/product.cuh"

namespace mlafuse {

struct IndexProjection {
  Matrix matrix;
  Indexer indexer;
  View latent;  // the q latent, before its norm
  const uint16_t* norm_weight;
  float epsilon;
  int32_t width;
};

template <bool kFp8, int kTokenTiles>
struct IndexBlock {
  using Rows = Product<kFp8, 4, kTokenTiles>;
  static constexpr int kBlocks = kIndexWidth / Rows::kRows, kLanes = IndexHead<Bf16>::kLanes;

  struct Memory {
    typename Rows::Memory product;
    alignas(16) uint16_t queries[Rows::kTokens][kIndexWidth + kVector];
    float factors[Rows::kTokens];  // of the norm, which the sums take instead of the input
    Mbarrier delivered;
  };

  const IndexProjection& p;
  const Indexer& indexer = p.indexer;
  Memory& memory = *reinterpret_cast<Memory*>(shared_memory());
  const int head = blockIdx.x / kBlocks, rank = blockIdx.x % kBlocks, warp = warp_index();

  MLAFUSE_DEVICE void run() const {
    const bool is_key = head == indexer.heads, inside = threadIdx.x / kLanes < indexer.tokens;
    const int token = inside ? threadIdx.x / kLanes : 0;
    const bool finishes = !rank && warp * kWarpSize / kLanes < indexer.tokens;
    if (!is_key) project(finishes, token);
    if (is_key && rank && indexer.selection.data) {
#pragma unroll 1
      for (int i = rank - 1; i < indexer.tokens; i += kBlocks - 1) clear_selection(indexer, i);
    }
    if (finishes) {
      if (!is_key) memory.delivered.wait(0);
      const uint16_t* source = is_key ? indexer.key.at<uint16_t>(token) : memory.queries[token];
      index_head<Bf16>(indexer, source, token, head, is_key, inside, indexer.hadamard);
    }
    pdl_wait();
  }

 private:
  MLAFUSE_DEVICE void project(bool finishes, int token) const {
    Rows rows{p.matrix, memory.product, int(blockIdx.x * Rows::kRows), indexer.tokens};
    rows.init();
    if (threadIdx.x == kWarpSize) memory.delivered.init(1);
    __syncthreads();
    rows.stage();
    if (threadIdx.x == kWarpSize) {
      memory.delivered.arrive_expect_tx(indexer.tokens * kIndexWidth * sizeof(uint16_t));
    }
    rows.prefetch(Rows::kSlabBytes);
    if (finishes) {
      const Rotary& rotary = indexer.rotary;
      const int64_t start = rotary.row_start(token) + threadIdx.x % kLanes * kRotaryUnit;
      prefetch_l1(rotary.table.at<uint16_t>(0) + (start << rotary.float_table));
      prefetch_l1(indexer.weights.at<uint16_t>(token) + head);
    }
    find_factors();
    sync_cluster();
    rows.multiply([&](int of_token, int column) {
      return times_bf16(load(p.latent.at<uint16_t>(of_token) + column),
                        load(p.norm_weight + column));
    });
    rows.finish([&](int of_token, int row, float2 sums) {
      const float factor = memory.factors[of_token];
      memory.delivered.store_remote(&memory.queries[of_token][rank * Rows::kRows + row],
                                    pack(Bf16{}, sums.x * factor, sums.y * factor), 0);
    });
  }

  // The last warps go first, since the first ones have RoPE's table to look up.
  MLAFUSE_DEVICE void find_factors() const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int token = Rows::kWarps - 1 - warp; token < indexer.tokens; token += Rows::kWarps) {
      float squares = 0;
#pragma unroll 8
      for (int column = lane * kVector; column < p.width; column += kWarpSize * kVector) {
        squares += sum_of_squares(widen<Bf16>(load(p.latent.at<uint16_t>(token) + column)));
      }
      squares = reduce_lanes<kWarpSize>(squares, Sum{});
      if (!lane) memory.factors[token] = rsqrtf(fmaf(squares, reciprocal(p.width), p.epsilon));
    }
  }
};

// With one tile of tokens, a block fits an SM beside one of the q projection.
template <bool kFp8, int kTokenTiles>
__global__ void __maxnreg__(kTokenTiles == 1 ? 80 : kTokenTiles == 2 ? 128 : 224)
    index_projection_kernel(const __grid_constant__ IndexProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) IndexBlock<kFp8, kTokenTiles>{p}.run();
}

}  // namespace mlafuse
