// The kernel. A cluster splits the hidden size, and takes a tile of tokens in each round.
#pragma once

#include "exchange.cuh"
#include "sinkhorn.cuh"
#include "tuning.cuh"

namespace mlafuse::hyper {

MLAFUSE_DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// What the two kinds of warp have in common. kWarps warps hold the streams, and one more is spare.
template <int kColumns>
struct Block {
  static constexpr int kWarps = kColumns / kWarpColumns, kThreads = (kWarps + 1) * kWarpSize;
  static_assert(kWarps >= kTileTokens && kColumns % kGroupColumns == 0);

  struct Memory {
    Weights<kColumns> weights;
    LogitExchange<kWarps> logits;
    NormExchange<kWarps> norm;
  };

  const HyperConnection& p;
  Memory& memory;
  const int blocks = p.hidden / kColumns, rank = blockIdx.x % blocks;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;

  // Each warp calls cluster_wait later, so that the weights are on their way in the meantime.
  MLAFUSE_DEVICE void start() const {
    if (threadIdx.x == 0) {
      memory.weights.init();
      memory.logits.received.init(1);
      memory.norm.received.init(1);
      fence_proxy_async();
    }
    sync();
    cluster_arrive();
  }

  // Every warp comes here twice for each tile.
  MLAFUSE_DEVICE void sync() const {
    sync_warp();
    sync_first_threads<kThreads>();
  }

  // The projection is of the normed streams, and the norm's factor is applied to its result.
  MLAFUSE_DEVICE float inverse_rms_of_streams(int token) const {
    const float squares = sum_blocks(memory.logits.squares, blocks, token);
    return rsqrtf(fmaf(squares, reciprocal(kStreams * p.hidden), p.rms_epsilon));
  }
};

// A warp that mixes, projects, collapses and norms its columns, which stay in its registers.
template <int kColumns, class Projection>
struct StreamWarp : Block<kColumns> {
  using Base = Block<kColumns>;
  using Base::p, Base::memory, Base::blocks, Base::rank, Base::warp, Base::lane;

  const int slot = lane / kQuadLanes, part = lane % kQuadLanes;  // `slot` is a token of the tile
  const int column = rank * kColumns + warp * kWarpColumns + part * kVector;

  struct Inputs {
    uint4 x, streams[kStreams];
    Quad post_mix, res_mix[kStreams];
  };

  MLAFUSE_DEVICE void run() const {
    // The sublayer's weights may have pushed the residual out of L2. These are only hints.
    Tile tile(p, blocks, 0);
    prefetch(tile);
    prefetch_l2(p.norm_weight + column);
    cluster_wait();
    if (!p.settled) pdl_wait();
    Projection::prepare(memory.weights);
    pdl_wait();
    if (p.overlap_next) pdl_launch_dependents();

    for (int round = 0;; ++round) {
      const Tile next(p, blocks, round + 1);
      const bool is_last = !Projection::kLoops || next.count <= 0;
      uint4 streams[kStreams];
      mix_and_project(read(tile), tile, streams);
      Base::sync();
      if (warp < tile.count) memory.logits.send(blocks, rank, warp);
      // These arrive during the exchange. Any earlier, there would be no registers for them.
      const uint4 norm_weight = load(p.norm_weight + column);
      const float scale = p.scale[0], base = p.base[part];
      if (!is_last) prefetch(next);

      memory.logits.received.wait(round % 2);
      const float projected = memory.logits.total_of_pre(blocks, slot, part);
      const float logit = fmaf(projected * Base::inverse_rms_of_streams(slot), scale, base);
      const Floats weighted = collapse(streams, sigmoid(logit) + p.mix_epsilon, norm_weight);
      Base::sync();
      if (warp < tile.count) memory.norm.send(blocks, rank, warp);
      const float largest = memory.norm.largest_of_group(warp, slot);

      memory.norm.received.wait(round % 2);
      const float squares = sum_blocks(memory.norm.squares, blocks, slot);
      const float inverse_rms = rsqrtf(fmaf(squares, reciprocal(p.hidden), p.norm_epsilon));
      if (is_last) pdl_launch_dependents();
      if (slot < tile.count) write(tile.first + slot, weighted, largest, inverse_rms);
      if (is_last) return;
      tile = next;
    }
  }

  // Lanes without a token get zeros. Nothing that they compute is sent or stored.
  MLAFUSE_DEVICE Inputs read(Tile tile) const {
    Inputs inputs{};
    if (slot < tile.count) {
      const int token = tile.first + slot;
      inputs.x = load(p.x.template at<uint16_t>(token) + column);
      inputs.post_mix = load_quad(p.post_mix.template at<float>(token));
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        inputs.streams[i] = load(p.residual.template at<uint16_t>(token, i) + column);
        inputs.res_mix[i] = load_quad(p.res_mix.template at<float>(token, i));
      }
    }
    return inputs;
  }

  // Lane i of a quad asks for the quad's columns of stream i.
  MLAFUSE_DEVICE void prefetch(Tile tile) const {
    if (slot >= tile.count) return;
    const int token = tile.first + slot, first = column - part * kVector;
    prefetch_l2(p.residual.template at<uint16_t>(token, part) + first);
    prefetch_l2(p.residual.template at<uint16_t>(token, part) + first + kWarpColumns / 2);
    prefetch_l2(p.x.template at<uint16_t>(token) + column);
    if (warp == 0) prefetch_l2(p.res_mix.template at<float>(token, part));
    if (warp == 1) prefetch_l2(p.post_mix.template at<float>(token));
  }

  // Stores the new streams, and leaves them in `rounded`. A thread writes only what it has itself
  // read, so the new residual may be the old one.
  MLAFUSE_DEVICE void mix_and_project(const Inputs& inputs, Tile tile,
                                      uint4 (&rounded)[kStreams]) const {
    Floats mixed[kStreams];
#pragma unroll
    for (int to = 0; to < kStreams; ++to) {
      mixed[to] = times(widen<Bf16>(inputs.x), inputs.post_mix.value[to]);
    }
#pragma unroll
    for (int from = 0; from < kStreams; ++from) {
      const Floats old = widen<Bf16>(inputs.streams[from]);
#pragma unroll
      for (int to = 0; to < kStreams; ++to) add(mixed[to], old, inputs.res_mix[from].value[to]);
    }
#pragma unroll
    for (int i = 0; i < kStreams; ++i) rounded[i] = narrow<Bf16>(mixed[i]);
    if (slot < tile.count) {
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        store(p.next_residual.template at<uint16_t>(tile.first + slot, i) + column, rounded[i]);
      }
    }
    Projection projection;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      projection.add(memory.weights, i, mixed[i], rounded[i], tile.count);
    }
    memory.logits.put(warp, projection.products(), projection.squares);
  }

  // The collapsed row times the norm's weight. Lane i of a quad has the pre mix of stream i.
  MLAFUSE_DEVICE Floats collapse(const uint4 (&streams)[kStreams], float pre_mix,
                                 uint4 norm_weight) const {
    Floats row{};
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      add(row, widen<Bf16>(streams[i]), shuffle(pre_mix, slot * kQuadLanes + i));
    }
    const float squares = sum_of_squares(row);
    const Floats weight = widen<Bf16>(norm_weight);
#pragma unroll
    for (int i = 0; i < kVector; ++i) row[i] *= weight[i];
    memory.norm.put(warp, slot, squares, largest_magnitude(row));
    return row;
  }

  MLAFUSE_DEVICE void write(int token, const Floats& weighted, float largest,
                            float inverse_rms) const {
    const uint4 normed = narrow<Bf16>(times(weighted, inverse_rms));
    store(p.normed.template at<uint16_t>(token) + column, normed);
    if (!p.quantised.data) return;
    Quantiser quantiser = p.quantiser;
    quantiser.fp8.fnuz = false;  // which drops the encoder for other GPUs' FP8
    // Rounding is monotonic, so this is the largest magnitude of the group as it is stored.
    const float magnitude = unpack(Bf16{}, pack(Bf16{}, largest * inverse_rms, 0)).x;
    const Scale scale = quantiser.scale_for(magnitude);
    const uint2 codes = quantiser.encode(widen<Bf16>(normed), scale);
    store(p.quantised.template at<uint8_t>(token) + column, codes);
    if (column % kGroupColumns) return;
    const int group = column / kGroupColumns;
    if (p.packed_scales) {
      int32_t* word = p.scales.template at<int32_t>(token, group / 4);
      reinterpret_cast<uint8_t*>(word)[group % 4] = __float_as_uint(scale.value) >> 23;
    } else {
      *p.scales.template at<float>(token, group) = scale.value;
    }
  }

  static MLAFUSE_DEVICE void add(Floats& sum, const Floats& x, float factor) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum[i] = fmaf(x[i], factor, sum[i]);
  }
};

// The warp that fetches the weights, and makes the next mixes of the token that its block owns.
template <int kColumns>
struct SpareWarp : Block<kColumns> {
  using Base = Block<kColumns>;
  using Base::p, Base::memory, Base::blocks, Base::rank, Base::lane;

  // The first half of the warp has the residual mix's logits, and the second the post mix's.
  const bool has_res = lane < kStreams * kStreams;
  const int index = has_res ? kFirstRes + lane : kFirstPost + lane % kStreams;

  MLAFUSE_DEVICE void run() const {
    if (!p.settled) {
      if (elect_one()) memory.weights.prefetch(p, rank);
      pdl_wait();
    }
    const float scale = p.scale[has_res ? 2 : 1], base = p.base[index];
    sync_warp();
    if (elect_one()) memory.weights.fetch(p, rank);
    cluster_wait();
    pdl_wait();

    for (int round = 0;; ++round) {
      const Tile tile(p, blocks, round);
      if (tile.count <= 0) return;
      Base::sync();
      // Only past that barrier is the last tile's phase of both mbarriers known to be complete.
      if (lane == 0) {
        memory.logits.expect(blocks, rank, tile.count);
        memory.norm.expect(blocks, tile.count);
      }
      if (rank >= tile.count) {
        Base::sync();
        continue;
      }
      const int token = tile.first + rank;
      memory.logits.received.wait(round % 2);
      const float projected = memory.logits.total_of_owned(blocks, index);
      const float logit = fmaf(projected * Base::inverse_rms_of_streams(rank), scale, base);
      Sinkhorn sinkhorn;
      sinkhorn.start(logit, p.mix_epsilon);
      const int early = min(p.iterations - 1, int(kIterationsBeforeBarrier));
      sinkhorn.iterate(early);
      const float post_mix = sigmoid(logit) * p.post_multiplier;
      if (lane / kStreams == kStreams) {
        p.next_post_mix.template at<float>(token)[lane % kStreams] = post_mix;
      }
      Base::sync();
      sinkhorn.iterate(p.iterations - 1 - early);
      if (lane == 0) sinkhorn.write(p.next_res_mix, token);
    }
  }
};

template <int kColumns, class Projection>
__global__ void __maxnreg__(kRegisters) boundary_kernel(const __grid_constant__ HyperConnection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Common = Block<kColumns>;
    const Common block{p, *reinterpret_cast<typename Common::Memory*>(shared_memory())};
    block.start();
    if (block.warp == Common::kWarps) SpareWarp<kColumns>{block}.run();
    else StreamWarp<kColumns, Projection>{block}.run();
  }
}

}  // namespace mlafuse::hyper
