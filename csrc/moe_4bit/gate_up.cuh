// The second kernel: silu(gate) x up x gain, for every visit.
//
// A unit is 64 of a visit's activations, as no fewer lie together. One token has too few units for
// a block each, so a cluster splits a unit's inputs: its even warps take the gate, and its odd ones
// the up projection. The shared expert comes first, in units of 8, while the router still runs.
#pragma once

#include "../moe/routing.cuh"
#include "tiles.cuh"
#include "tuning.cuh"

namespace mlafuse::moe::four_bit {

// The inputs that a cluster takes when each of its warps makes a step, or takes a shared group.
constexpr int kClusterInputs = kClusterBlocks * kWarps * kGroup;
constexpr int kMaxUnitSteps = 7;  // which bounds the hidden size
constexpr int kSharedOutputs = 8;

template <class Weights>
struct GateUpMemory {
  static constexpr int kPitch = kTileOutputs + 4;  // floats a column, against bank conflicts

  int inbox_floats;
  SharedLayout layout;
  int rings, sums, inboxes, barriers, routing;

  __host__ __device__ explicit GateUpMemory(const Block& p)
      : inbox_floats(p.columns() * 2 * kTileOutputs),
        rings(layout.take(Ring<Weights, kGateUpStages>::bytes(p.columns()))),
        sums(layout.take(kWarps * p.columns() * kPitch * sizeof(float))),
        inboxes(layout.take(2 * inbox_floats * sizeof(float))),
        barriers(layout.take(2 * sizeof(Mbarrier))),
        routing(layout.take(Routing::bytes(p))) {}
};

template <class Model>
struct GateUpBlock {
  using Weights = typename Model::Weights;
  using Shared = typename Model::Shared;
  using Memory = GateUpMemory<Weights>;

  const Params& params;
  const Block& p = params.block;
  const Memory memory{p};
  const Routing routing{p, shared_memory() + memory.routing};
  Mbarrier* const received = reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const Ring<Weights, kGateUpStages> ring{shared_memory() + memory.rings, warp, p.columns()};
  const int rank = blockIdx.x % kClusterBlocks, cluster = blockIdx.x / kClusterBlocks;
  const int clusters = gridDim.x / kClusterBlocks, steps = p.hidden / kClusterInputs;
  const int cluster_warp = rank * kWarps + warp;
  uint32_t finished = 0;  // units so far

  MLAFUSE_DEVICE void run() {
    if (threadIdx.x < 2) received[threadIdx.x].init(1);
    if (p.shared_visits()) prefetch_shared();
    __syncthreads();
    sync_cluster();
    const int units_a_visit = p.width / kSharedOutputs;
#pragma unroll 1
    for (int unit = cluster; unit < p.shared_visits() * units_a_visit; unit += clusters) {
      multiply_shared(unit / units_a_visit, unit % units_a_visit * kSharedOutputs);
    }
    pdl_wait();
    pdl_launch_dependents();
    stream(routing.route(warp, [] {}, Model::chooser(params)));
  }

 private:
  // A place in the sequence of the warp's steps.
  struct Cursor {
    int unit, visit, first_output;
    int step, stage;
  };

  MLAFUSE_DEVICE Cursor start_of(uint32_t unit, int stage) const {
    const uint32_t units_a_visit = p.width / kTileOutputs;
    const int routed_visit = unit / units_a_visit, tile = unit % units_a_visit;
    return {int(unit), p.shared_visits() + routed_visit, tile * kTileOutputs, 0, stage};
  }

  MLAFUSE_DEVICE Tile tile_of(const Cursor& at) const {
    return {routing.visits[at.visit].expert, warp % 2 * p.width + at.first_output};
  }

  MLAFUSE_DEVICE float* partial_sums(int of_warp, int column) const {
    float* sums = reinterpret_cast<float*>(shared_memory() + memory.sums);
    return sums + (of_warp * p.columns() + column) * Memory::kPitch;
  }

  template <int kBands>
  MLAFUSE_DEVICE void publish(const float (&sums)[kBands][4], int count) const {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      if (column_of(i) >= count) continue;
      partial_sums(warp, column_of(i))[output_of(i / 4, i % 4)] = sums[i / 4][i % 4];
    }
  }

  // A cluster may have several units, of which each would wait for memory in turn.
  MLAFUSE_DEVICE void prefetch_shared() const {
#pragma unroll 1
    for (int row = blockIdx.x * kWarps + warp; row < 2 * p.width; row += gridDim.x * kWarps) {
      if (elect_one()) Shared::prefetch(p.shared.gate_up, row, p.hidden);
    }
  }

  // The band's upper rows are the gate's, and its lower ones the up projection's.
  MLAFUSE_DEVICE void multiply_shared(int index, int first_output) {
    const Visit visit = routing.visits[index];
    const uint16_t* token = p.x.at<uint16_t>(visit.token(min(lane / 4, visit.count - 1)));
    const int row = first_output + lane / 4;
    Shared weights[kMaxUnitSteps];
    uint4 x[kMaxUnitSteps];
#pragma unroll
    for (int step = 0; step < kMaxUnitSteps; ++step) {
      const int input =
          min(step, steps - 1) * kClusterInputs + cluster_warp * kGroup + lane % 4 * kVector;
      weights[step] = Shared::read(p.shared.gate_up, row, p.width + row, input);
      x[step] = load(token + input);
    }
    float sums[1][4]{};
#pragma unroll
    for (int step = 0; step < kMaxUnitSteps; ++step) {
      if (step < steps) weights[step].add_product(sums[0], x[step]);
    }
    publish(sums, visit.count);
    finish<false>(index, first_output);
  }

  // Starts the next step's copies as one commit, which is empty past the last visit.
  MLAFUSE_DEVICE void fetch(Cursor& next, int visits) const {
    if (next.visit < visits) {
      const Visit visit = routing.visits[next.visit];
      const int step_of_row = next.step * (kClusterInputs / kStepInputs) + cluster_warp / 2;
      const uint16_t* token = p.x.at<uint16_t>(visit.token(lane % kTileTokens));
      Weights& weights = ring.weights(next.stage);
      weights.fetch(p.routed.gate_up, tile_of(next), step_of_row);
      ring.inputs(next.stage, visit.count).fetch(token + step_of_row * kStepInputs);
      next.stage = ring.following(next.stage);
      if (++next.step == steps) {
        weights.fetch_factors(params.gate_up_factors, tile_of(next));
        next = start_of(next.unit + clusters, next.stage);
      }
    }
    cp_async_commit();
  }

  MLAFUSE_DEVICE void stream(int visits) {
    Cursor own = start_of(cluster, 0), next = own;
#pragma unroll 1
    for (int i = 0; i < kGateUpStages - 1; ++i) fetch(next, visits);
#pragma unroll 1
    for (; own.visit < visits; own = start_of(own.unit + clusters, own.stage)) {
      const int count = routing.visits[own.visit].count;
      const Tile tile = tile_of(own);
      float sums[kTileBands][4]{};
#pragma unroll 1
      for (; own.step < steps; ++own.step, own.stage = ring.following(own.stage)) {
        ring.wait();
        fetch(next, visits);
        const Weights& weights = ring.weights(own.stage);
        weights.add_product(sums, ring.inputs(own.stage, count), tile);
        if (own.step == steps - 1) weights.apply_factors(sums, params.gate_up_factors, tile);
      }
      publish(sums, count);
      finish<true>(own.visit, own.first_output);
    }
  }

  // The block's part of one output of the gate, which is half 0, or of the up projection.
  template <bool kRouted>
  MLAFUSE_DEVICE float block_sum(int column, int half, int output) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < (kRouted ? kWarps / 2 : kWarps); ++i) {
      sum += kRouted ? partial_sums(2 * i + half, column)[output]
                     : partial_sums(i, column)[half * kSharedOutputs + output];
    }
    return sum;
  }

  // The comparisons keep NaN.
  MLAFUSE_DEVICE float swiglu(float gate, float up) const {
    const float limit = params.limit;
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(gate) * up;
  }

  // Adds the warps' sums, and sends each to the block that activates its output. Two inboxes
  // suffice: no block is sent a unit until it has sent the one before, and so has read the last.
  // A block waits for all that it is sent, so none is written to after it has ended.
  template <bool kRouted>
  MLAFUSE_DEVICE void finish(int index, int first_output) {
    constexpr int kOutputs = kRouted ? kTileOutputs : kSharedOutputs;
    constexpr int kOwn = kOutputs / kClusterBlocks;
    const Visit visit = routing.visits[index];
    Mbarrier& barrier = received[finished % 2];
    float* inbox = reinterpret_cast<float*>(shared_memory() + memory.inboxes) +
                   finished % 2 * memory.inbox_floats;
    const auto sent = [&](int sender, int column, int half) {
      return inbox + ((sender * p.columns() + column) * 2 + half) * kOwn;
    };
    if (threadIdx.x == 0) barrier.arrive_expect_tx(visit.count * 2 * kOutputs * sizeof(float));
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < visit.count * 2 * kOutputs; i += kThreads) {
      const int column = i / (2 * kOutputs), half = i / kOutputs % 2, output = i % kOutputs;
      const uint32_t sum = __float_as_uint(block_sum<kRouted>(column, half, output));
      barrier.store_remote(sent(rank, column, half) + output % kOwn, sum, output / kOwn);
    }
    barrier.wait(finished++ / 2 % 2);
    if (const int column = threadIdx.x / kOwn, own = threadIdx.x % kOwn; column < visit.count) {
      float gate = 0, up = 0;
#pragma unroll
      for (int sender = 0; sender < kClusterBlocks; ++sender) {
        gate += sent(sender, column, 0)[own], up += sent(sender, column, 1)[own];
      }
      const float gain = kRouted ? routing.gain(visit.token(column), visit.expert) : 1.0f;
      activations_of(p, index, column)[first_output + rank * kOwn + own] =
          pack(Bf16{}, swiglu(gate, up) * gain, 0);
    }
    __syncthreads();  // before the warps' sums are overwritten
  }
};

template <class Model>
__global__ void __maxnreg__(kGateUpRegisters) gate_up_kernel(const __grid_constant__ Params p) {
  if constexpr (MLAFUSE_FOR_SM90) GateUpBlock<Model>{p}.run();
}

}  // namespace mlafuse::moe::four_bit
