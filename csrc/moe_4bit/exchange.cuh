// Adds up a unit's gate and up projection over a cluster's warps, in each of its blocks.
//
// For each unit the warps `publish`, meet at a barrier, `send`, and later all `wait`, after which
// their sums may be overwritten. Two inboxes suffice: no block is sent a unit until it has sent the
// one before, and so has read the last. A block waits for all that it is sent, so none is written
// to after it has ended.
#pragma once

#include "share.cuh"

namespace mlafuse::moe::four_bit {

class Exchange {
 public:
  static __host__ __device__ int bytes(int columns) {
    const int column_bytes = kConsumerWarps * sizeof(Part) + kInboxes * sizeof(Sent);
    return 2 * sizeof(Mbarrier) + columns * column_bytes;
  }

  // A cluster barrier must follow.
  MLAFUSE_DEVICE Exchange(uint8_t* memory, int columns)
      : received(reinterpret_cast<Mbarrier*>(memory)), columns(columns) {
    if (threadIdx.x < 2) received[threadIdx.x].init(kConsumerThreads);
  }

  template <int kBands>
  MLAFUSE_DEVICE void publish(const float (&sums)[kBands][4], int warp, int count) const {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      if (column_of(i) >= count) continue;
      part(warp, column_of(i)).sums[output_of(i / 4, i % 4)] = sums[i / 4][i % 4];
    }
  }

  // A thread takes four neighbouring outputs of one token, and expects the same from each block.
  template <bool kRouted>
  MLAFUSE_DEVICE void send(int count) {
    constexpr int kOutputs = kRouted ? 2 * kTileOutputs : kSharedBands * kBandOutputs;
    constexpr int kSummedWarps = kRouted ? kBoxSteps : kConsumerWarps;
    static_assert(kTileTokens * kOutputs <= 4 * kConsumerThreads);
    Mbarrier& barrier = received[++turn % 2];
    const int column = 4 * threadIdx.x / kOutputs, output = 4 * threadIdx.x % kOutputs;
    if (column >= count) return barrier.arrive();
    Quad sum{};
#pragma unroll
    for (int i = 0; i < kSummedWarps; ++i) {
      const float* sums = part(output / kTileOutputs * kSummedWarps + i, column).sums;
      const Quad terms = load_quad(sums + output % kTileOutputs);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum.value[j] += terms.value[j];
    }
    const auto bits = [&](int j) { return __float_as_uint(sum.value[j]); };
    float* to = sent(blockIdx.x % kClusterBlocks, column).sums + output;
#pragma unroll
    for (int receiver = 0; receiver < kClusterBlocks; ++receiver) {
      barrier.store_remote(to, uint4{bits(0), bits(1), bits(2), bits(3)}, receiver);
    }
    barrier.arrive_expect_tx(kClusterBlocks * sizeof sum);
  }

  MLAFUSE_DEVICE void wait() const { received[turn % 2].wait(turn / 2 % 2); }

  // After `wait`: silu(gate) x up. The comparisons keep NaN.
  template <bool kRouted>
  MLAFUSE_DEVICE float activation(int column, int index, float limit) const {
    const int of_up = index + (kRouted ? kTileOutputs : kSharedActivations);
    float gate = 0, up = 0;
#pragma unroll
    for (int sender = 0; sender < kClusterBlocks; ++sender) {
      gate += sent(sender, column).sums[index], up += sent(sender, column).sums[of_up];
    }
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(gate) * up;
  }

 private:
  // What a warp has of one token, padded against bank conflicts, and what a block has.
  struct Part { float sums[kTileOutputs + 4]; };
  struct Sent { float sums[2 * kTileOutputs]; };
  static constexpr int kInboxes = 2 * kClusterBlocks;

  Mbarrier* const received;
  const int columns;
  uint32_t turn = ~0u;  // of the last `send`

  MLAFUSE_DEVICE Part& part(int warp, int column) const {
    return reinterpret_cast<Part*>(received + 2)[warp * columns + column];
  }

  MLAFUSE_DEVICE Sent& sent(int sender, int column) const {
    Sent* inboxes = reinterpret_cast<Sent*>(&part(kConsumerWarps, 0));
    return inboxes[(turn % 2 * kClusterBlocks + sender) * columns + column];
  }
};

}  // namespace mlafuse::moe::four_bit
