// What the kernels of an MoE block with 4-bit experts are given.
#pragma once

#include "../moe/arguments.cuh"

namespace mlafuse::moe::four_bit {

// A second scale, over those of the groups.
struct Factors {
  View values;  // float32 [experts], or bfloat16 [experts, outputs] if `by_output`
  int32_t by_output;
};

// Where the table is present, a token's id names its experts.
struct ExpertsById {
  View table;  // int32 [vocabulary, top_k]
  Indices token_ids;
  int32_t vocabulary;
};

struct Params {
  Block block;
  Factors gate_up_factors, down_factors;
  ExpertsById by_id;
  float limit;  // on the gate from above, and on the up projection from both sides
};

// How the routing holds a choice that repeats an earlier one: below -1, where no visit is made for
// it. The function is its own inverse, and leaves -1, which is no choice, as it is.
MLAFUSE_DEVICE int repeated(int expert) { return -2 - expert; }

// The activations are [visits, columns, width].
MLAFUSE_DEVICE uint16_t* activations_of(const Block& p, int visit, int column) {
  return p.activations + (visit * p.columns() + column) * p.width;
}

}  // namespace mlafuse::moe::four_bit
