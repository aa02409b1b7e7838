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

// Whose layout the routed experts are in. INT4 ones are in Marlin's.
enum class Packing : int32_t { kMarlin, kHumming, kFlashInfer };

struct Params {
  Block block;
  Factors gate_up_factors, down_factors;
  ExpertsById by_id;
  float* terms;      // scratch: [tokens, top_k, tiles of the width, hidden], which add up to `out`
  uint8_t* visited;  // scratch: for each token, a bit for each choice that has terms
  float limit;       // on the gate from above, and on the up projection from both sides
  Packing packing;

  MLAFUSE_DEVICE const Factors& factors(bool of_down) const {
    return of_down ? down_factors : gate_up_factors;
  }
};

// How the routing holds a choice that repeats an earlier one: below -1, where no visit is made for
// it. The function is its own inverse, and leaves -1, which is no choice, as it is.
MLAFUSE_DEVICE int repeated(int expert) { return -2 - expert; }

}  // namespace mlafuse::moe::four_bit
