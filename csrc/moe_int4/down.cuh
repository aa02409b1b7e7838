// The third kernel: the down projections, summed over each token's experts.
//
// A block owns 64 outputs. Its warps take the routed visits in turn, and split the shared expert's
// groups. Each has sums of its own, so their order is fixed.
#pragma once

#include "tiles.cuh"

namespace mlafuse::moe::int4 {

// On a rank of eight, one token's weights all arrive while the gate-up kernel runs.
constexpr int kDownStages = 9, kDownRegisters = 96;

struct DownMemory {
  static constexpr int kPitch = kTileOutputs + 4;  // floats a token, against bank conflicts

  int stage_bytes;
  SharedLayout layout;
  int rings, sums, routing;

  __host__ __device__ explicit DownMemory(const Block& p)
      : stage_bytes(sizeof(Weights) + Inputs::bytes(p.columns())),
        rings(layout.take(kWarps * kDownStages * stage_bytes)),
        sums(layout.take(kWarps * p.tokens * kPitch * sizeof(float))),
        routing(layout.take(Routing::bytes(p))) {}
};

struct DownBlock {
  using Memory = DownMemory;

  const Block& p;
  const Memory memory{p};
  const Routing routing{p, shared_memory() + memory.routing};
  float* const totals = reinterpret_cast<float*>(shared_memory() + memory.sums);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int first_output = blockIdx.x * kTileOutputs, groups = p.width / kGroup;

  // The router has finished before this kernel starts, so only the activations need the wait.
  MLAFUSE_DEVICE void run() const {
    for (int i = threadIdx.x; i < kWarps * p.tokens * Memory::kPitch; i += kThreads) totals[i] = 0;
    if (p.shared_visits() && threadIdx.x < kTileOutputs) {
      tma_prefetch(p.shared.down.weights.at<uint16_t>(0, first_output + threadIdx.x), 2 * p.width);
    }
    __syncthreads();
    const int visits = routing.route(warp, [] {});
    Cursor weights{p.shared_visits() + warp}, inputs = weights;
#pragma unroll 1
    for (int i = 0; i < kDownStages - 1; ++i) fetch_weights(weights, visits);
    pdl_wait();
#pragma unroll 1
    for (int i = 0; i < kDownStages - 1; ++i) fetch_inputs(inputs, visits), cp_async_commit();
#pragma unroll 1
    for (int visit = 0; visit < p.shared_visits(); ++visit) multiply_shared(visit);
#pragma unroll 1
    for (int visit = p.shared_visits() + warp, stage = 0; visit < visits; visit += kWarps) {
      Sums sums{};
#pragma unroll 1
      for (int group = 0; group < groups; ++group, stage = following(stage)) {
        cp_async_wait<kDownStages - 2>();
        sync_warp();  // This stage has arrived in every lane, and every lane has left the last.
        fetch_weights(weights, visits), fetch_inputs(inputs, visits), cp_async_commit();
        const Operand operand(inputs_at(stage).read(routing.visits[visit].count));
        operand.add_product(sums, *weights_at(stage));
      }
      add(sums, routing.visits[visit]);
    }
    pdl_launch_dependents();
    __syncthreads();
    write_results();
  }

 private:
  // A place in the sequence of the warp's groups.
  struct Cursor {
    int visit, group = 0, stage = 0;
  };

  static MLAFUSE_DEVICE int following(int stage) { return stage + 1 < kDownStages ? stage + 1 : 0; }

  MLAFUSE_DEVICE void advance(Cursor& next) const {
    next.stage = following(next.stage);
    if (++next.group == groups) next.group = 0, next.visit += kWarps;
  }

  MLAFUSE_DEVICE Weights* weights_at(int stage) const {
    const int offset = (warp * kDownStages + stage) * memory.stage_bytes;
    return reinterpret_cast<Weights*>(shared_memory() + memory.rings + offset);
  }

  MLAFUSE_DEVICE Inputs inputs_at(int stage) const {
    return {reinterpret_cast<uint4*>(weights_at(stage) + 1), p.columns()};
  }

  MLAFUSE_DEVICE void fetch_weights(Cursor& next, int visits) const {
    if (next.visit >= visits) return;
    const int expert = routing.visits[next.visit].expert;
    weights_at(next.stage)->fetch(p.routed.down, expert, next.group, first_output);
    advance(next);
  }

  MLAFUSE_DEVICE void fetch_inputs(Cursor& next, int visits) const {
    if (next.visit >= visits) return;
    const uint16_t* column = activations_of(p, next.visit, lane % kTileTokens);
    inputs_at(next.stage).fetch(column + next.group * kGroup, routing.visits[next.visit].count);
    advance(next);
  }

  MLAFUSE_DEVICE void multiply_shared(int index) const {
    const Visit visit = routing.visits[index];
    const View& weights = p.shared.down.weights;
    Sums sums{};
#pragma unroll 1
    for (int group = warp; group < groups; group += kWarps) {
      const int input = group * kGroup + lane % 4 * kVector;
      const uint4 x = load(activations_of(p, index, min(lane / 4, visit.count - 1)) + input);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const uint16_t* upper = weights.at<uint16_t>(0, first_output + output_of(word, 0)) + input;
        add_plain_product(sums[word], load(upper), load(upper + 8 * weights.inner), x);
      }
    }
    add(sums, visit);
  }

  MLAFUSE_DEVICE void add(const Sums& sums, const Visit& visit) const {
    sync_warp();  // In the last visit another lane may have had this lane's token.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column_of(i) >= visit.count) continue;
      float* own = totals + (warp * p.tokens + visit.token(column_of(i))) * Memory::kPitch;
#pragma unroll
      for (int word = 0; word < kWords; ++word) own[output_of(word, i)] += sums[word][i];
    }
  }

  MLAFUSE_DEVICE void write_results() const {
#pragma unroll 1
    for (int token = warp; token < p.tokens; token += kWarps) {
      float2 sum{};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float* terms = totals + (w * p.tokens + token) * Memory::kPitch + 2 * lane;
        sum.x += terms[0], sum.y += terms[1];
      }
      const uint32_t pair = routing.is_padding(token) ? 0 : pack(Bf16{}, sum.x, sum.y);
      store(p.out.at<uint16_t>(token) + first_output + 2 * lane, pair);
      if (!blockIdx.x && lane < p.router.top_k) {
        p.router.ids_out[token * p.router.top_k + lane] = routing.tokens[token].experts[lane];
      }
    }
  }
};

__global__ void __maxnreg__(kDownRegisters) down_kernel(const __grid_constant__ Block p) {
  if constexpr (MLAFUSE_FOR_SM90) DownBlock{p}.run();
}

}  // namespace mlafuse::moe::int4
