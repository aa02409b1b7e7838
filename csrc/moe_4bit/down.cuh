// The third kernel: the down projections, summed over each token's experts.
//
// A block owns 32 or 64 outputs. Each of its warps takes an equal run of the routed visits' steps,
// and a share of the shared expert's groups. Each has sums of its own, so their order is fixed.
#pragma once

#include "../moe/routing.cuh"
#include "tiles.cuh"
#include "tuning.cuh"

namespace mlafuse::moe::four_bit {

template <class Weights>
struct DownMemory {
  static constexpr int kOutputs = Weights::kBands * kBandOutputs, kStages = down_stages(kOutputs);
  static constexpr int kPitch = kOutputs + 4;  // floats a token, against bank conflicts

  SharedLayout layout;
  int rings, sums, routing;

  __host__ __device__ explicit DownMemory(const Block& p)
      : rings(layout.take(Ring<Weights, kStages>::bytes(p.columns()))),
        sums(layout.take(kWarps * p.tokens * kPitch * sizeof(float))),
        routing(layout.take(Routing::bytes(p))) {}
};

template <class Model, class Weights>
struct DownBlock {
  using Shared = typename Model::Shared;
  using Memory = DownMemory<Weights>;
  using Sums = float[Weights::kBands][4];
  static constexpr int kOutputs = Memory::kOutputs, kStages = Memory::kStages;

  const Params& params;
  const Block& p = params.block;
  const Memory memory{p};
  const Routing routing{p, shared_memory() + memory.routing};
  float* const totals = reinterpret_cast<float*>(shared_memory() + memory.sums);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const Ring<Weights, kStages> ring{shared_memory() + memory.rings, warp, p.columns()};
  const int first_output = blockIdx.x * kOutputs, steps = p.width / kStepInputs;

  // The router has finished before this kernel starts, so only the activations need the wait. The
  // weights that are asked for before it join the first commit.
  MLAFUSE_DEVICE void run() const {
    for (int i = threadIdx.x; i < kWarps * p.tokens * Memory::kPitch; i += kThreads) totals[i] = 0;
    if (const int row = lane * kWarps + warp; p.shared_visits() && row < kOutputs) {
      Shared::prefetch(p.shared.down, first_output + row, p.width);
    }
    __syncthreads();
    Cursor own = start(routing.route(warp, [] {}, Model::chooser(params)));
    Cursor weights = own, inputs = own;
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch_weights(weights);
    pdl_wait();
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch_inputs(inputs), cp_async_commit();
#pragma unroll 1
    for (int visit = 0; visit < p.shared_visits(); ++visit) multiply_shared(visit);
#pragma unroll 1
    while (own.left) {
      const Visit visit = routing.visits[own.visit];
      const Tile tile{visit.expert, first_output};
      Sums sums{};
#pragma unroll 1
      for (bool last = false; !last; advance(own)) {
        ring.wait();
        fetch_weights(weights), fetch_inputs(inputs), cp_async_commit();
        ring.weights(own.stage).add_product(sums, ring.inputs(own.stage, visit.count), tile);
        last = ends_visit(own);
        if (last) ring.weights(own.stage).apply_factors(sums, params.down_factors, tile);
      }
      add(sums, visit);
    }
    pdl_launch_dependents();
    __syncthreads();
    write_results();
  }

 private:
  // A place in the warp's run of steps, with how many are `left`.
  struct Cursor {
    int visit, step, left, stage;
  };

  MLAFUSE_DEVICE Cursor start(int visits) const {
    const int all = (visits - p.shared_visits()) * steps, first = all * warp / kWarps;
    return {p.shared_visits() + first / steps, first % steps, all * (warp + 1) / kWarps - first, 0};
  }

  // Whether this is the last step of its visit that the warp takes.
  MLAFUSE_DEVICE bool ends_visit(const Cursor& at) const {
    return at.step == steps - 1 || at.left == 1;
  }

  MLAFUSE_DEVICE void advance(Cursor& at) const {
    at.stage = ring.following(at.stage), --at.left;
    if (++at.step == steps) at.step = 0, ++at.visit;
  }

  MLAFUSE_DEVICE void fetch_weights(Cursor& next) const {
    if (!next.left) return;
    const Tile tile{routing.visits[next.visit].expert, first_output};
    ring.weights(next.stage).fetch(p.routed.down, tile, next.step);
    if (ends_visit(next)) ring.weights(next.stage).fetch_factors(params.down_factors, tile);
    advance(next);
  }

  MLAFUSE_DEVICE void fetch_inputs(Cursor& next) const {
    if (!next.left) return;
    const uint16_t* column = activations_of(p, next.visit, lane % kTileTokens);
    const int count = routing.visits[next.visit].count;
    ring.inputs(next.stage, count).fetch(column + next.step * kStepInputs);
    advance(next);
  }

  MLAFUSE_DEVICE void multiply_shared(int index) const {
    const Visit visit = routing.visits[index];
    const uint16_t* token = activations_of(p, index, min(lane / 4, visit.count - 1));
    Sums sums{};
#pragma unroll 1
    for (int first = warp * kGroup; first < p.width; first += kWarps * kGroup) {
      const int input = first + lane % 4 * kVector;
      const uint4 x = load(token + input);
      Shared weights[Weights::kBands];
#pragma unroll
      for (int band = 0; band < Weights::kBands; ++band) {
        const int row = first_output + output_of(band, 0);
        weights[band] = Shared::read(p.shared.down, row, row + kBandOutputs / 2, input);
      }
#pragma unroll
      for (int band = 0; band < Weights::kBands; ++band) weights[band].add_product(sums[band], x);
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
      for (int band = 0; band < Weights::kBands; ++band) own[output_of(band, i)] += sums[band][i];
    }
  }

  MLAFUSE_DEVICE void write_results() const {
    static_assert(kOutputs / 2 >= kMaxTopK);
    if (2 * lane >= kOutputs) return;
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
        const int held = routing.tokens[token].experts[lane];
        p.router.ids_out[token * p.router.top_k + lane] = held < 0 ? repeated(held) : held;
      }
    }
  }
};

template <class Model, class Weights>
__global__ void __maxnreg__(kDownRegisters) down_kernel(const __grid_constant__ Params p) {
  if constexpr (MLAFUSE_FOR_SM90) DownBlock<Model, Weights>{p}.run();
}

}  // namespace mlafuse::moe::four_bit
