// The second kernel: both projections of every routed expert, and the shared one's activations.
//
// The down projection of a unit's activations needs no other cluster's work, so one stream of
// weights runs through the whole kernel. Each unit leaves a term of each of its tokens' results.
#pragma once

#include "../sm90/clusters.cuh"
#include "consumer.cuh"
#include "producer.cuh"

namespace mlafuse::moe::four_bit {

template <class Model>
struct ExpertsMemory {
  SharedLayout layout;
  int stages, ring, activations, exchange, routing;

  __host__ __device__ ExpertsMemory(const Block& p, int stage_count)
      : stages(layout.take(stage_count * Stage<Model>::bytes(p.columns()))),
        ring(layout.take(sizeof(Ring))),
        activations(layout.take(2 * sizeof(Activations))),
        exchange(layout.take(Exchange::bytes(p.columns()))),
        routing(layout.take(Routing::bytes(p))) {}
};

// Has L2 fetch the block's part of a matrix of the shared expert. One warp calls this.
template <class Shared>
MLAFUSE_DEVICE void prefetch_shared(const Matrices& of, int rows, int inputs) {
  if (!of.weights.data) return;
#pragma unroll 1
  for (int row = threadIdx.x % kWarpSize * gridDim.x + blockIdx.x; row < rows;
       row += kWarpSize * gridDim.x) {
    Shared::prefetch(of, row, inputs);
  }
}

MLAFUSE_DEVICE void write_choices(const Params& params, const Routing& routing) {
  static_assert(kMax4BitMoeTokens * kMaxTopK <= kConsumerThreads);
  const Block& p = params.block;
  const int token = threadIdx.x / kMaxTopK, k = threadIdx.x % kMaxTopK;
  const int held = token < p.tokens ? routing.tokens[token].experts[k] : -1;
  const uint32_t visited = ballot(held >= 0) >> (threadIdx.x % kWarpSize - k);
  if (token >= p.tokens || k >= p.router.top_k) return;
  p.router.ids_out[token * p.router.top_k + k] = held < 0 ? repeated(held) : held;
  if (!k) params.visited[token] = visited;
}

template <class Model>
MLAFUSE_DEVICE void multiply_experts(const Streams& streams) {
  using Shared = typename Model::Shared;
  const Params& params = streams.params;
  const Block& p = params.block;
  const int warp = warp_index();
  const ExpertsMemory<Model> memory(p, streams.stages);
  const Routing routing(p, shared_memory() + memory.routing);
  Exchange exchange(shared_memory() + memory.exchange, p.columns());
  Ring& ring = *reinterpret_cast<Ring*>(shared_memory() + memory.ring);
  ring.init<kConsumerWarps>(warp);
  __syncthreads();
  cluster_arrive();
  // Memory has nothing else to do until the experts are chosen.
  if (warp == kConsumerWarps) {
    if (elect_one()) streams.gate_up.prefetch(), streams.down.prefetch();
    if (p.shared_visits() && elect_one()) streams.shared.prefetch();
    prefetch_shared<Shared>(p.shared.gate_up, 2 * p.width, p.hidden);
  }
  pdl_wait();
  pdl_launch_dependents();
  const int visits = routing.route<kConsumerWarps>(warp, [] {}, Model::chooser(params));
  const Share share{p, (visits - p.shared_visits()) * tiles_of(p)};
  const Stages<Model> stages(ring, streams.stages, p.columns());
  cluster_wait();
  if (warp == kConsumerWarps) {
    Producer<Model>{streams, routing, share, stages}.run();
    prefetch_shared<Shared>(p.shared.down, p.hidden, p.width);
  } else {
    if (blockIdx.x == gridDim.x - 1) write_choices(params, routing);
    auto* activations = reinterpret_cast<Activations*>(shared_memory() + memory.activations);
    Consumer<Model>{params, routing, share, stages, exchange, activations}.run();
  }
}

template <class Model>
__global__ void __maxnreg__(kExpertRegisters) experts_kernel(const __grid_constant__ Streams p) {
  if constexpr (MLAFUSE_FOR_SM90) multiply_experts<Model>(p);
}

}  // namespace mlafuse::moe::four_bit
