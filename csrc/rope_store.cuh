// Everything between the projections and attention in one launch. Blocks take one of three
// independent roles. A call that only stores goes to a kernel of its own.
#pragma once

#include "entry.cuh"
#include "keys.cuh"
#include "queries.cuh"
#include "store_kv.cuh"

namespace mlafuse {

struct RopeStore {
  Keys keys;
  Queries queries;
  Rotary rotary;
  int32_t tokens, fp16;
};

struct RopeStoreGrid {
  RopeStore params;
  uint32_t first_key_block, first_rotary_block;  // the absorbed query's blocks come first
};

constexpr int kRopeThreads = 128;
constexpr int kRopeTeams = kRopeThreads / kTeam;

template <class T, bool kMultiplies, bool kByColumn = false>
__global__ void __launch_bounds__(kRopeThreads) rope_store_kernel(const RopeStoreGrid grid) {
  const RopeStore& p = grid.params;
  const uint32_t team = threadIdx.x / kTeam, lane = threadIdx.x % kTeam;
  await_previous_kernel();
  if (blockIdx.x >= grid.first_rotary_block) {
    const uint32_t index = (blockIdx.x - grid.first_rotary_block) * kRopeThreads + threadIdx.x;
    rotate_query<T>(p.queries, p.rotary, p.tokens, index);
  } else if (blockIdx.x >= grid.first_key_block) {
    const int64_t token = (blockIdx.x - grid.first_key_block) * kRopeTeams + team;
    if (token < p.tokens) write_key<T>(p.keys, p.rotary, token, lane);
  } else if constexpr (kMultiplies) {
    Absorb(p.queries, blockIdx.x * kRopeTeams + team, lane).run<T, kByColumn>(p.queries);
  } else {
    copy_absorbed<T>(p.queries, blockIdx.x * kRopeThreads + threadIdx.x);
  }
}

template <class T>
const char* launch_rope_store(const RopeStore& p, const Queue& queue) {
  const Queries& q = p.queries;
  const Keys& k = p.keys;
  if (!(q.heads.data || k.weight || p.rotary.table.data || k.latent_out.data || k.rope_out.data)) {
    return store_kv<T>({k.latent, k.rope, k.cache, k.width, p.rotary.width}, queue);
  }
  auto kernel = rope_store_kernel<T, false>;
  int64_t absorb_threads = 0;
  if (q.absorbed.data) {
    absorb_threads = int64_t(q.decodes) * q.count * (q.latent / kVector);
  } else if (q.up.data) {
    if constexpr (kHasMma) {
      kernel = q.by_column ? rope_store_kernel<T, true, true> : rope_store_kernel<T, true>;
      absorb_threads =
          ceil_div(q.decodes, Absorb::kTokens) * q.count * (q.latent / Absorb::kColumns) * kTeam;
    } else {
      return "this build cannot multiply by W_UK";
    }
  }
  const int64_t rotary_threads = int64_t(p.tokens) * q.count * (p.rotary.width / kRotaryUnit);
  RopeStoreGrid grid{p, uint32_t(ceil_div(absorb_threads, kRopeThreads)), 0};
  grid.first_rotary_block = grid.first_key_block + ceil_div(p.tokens, kRopeTeams);
  const dim3 blocks(grid.first_rotary_block + ceil_div(rotary_threads, kRopeThreads));
  return launch(kernel, blocks, kRopeThreads, queue, grid);
}

inline const char* rope_store(const RopeStore& p, const Queue& queue) {
  if (p.tokens == 0) return nullptr;
  return (p.fp16 ? launch_rope_store<Fp16> : launch_rope_store<Bf16>)(p, queue);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(rope_store, mlafuse::RopeStore, mlafuse::rope_store)
