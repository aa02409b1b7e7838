// Everything between the projections and attention in one launch. A block absorbs queries, writes
// keys or rotates queries. A call that only stores goes to store_kv_kernel instead.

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
constexpr int kRopeWarps = kRopeThreads / kWarpSize;
// From this many tokens x heads memory is the limit, so a thread keeps two heads' loads in flight.
constexpr int kLargeRopeHeads = 1 << 17;
// W_UK's rows are held as kNarrowChunks chunks where that is enough, else as kWideChunks.
constexpr int kNarrowChunks = 4, kWideChunks = 6;
// The blocks of the product that fill an H100 once. With half the tiles, twice as many fit an SM,
// so a narrow product does that once it has more than about a block for each SM.
constexpr int kNarrowBlocks = 512, kWideBlocks = 256, kFullTileBlocks = 128;

// For the blocks after the absorbed query's.
template <class T, int kHeads>
MLAFUSE_DEVICE void rotate_or_store(const RopeStoreGrid& grid) {
  const RopeStore& p = grid.params;
  if (blockIdx.x >= grid.first_rotary_block) {
    const uint32_t index = (blockIdx.x - grid.first_rotary_block) * kRopeThreads + threadIdx.x;
    rotate_query<T, kHeads>(p.queries, p.rotary, p.tokens, index);
  } else {
    const uint32_t block = blockIdx.x - grid.first_key_block;
    const int64_t token = block * kRopeWarps + threadIdx.x / kWarpSize;
    if (token < p.tokens) write_key<T>(p.keys, p.rotary, token, threadIdx.x % kWarpSize);
  }
}

// The product with W_UK, if there is one, has already been made by a GEMM.
template <class T, int kHeads>
__global__ void __launch_bounds__(kRopeThreads) rope_store_kernel(const RopeStoreGrid grid) {
  pdl_wait();
  if (blockIdx.x >= grid.first_key_block) return rotate_or_store<T, kHeads>(grid);
  copy_absorbed<T>(grid.params.queries, blockIdx.x * kRopeThreads + threadIdx.x);
}

template <class T, bool kByColumn, int kChunks, int kTiles>
__global__ void __launch_bounds__(kRopeThreads, 8 / kTiles)
    rope_store_kernel_absorbing(const RopeStoreGrid grid) {
  pdl_wait();
  if (blockIdx.x >= grid.first_key_block) return rotate_or_store<T, 1>(grid);
  Absorb<T, kByColumn, kChunks, kTiles>(grid.params.queries, grid.run).run();
}

// Splits the tokens so that the product's blocks fill an H100 once, and returns their kernel.
template <class T, bool kByColumn>
auto plan_product(RopeStoreGrid& grid) {
  const Queries& q = grid.params.queries;
  const bool wide = q.nope > kNarrowChunks * kAbsorbChunk;
  const int64_t parts = q.heads * ceil_div(q.latent, kAbsorbThreads);
  const int64_t room = wide ? kWideBlocks : kNarrowBlocks;
  const int64_t runs = parts < room ? room / parts : 1;
  grid.run = ceil_div(q.decodes, runs * kAbsorbRound) * kAbsorbRound;
  grid.first_key_block = parts * ceil_div(q.decodes, grid.run);
  if (wide) return rope_store_kernel_absorbing<T, kByColumn, kWideChunks, 4>;
  return grid.first_key_block <= kFullTileBlocks
             ? rope_store_kernel_absorbing<T, kByColumn, kNarrowChunks, 4>
             : rope_store_kernel_absorbing<T, kByColumn, kNarrowChunks, 2>;
}

template <class T>
const char* launch_rope_store(const RopeStore& p, const Stream& stream) {
  const Queries& q = p.queries;
  const Keys& k = p.keys;
  if (!(q.query.data || k.weight || p.rotary.table.data || k.latent_out.data || k.rope_out.data)) {
    return store_kv<T>({k.latent, k.rope, k.cache, k.width, p.rotary.width}, stream);
  }
  const int heads = !q.w_uk.data && int64_t(p.tokens) * q.heads >= kLargeRopeHeads ? 2 : 1;
  auto kernel = heads == 1 ? rope_store_kernel<T, 1> : rope_store_kernel<T, 2>;
  RopeStoreGrid grid{p};
  if (q.absorbed.data) {
    const int64_t vectors = int64_t(q.decodes) * q.heads * (q.latent / kVector);
    grid.first_key_block = ceil_div(vectors, kRopeThreads);
  } else if (q.w_uk.data) {
    if constexpr (kHasMma) {
      kernel = q.by_column ? plan_product<T, true>(grid) : plan_product<T, false>(grid);
    } else {
      return "this build cannot multiply by W_UK";
    }
  }
  const int64_t units = p.tokens * ceil_div(q.heads, heads) * (p.rotary.width / kRotaryUnit);
  grid.first_rotary_block = grid.first_key_block + ceil_div(p.tokens, kRopeWarps);
  const dim3 blocks(grid.first_rotary_block + ceil_div(units, kRopeThreads));
  return launch(kernel, blocks, kRopeThreads, stream, grid);
}

inline const char* rope_store(const RopeStore& p, const Stream& stream) {
  if (p.tokens == 0) return nullptr;
  return (p.fp16 ? launch_rope_store<Fp16> : launch_rope_store<Bf16>)(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(rope_store, RopeStore)
