// Combines the blocks' partial results inside their cluster, and adds the sink.
//
// Every block sends slice i of its sums to block i % blocks, and its softmaxes to all. So a block
// receives eight slices in a cluster of any size. It adds them in the order of their senders.
#pragma once

#include "attend.cuh"

namespace mlafuse::window {

// A piece is four sums of one head from each lane of a warp: those of two steps.
constexpr int kTilePieces = kSliceSteps;

template <int kTiles>
struct Inbox {
  static constexpr int kPieces = kTiles * kTilePieces;

  Quad sums[kWarps][kPieces][kWarpSize];
};

template <int kTiles>
struct Softmaxes {
  // The largest score and the total weight. The other two floats only fill a remote store.
  Quad of_block[kMaxClusterBlocks][kTiles * kTileHeads];
  Mbarrier delivered;  // counts these and the inbox
};

template <int kTiles>
class Combiner {
 public:
  MLAFUSE_DEVICE Combiner(const Attention& p, Inbox<kTiles>& inbox, Softmaxes<kTiles>& softmaxes,
                          int rank, int first_head)
      : p(p),
        inbox(inbox),
        softmaxes(softmaxes),
        rank(rank),
        first_head(first_head),
        sink(p.sinks[min(first_head + own_head(), p.heads - 1)]) {}

  // A cluster barrier must follow.
  MLAFUSE_DEVICE void init() const {
    if (!threadIdx.x) softmaxes.delivered.init(1);
  }

  MLAFUSE_DEVICE void send(const Attender<kTiles>& own) const {
    const int expected = sizeof inbox + blocks * sizeof softmaxes.of_block[0];
    if (!threadIdx.x) softmaxes.delivered.arrive_expect_tx(expected);
    const int receiver = warp & (blocks - 1);
    const auto bits = [&](float sum) { return __float_as_uint(sum * own.sum_factor()); };
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int t = i / kTilePieces, step = i % kTilePieces / 2 * 2, odd = i % 2;
      const float(&a)[4] = own.sums[step][t], (&b)[4] = own.sums[step + 1][t];
      const uint4 sums{bits(a[odd]), bits(a[odd + 2]), bits(b[odd]), bits(b[odd + 2])};
      softmaxes.delivered.store_remote(&inbox.sums[warp - receiver + rank][i][lane], sums,
                                       receiver);
    }
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const float total = reduce_lanes<kWarpSize>(own.total[t], Sum{});
      const uint4 softmax{__float_as_uint(own.largest[t]), __float_as_uint(total), 0, 0};
      Quad* to = &softmaxes.of_block[rank][t * kTileHeads + warp];
      if (lane < blocks) softmaxes.delivered.store_remote(to, softmax, lane);
    }
  }

  // Every thread waits, so the block outlives all stores to its shared memory.
  MLAFUSE_DEVICE void receive(int token) const {
    softmaxes.delivered.wait(0);
    const int head = first_head + own_head();
    if (head >= p.heads) return;
    float weights[kMaxClusterBlocks];
    const float factor = weigh_blocks(weights);
    uint16_t* out = p.out.at<uint16_t>(token, head);
#pragma unroll 1
    for (int first = warp / kPieces * blocks; first < kWarps; first += kWarps / kPieces * blocks) {
      Quad sums{};
#pragma unroll
      for (int peer = 0; peer < kMaxClusterBlocks; ++peer) {
        // Past the last block the weight is zero.
        const Quad terms = inbox.sums[first + min(peer, blocks - 1)][piece][lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums.value[i] = fmaf(terms.value[i], weights[peer], sums.value[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int step = piece % kTilePieces / 2 * 2 + i / 2;
        const int column = Attender<kTiles>::column_of(first + rank, step, lane / 4, i % 2);
        out[column] = pack(Bf16{}, sums.value[i] * factor, 0);
      }
    }
  }

 private:
  static constexpr int kPieces = Inbox<kTiles>::kPieces;
  static_assert(kWarps % kPieces == 0);

  const Attention& p;
  Inbox<kTiles>& inbox;
  Softmaxes<kTiles>& softmaxes;
  const int rank, first_head, blocks = p.split.blocks;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int piece = warp % kPieces;  // that the warp receives, of any slice
  const float sink;

  MLAFUSE_DEVICE int own_head() const {
    return piece / kTilePieces * kTileHeads + lane % 4 * 2 + piece % 2;
  }

  // What each block's sums count for. Returns the factor that normalises them together.
  MLAFUSE_DEVICE float weigh_blocks(float (&weights)[kMaxClusterBlocks]) const {
    float2 parts[kMaxClusterBlocks];
    float largest = kNoScore, total = 0;
#pragma unroll
    for (int peer = 0; peer < kMaxClusterBlocks; ++peer) {
      const float* softmax = softmaxes.of_block[min(peer, blocks - 1)][own_head()].value;
      parts[peer] = *reinterpret_cast<const float2*>(softmax);
      largest = fmaxf(largest, parts[peer].x);
    }
#pragma unroll
    for (int peer = 0; peer < kMaxClusterBlocks; ++peer) {
      weights[peer] = peer < blocks ? fast_exp2(parts[peer].x - largest) : 0;
      total = fmaf(parts[peer].y, weights[peer], total);
    }
    // A sink far above every score makes the total infinite, and so the factor zero.
    return total == 0 ? 0 : fast_reciprocal(total + fast_exp2(sink * kLog2E - largest));
  }
};

}  // namespace mlafuse::window
