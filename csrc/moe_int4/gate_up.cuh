// The second kernel: silu(gate) x up x gain, for every visit.
//
// A unit is 64 of a visit's activations, as no fewer lie together. One token has too few units for
// a block each, so the 32 warps of a cluster split a unit's groups. The shared expert comes first,
// in units of 8, while the router still runs.
#pragma once

#include "tiles.cuh"

namespace mlafuse::moe::int4 {

constexpr int kClusterBlocks = 4, kClusterWarps = kClusterBlocks * kWarps;
constexpr int kMaxWarpGroups = 7;  // of a unit, which bounds the hidden size
constexpr int kSharedOutputs = 8, kGateUpStages = 4;

struct GateUpMemory {
  static constexpr int kPitch = 2 * kTileOutputs + 4;  // floats a column, against bank conflicts
  static constexpr int kOwnOutputs = kTileOutputs / kClusterBlocks;  // that a block activates

  int stage_bytes, inbox_floats;
  SharedLayout layout;
  int rings, sums, inboxes, barriers, routing;

  __host__ __device__ explicit GateUpMemory(const Block& p)
      : stage_bytes(2 * sizeof(Weights) + Inputs::bytes(p.columns())),
        inbox_floats(kClusterBlocks * p.columns() * 2 * kOwnOutputs),
        rings(layout.take(kWarps * kGateUpStages * stage_bytes)),
        sums(layout.take(kWarps * p.columns() * kPitch * sizeof(float))),
        inboxes(layout.take(2 * inbox_floats * sizeof(float))),
        barriers(layout.take(2 * sizeof(Mbarrier))),
        routing(layout.take(Routing::bytes(p))) {}
};

struct GateUpBlock {
  using Memory = GateUpMemory;

  const Block& p;
  const Memory memory{p};
  const Routing routing{p, shared_memory() + memory.routing};
  Mbarrier* const received = reinterpret_cast<Mbarrier*>(shared_memory() + memory.barriers);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int rank = blockIdx.x % kClusterBlocks, cluster = blockIdx.x / kClusterBlocks;
  const int clusters = gridDim.x / kClusterBlocks, groups = p.hidden / (kClusterWarps * kGroup);
  uint32_t finished = 0;  // units so far

  MLAFUSE_DEVICE void run() {
    if (threadIdx.x < 2) received[threadIdx.x].init(1);
    __syncthreads();
    sync_cluster();
    const int units_a_visit = p.width / kSharedOutputs;
#pragma unroll 1
    for (int unit = cluster; unit < p.shared_visits() * units_a_visit; unit += clusters) {
      multiply_shared(unit / units_a_visit, unit % units_a_visit * kSharedOutputs);
    }
    pdl_wait();
    pdl_launch_dependents();
    stream((routing.route(warp, [] {}) - p.shared_visits()) * (p.width / kTileOutputs));
  }

 private:
  // A place in the sequence of the warp's groups.
  struct Cursor {
    int unit, step = 0, stage = 0;
  };

  MLAFUSE_DEVICE int group_of(int step) const { return step * kClusterWarps + rank * kWarps + warp; }

  MLAFUSE_DEVICE int visit_of(int unit) const {
    return p.shared_visits() + unit / (p.width / kTileOutputs);
  }

  MLAFUSE_DEVICE int output_of_unit(int unit) const {
    return unit % (p.width / kTileOutputs) * kTileOutputs;
  }

  // [2, outputs]: the gate's, and then the up projection's
  MLAFUSE_DEVICE float* partial_sums(int of_warp, int column) const {
    float* sums = reinterpret_cast<float*>(shared_memory() + memory.sums);
    return sums + (of_warp * p.columns() + column) * Memory::kPitch;
  }

  MLAFUSE_DEVICE void multiply_shared(int index, int first_output) {
    const Visit visit = routing.visits[index];
    const View& weights = p.shared.gate_up.weights;
    const uint16_t* gate = weights.at<uint16_t>(0, first_output + lane / 4);
    const uint16_t* token = p.x.at<uint16_t>(visit.token(min(lane / 4, visit.count - 1)));
    uint4 gates[kMaxWarpGroups], ups[kMaxWarpGroups], x[kMaxWarpGroups];
#pragma unroll
    for (int step = 0; step < kMaxWarpGroups; ++step) {
      const int input = group_of(min(step, groups - 1)) * kGroup + lane % 4 * kVector;
      gates[step] = load(gate + input), ups[step] = load(gate + p.width * weights.inner + input);
      x[step] = load(token + input);
    }
    float sums[4]{};
#pragma unroll
    for (int step = 0; step < kMaxWarpGroups; ++step) {
      if (step < groups) add_plain_product(sums, gates[step], ups[step], x[step]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column_of(i) < visit.count) partial_sums(warp, column_of(i))[output_of(0, i)] = sums[i];
    }
    finish<kSharedOutputs>(index, first_output);
  }

  MLAFUSE_DEVICE Weights* weights_at(int stage) const {
    const int offset = (warp * kGateUpStages + stage) * memory.stage_bytes;
    return reinterpret_cast<Weights*>(shared_memory() + memory.rings + offset);
  }

  MLAFUSE_DEVICE Inputs inputs_at(int stage) const {
    return {reinterpret_cast<uint4*>(weights_at(stage) + 2), p.columns()};
  }

  // Starts the next group's copies as one commit, which is empty past the last unit.
  MLAFUSE_DEVICE void fetch(Cursor& next, int units) const {
    if (next.unit < units) {
      const Visit visit = routing.visits[visit_of(next.unit)];
      const int group = group_of(next.step), output = output_of_unit(next.unit);
      weights_at(next.stage)[0].fetch(p.routed.gate_up, visit.expert, group, output);
      weights_at(next.stage)[1].fetch(p.routed.gate_up, visit.expert, group, p.width + output);
      const uint16_t* token = p.x.at<uint16_t>(visit.token(lane % kTileTokens));
      inputs_at(next.stage).fetch(token + group * kGroup, visit.count);
      next.stage = (next.stage + 1) % kGateUpStages;
      if (++next.step == groups) next.step = 0, next.unit += clusters;
    }
    cp_async_commit();
  }

  MLAFUSE_DEVICE void stream(int units) {
    Cursor next{cluster};
#pragma unroll 1
    for (int i = 0; i < kGateUpStages - 1; ++i) fetch(next, units);
#pragma unroll 1
    for (int unit = cluster, stage = 0; unit < units; unit += clusters) {
      const int count = routing.visits[visit_of(unit)].count;
      Sums sums[2]{};
#pragma unroll 1
      for (int step = 0; step < groups; ++step, stage = (stage + 1) % kGateUpStages) {
        cp_async_wait<kGateUpStages - 2>();
        sync_warp();  // This stage has arrived in every lane, and every lane has left the last.
        fetch(next, units);
        const Operand operand(inputs_at(stage).read(count));
        operand.add_product(sums[0], weights_at(stage)[0]);
        operand.add_product(sums[1], weights_at(stage)[1]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kWords * 4; ++i) {
        const int half = i / 16, word = i / 4 % kWords, place = output_of(word, i % 4);
        if (column_of(i) < count) {
          partial_sums(warp, column_of(i))[half * kTileOutputs + place] = sums[half][word][i % 4];
        }
      }
      finish<kTileOutputs>(visit_of(unit), output_of_unit(unit));
    }
  }

  // Adds the warps' sums, and sends each to the block that activates its output. Two inboxes
  // suffice: no block is sent a unit until it has sent the one before, and so has read the last.
  template <int kOutputs>
  MLAFUSE_DEVICE void finish(int index, int first_output) {
    constexpr int kOwn = kOutputs / kClusterBlocks;
    const Visit visit = routing.visits[index];
    Mbarrier& barrier = received[finished % 2];
    float* inbox = reinterpret_cast<float*>(shared_memory() + memory.inboxes) +
                   finished % 2 * memory.inbox_floats;
    const auto letter = [&](int sender, int column, int half) {
      return inbox + ((sender * p.columns() + column) * 2 + half) * kOwn;
    };
    if (threadIdx.x == 0) barrier.arrive_expect_tx(visit.count * 2 * kOutputs * sizeof(float));
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < visit.count * 2 * kOutputs; i += kThreads) {
      const int column = i / (2 * kOutputs), half = i / kOutputs % 2, output = i % kOutputs;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partial_sums(w, column)[half * kOutputs + output];
      barrier.store_remote(letter(rank, column, half) + output % kOwn, __float_as_uint(sum),
                           output / kOwn);
    }
    barrier.wait(finished++ / 2 % 2);
    if (const int column = threadIdx.x / kOwn, own = threadIdx.x % kOwn; column < visit.count) {
      float gate = 0, up = 0;
#pragma unroll
      for (int sender = 0; sender < kClusterBlocks; ++sender) {
        gate += letter(sender, column, 0)[own], up += letter(sender, column, 1)[own];
      }
      const bool routed = kOutputs == kTileOutputs;
      const float gain = routed ? routing.gain(visit.token(column), visit.expert) : 1.0f;
      activations_of(p, index, column)[first_output + rank * kOwn + own] =
          pack(Bf16{}, gate * sigmoid(gate) * up * gain, 0);
    }
    __syncthreads();  // before the warps' sums are overwritten
  }
};

__global__ void __maxnreg__(kGateUpRegisters) gate_up_kernel(const __grid_constant__ Block p) {
  if constexpr (MLAFUSE_FOR_SM90) GateUpBlock{p}.run();
}

}  // namespace mlafuse::moe::int4
