// Everything between the projections and attention in one launch. Blocks take one of three
// independent roles. A call that only stores goes to a kernel of its own.

#include "../common/entry.cuh"
#include "../common/keys.cuh"
#include "absorb.cuh"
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
  int32_t run;                                   // tokens that one of them multiplies
};

constexpr int kRopeThreads = kAbsorbThreads;
constexpr int kRopeTeams = kRopeThreads / kTeam;

// For the blocks after the absorbed query's.
template <class T, int kHeads>
MLAFUSE_DEVICE void rotate_or_store(const RopeStoreGrid& grid) {
  const RopeStore& p = grid.params;
  if (blockIdx.x >= grid.first_rotary_block) {
    const uint32_t index = (blockIdx.x - grid.first_rotary_block) * kRopeThreads + threadIdx.x;
    rotate_query<T, kHeads>(p.queries, p.rotary, p.tokens, index);
  } else {
    const int64_t token = (blockIdx.x - grid.first_key_block) * kRopeTeams + threadIdx.x / kTeam;
    if (token < p.tokens) write_key<T>(p.keys, p.rotary, token, threadIdx.x % kTeam);
  }
}

// The product with W_UK, if there is one, has been made already.
template <class T, int kHeads>
__global__ void __launch_bounds__(kRopeThreads) rope_store_kernel(const RopeStoreGrid grid) {
  await_previous_kernel();
  if (blockIdx.x >= grid.first_key_block) return rotate_or_store<T, kHeads>(grid);
  copy_absorbed<T>(grid.params.queries, blockIdx.x * kRopeThreads + threadIdx.x);
}

// With half the tiles, twice the blocks fit a multiprocessor.
template <class T, bool kByColumn, int kChunks, int kTiles>
__global__ void __launch_bounds__(kRopeThreads, 8 / kTiles)
    rope_store_kernel_absorbing(const RopeStoreGrid grid) {
  await_previous_kernel();
  if (blockIdx.x >= grid.first_key_block) return rotate_or_store<T, 1>(grid);
  Absorb<T, kByColumn, kChunks, kTiles>(grid.params.queries, grid.run).run();
}

// Splits the tokens so that the product's blocks fill an H100 once, and returns their kernel.
template <class T, bool kByColumn>
auto plan_product(RopeStoreGrid& grid) {
  const Queries& q = grid.params.queries;
  const bool wide = q.nope > 4 * kAbsorbChunk;
  const int64_t parts = q.count * ceil_div(q.latent, kAbsorbThreads), room = wide ? 256 : 512;
  const int64_t runs = parts < room ? room / parts : 1;
  grid.run = ceil_div(q.decodes, runs * kAbsorbRound) * kAbsorbRound;
  grid.first_key_block = parts * ceil_div(q.decodes, grid.run);
  return wide                          ? rope_store_kernel_absorbing<T, kByColumn, 6, 4>
         : grid.first_key_block <= 128 ? rope_store_kernel_absorbing<T, kByColumn, 4, 4>
                                       : rope_store_kernel_absorbing<T, kByColumn, 4, 2>;
}

template <class T>
const char* launch_rope_store(const RopeStore& p, const Queue& queue) {
  const Queries& q = p.queries;
  const Keys& k = p.keys;
  if (!(q.heads.data || k.weight || p.rotary.table.data || k.latent_out.data || k.rope_out.data)) {
    return store_kv<T>({k.latent, k.rope, k.cache, k.width, p.rotary.width}, queue);
  }
  // Where memory is the limit, a thread keeps two heads' loads in flight.
  const int heads = !q.up.data && int64_t(p.tokens) * q.count >= 1 << 17 ? 2 : 1;
  auto kernel = heads == 1 ? rope_store_kernel<T, 1> : rope_store_kernel<T, 2>;
  RopeStoreGrid grid{p};
  if (q.absorbed.data) {
    const int64_t vectors = int64_t(q.decodes) * q.count * (q.latent / kVector);
    grid.first_key_block = ceil_div(vectors, kRopeThreads);
  } else if (q.up.data) {
    if constexpr (kHasMma) {
      kernel = q.by_column ? plan_product<T, true>(grid) : plan_product<T, false>(grid);
    } else {
      return "this build cannot multiply by W_UK";
    }
  }
  const int64_t units = p.tokens * ceil_div(q.count, heads) * (p.rotary.width / kRotaryUnit);
  grid.first_rotary_block = grid.first_key_block + ceil_div(p.tokens, kRopeTeams);
  const dim3 blocks(grid.first_rotary_block + ceil_div(units, kRopeThreads));
  return launch(kernel, blocks, kRopeThreads, queue, grid);
}

inline const char* rope_store(const RopeStore& p, const Queue& queue) {
  if (p.tokens == 0) return nullptr;
  return (p.fp16 ? launch_rope_store<Fp16> : launch_rope_store<Bf16>)(p, queue);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(rope_store, mlafuse::RopeStore, mlafuse::rope_store)
