// What the MoE block's three kernels are given.
#pragma once

#include "../common/shapes.cuh"
#include "../common/vector.cuh"
#include "../sm90/primitives.cuh"
#include "tuning.cuh"

namespace mlafuse::moe {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;  // of the gate-up and the down kernel
constexpr int kTileTokens = 8;                            // of one tensor-core instruction
constexpr int kRouterSplits = 4;  // A logit is the sum of this many parts of the hidden size.
constexpr int kBankPadding = 64;  // bytes that put two rows of 64 in different banks

// One matrix of weights for each expert, with its scales.
struct Matrices {
  View weights, scales;  // [experts, rows, bytes]; [experts, blocks of rows, groups]
  int64_t group_stride;  // of the scales
};

// The gate's rows come before the up projection's.
struct Experts {
  Matrices gate_up, down;
};

struct Router {
  View weights;
  const float* bias;
  const uint8_t* is_padding;   // for each token, or null
  const int32_t* real_tokens;  // Later tokens are padding. May be null.
  int32_t* ids_out;            // [tokens, top_k]
  float* logits;               // scratch: [tokens, kRouterSplits, experts]
  int32_t experts, top_k, groups, top_groups, renormalise, round_logits;
  float scale;
};

// A dense MLP has only the shared expert, and a router of no experts.
struct Block {
  View x, out;
  Router router;
  Experts routed, shared;
  uint16_t* activations;  // scratch: [visits, slices, min(tokens, kTileTokens), padded slice]
  int32_t tokens, hidden, width, multiprocessors;
  int32_t slice_width;  // The down kernel takes this much of an expert's width in a step.

  __host__ __device__ int columns() const { return tokens < kTileTokens ? tokens : kTileTokens; }

  __host__ __device__ int shared_visits() const {
    return shared.down.weights.data ? (tokens + kTileTokens - 1) / kTileTokens : 0;
  }

  __host__ __device__ int max_visits() const { return shared_visits() + tokens * router.top_k; }

  // A step's activations lie as in shared memory, where they are padded against bank conflicts.
  MLAFUSE_DEVICE uint16_t* activations_of(int step, int column = 0) const {
    return activations + (step * columns() + column) * (slice_width + kVector);
  }
};

MLAFUSE_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

}  // namespace mlafuse::moe
