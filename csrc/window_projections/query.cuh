// Everything after the latents. A block multiplies 64 rows of a `wq_b`, so a cluster takes one of
// attention's heads or four of the indexer's, and a head's last block has just its RoPE part. The
// blocks of a head exchange one number a token: squares for its norm, or the largest magnitude for
// its quantiser. A last cluster stores the keys.
#pragma once

#include "key.cuh"
#include "warp_product.cuh"

namespace mlafuse::window_projections {

constexpr int kFlashWidth = 1024, kProWidth = 1536;  // the q latents of V4-Flash and V4-Pro
constexpr int kQueryRows = kRopeWidth, kCluster = kV4Width / kQueryRows;

__host__ __device__ inline int attention_blocks(const WindowQuery& p) {
  return p.wq_b.matrix.rows / kQueryRows;
}

__host__ __device__ inline int query_blocks(const WindowQuery& p) {
  return attention_blocks(p) + p.indexing.wq_b.matrix.rows / kQueryRows;
}

template <int kWidth, int kTiles>
struct QueryBlock {
  // The warps split the rows in halves. Each half also squares every other tile of the latent.
  static constexpr int kSplits = kWarps / 2, kWarpRows = kQueryRows / 2;
  static constexpr int kSquaredTiles = (kTiles + 1) / 2;
  static constexpr int kTokens = kTiles * kTileTokens;
  static constexpr int kLanes = kQueryRows / kVector;  // that finish a token, a vector each
  static constexpr int kIndexBlocks = kIndexWidth / kQueryRows;
  static_assert(kLanes == kCluster && kTokens * kLanes <= kThreads);

  using Rows = WarpProduct<true, kWarpRows / kTileRows, kTiles, kSplits, 1, kQueryAhead>;
  static constexpr int kSteps = kWidth / (kSplits * Rows::kColumns), kPitch = kWidth + kRowPadding;
  static_assert(kSteps * kSplits * Rows::kColumns == kWidth && kSteps <= kWarpSize);

  struct Memory {
    union alignas(128) {
      uint8_t rows[kQueryRows][kPitch];
      PartialSums<kSplits, kQueryRows, kTiles> sums;
    };
    alignas(16) uint16_t norm_weight[kWidth];
    float squares[kSplits][kTokens];  // of the q latent
    float received[kTokens][kCluster];
    Mbarrier staged, delivered;
  };

  const WindowQuery& p;
  Memory& memory = *reinterpret_cast<Memory*>(shared_memory());
  const int warp = warp_index();
  const bool of_index = int(blockIdx.x) >= attention_blocks(p);
  const ScaledWeights& weights = of_index ? p.indexing.wq_b : p.wq_b;
  const int first_row = (blockIdx.x - (of_index ? attention_blocks(p) : 0)) * kQueryRows;
  const int peers = of_index ? kIndexBlocks : kCluster;  // the head's blocks, this one included
  const int place = blockIdx.x & (peers - 1);            // among those
  const bool rotates = place == peers - 1;
  // Lanes that are not `inside` repeat the last token, to take part in shuffles, and write nothing.
  const bool inside = int(threadIdx.x / kLanes) < p.tokens;
  const int token = min(int(threadIdx.x / kLanes), p.tokens - 1), part = threadIdx.x % kLanes;

  MLAFUSE_DEVICE void run() const {
    if (threadIdx.x == 0) memory.staged.init(kQueryRows + 1);
    if (threadIdx.x == kWarpSize) {
      memory.delivered.init(1);
      memory.delivered.arrive_expect_tx(p.tokens * peers * sizeof(float));
    }
    __syncthreads();
    sync_cluster();
    stage();
    multiply();
    // The first warp always stays, so the block outlives what its peers write to it.
    if (warp * kWarpSize / kLanes >= p.tokens) return;
    if (of_index) {
      finish_index_head(projected());
    } else {
      finish_attention_head(projected());
    }
  }

 private:
  MLAFUSE_DEVICE RotaryPairs pairs() const { return {p.rotary, token, part * kVector}; }

  MLAFUSE_DEVICE const uint16_t* index_weight() const {
    return p.indexing.weights.at<uint16_t>(token) + first_row / kIndexWidth;
  }

  MLAFUSE_DEVICE void stage() const {
    // The warps take turns, since a warp issues its lanes' bulk copies one by one.
    const int row = threadIdx.x % kWarpSize * kWarps + warp;
    const bool copies = row <= kQueryRows;  // The norm's weight counts as one more row.
    const void* from = p.q_norm;
    void* to = memory.norm_weight;
    int bytes = sizeof memory.norm_weight;
    if (row < kQueryRows) {
      from = weights.matrix.weights.template at<uint8_t>(first_row + row);
      to = memory.rows[row], bytes = kWidth;
    }
    if (rotates) prefetch_l2(p.rotary.positions.address(token));
    if (!p.settled) {
      if (copies) tma_prefetch(from, bytes);
      pdl_wait();
    }
    if (copies) {
      memory.staged.arrive_expect_tx(bytes);
      memory.staged.tma_stream(to, from, bytes);
    }
  }

  // A tile of tokens times its transpose has their sums of squares on the diagonal.
  static MLAFUSE_DEVICE void add_squares(float (&sums)[4], uint4 x) {
    mma(Bf16{}, sums, uint4{x.x, 0, x.y, 0}, uint2{x.x, x.y});
    mma(Bf16{}, sums, uint4{x.z, 0, x.w, 0}, uint2{x.z, x.w});
  }

  // The input is the latent times the norm's weight. The norm's factor is left for the sums.
  MLAFUSE_DEVICE void multiply() const {
    const int split = warp % kSplits, half = warp / kSplits;
    Rows rows{p.latents, p.tokens, split, kSteps, 0};
    rows.start(weights, first_row);
    if (p.overlap_next) pdl_launch_dependents();
    rows.prefetch();
    if (of_index) prefetch_l1(index_weight());
    if (rotates) pairs().prefetch();
    memory.staged.wait(0);
    float squares[kSquaredTiles][4]{};
    rows.run([&](int step, auto& input) {
#pragma unroll
      for (int v = 0; v < Rows::kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kSquaredTiles; ++i) {
          const uint4 even = input[2 * i][v], odd = input[(2 * i + 1) % kTiles][v];
          add_squares(squares[i], half ? odd : even);
        }
        const uint4 weight = rows.vector_of(memory.norm_weight, step, v);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) input[t][v] = times_bf16(input[t][v], weight);
      }
      rows.add(step, input, memory.rows[half * kWarpRows] + rows.first_column(step), kPitch);
    });
#pragma unroll
    for (int i = 0; i < kSquaredTiles; ++i) {
      if (half >= kTiles || rows.part != rows.quad / 2) break;
      const float diagonal = rows.quad % 2 ? squares[i][1] : squares[i][0];
      memory.squares[split][(2 * i + half) * kTileTokens + rows.quad] = diagonal;
    }
    __syncthreads();
    rows.write(memory.sums, half * kWarpRows);
    __syncthreads();
  }

  // The lane's vector of the token's head.
  MLAFUSE_DEVICE Floats projected() const {
    float squares = 0;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) squares += memory.squares[split][token];
    const Quad low = memory.sums.total(token, part * kVector);
    const Quad high = memory.sums.total(token, part * kVector + 4);
    Floats x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = low.value[i], x[4 + i] = high.value[i];
    return times(x, rsqrtf(fmaf(squares, 1.0f / kWidth, p.epsilon)));
  }

  // Combines a number, which is not negative, over the token's lanes and sends it to the peers.
  template <class Combine>
  MLAFUSE_DEVICE void send(float number, Combine combine) const {
    number = reduce_lanes<kLanes>(number, combine);
    if (!inside || part >= peers) return;
    const int peer = blockIdx.x % kCluster - place + part;
    memory.delivered.store_remote(&memory.received[token][place], __float_as_uint(number), peer);
  }

  // The whole head's number, which has the same bits in all its blocks.
  template <class Combine>
  MLAFUSE_DEVICE float receive(Combine combine) const {
    memory.delivered.wait(0);
    return reduce_lanes<kLanes>(part < peers ? memory.received[token][part] : 0, combine);
  }

  // The norm only scales a head, so RoPE and the padding heads need not wait for it.
  MLAFUSE_DEVICE void finish_attention_head(Floats x) const {
    send(sum_of_squares(x), Sum{});
    const int head = first_row / kV4Width, heads = attention_blocks(p) / kCluster;
    const int column = place * kQueryRows + part * kVector;
    if (rotates) x = pairs().rotate(x);
#pragma unroll 1
    for (int padding = head + heads; inside && padding < p.padded_heads; padding += heads) {
      store(p.query.at<uint16_t>(token, padding) + column, uint4{});
    }
    const float factor = rsqrtf(fmaf(receive(Sum{}), 1.0f / kV4Width, p.epsilon));
    if (inside) store(p.query.at<uint16_t>(token, head) + column, narrow<Bf16>(times(x, factor)));
  }

  // As in vLLM, the head is rounded before RoPE and after it, and its scale goes into its weight.
  MLAFUSE_DEVICE void finish_index_head(Floats x) const {
    const IndexQuery& index = p.indexing;
    const float weight = unpack(Bf16{}, *index_weight()).x;
    x = widen<Bf16>(narrow<Bf16>(x));
    if (rotates) x = widen<Bf16>(narrow<Bf16>(pairs().rotate(x)));
    send(largest_magnitude(x), Max{});
    const Quantiser quantiser = for_e4m3fn(index.quantiser);
    const Scale scale = quantiser.scale_for(receive(Max{}));
    if (!inside) return;
    const int head = first_row / kIndexWidth, column = place * kQueryRows + part * kVector;
    store(index.query_out.at<uint8_t>(token, head) + column, quantiser.encode(x, scale));
    if (column) return;
    index.weights_out.at<float>(token)[head] =
        weight * scale.value * index.softmax_scale * index.head_scale;
  }
};

template <int kWidth, int kTiles>
__global__ void __maxnreg__((kQueryRegisters<kWidth, kTiles>))
    query_kernel(const __grid_constant__ WindowQuery p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    if (int(blockIdx.x) < query_blocks(p)) return QueryBlock<kWidth, kTiles>{p}.run();
    static_assert(kMaxTokens <= kWarps * kCluster);
    const int token = warp_index() * kCluster + blockIdx.x % kCluster;
    if (token < p.cache.slots.length) store_key(p, token);
  }
}

template <int kWidth, int kTiles>
const char* launch_query_blocks(const WindowQuery& p, const Stream& stream) {
  const int blocks = query_blocks(p) + (p.cache.slots.length ? kCluster : 0);
  const int bytes = sizeof(typename QueryBlock<kWidth, kTiles>::Memory);
  const LaunchShape shape{blocks, kThreads, bytes, kCluster};
  return launch_max_shared(query_kernel<kWidth, kTiles>, shape, stream, p);
}

template <int kTiles>
const char* launch_query(const WindowQuery& p, const Stream& stream) {
  if (p.q_width() == kFlashWidth) return launch_query_blocks<kFlashWidth, kTiles>(p, stream);
  if (p.q_width() == kProWidth) return launch_query_blocks<kProWidth, kTiles>(p, stream);
  return "there is no kernel for this shape";
}

}  // namespace mlafuse::window_projections
