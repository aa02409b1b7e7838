// The cache store alone. At decode sizes a lane takes one vector of a token, so that there is
// little to fetch, of data or of instructions, between the loads and the stores. A larger batch
// would wait for its blocks to be started, so there a team takes a token.
#pragma once

#include "../common/keys.cuh"

namespace mlafuse {

struct StoreKv {
  View latent, rope;
  Cache cache;
  int32_t width, rope_width;
};

constexpr int kStoreThreads = 128;
constexpr int kStoreTeams = 3;  // that the widest latent and RoPE part fill

// `row` is null for a token that is not stored.
template <class T, Cache::Layout kLayout>
MLAFUSE_DEVICE void store_vector(const StoreKv& p, uint8_t* row, int column, uint4 bits,
                                 float given) {
  const Quantiser& quantiser = p.cache.quantiser;
  const int in_rope = column - p.width;
  const bool writes = row && in_rope < p.rope_width;
  if constexpr (kLayout == Cache::kPlain) {
    if (writes) store(row + 2 * column, bits);
  } else if constexpr (kLayout == Cache::kFp8) {
    const uint2 codes = quantiser.encode(widen<T>(bits), given_scale(given));
    if (writes) store(row + column, codes);
  } else if (in_rope < 0) {  // whole teams, as this layout's latent is 512 wide
    const Floats values = widen<T>(bits);
    const float largest = reduce_lanes<Cache::kTile / kVector>(largest_magnitude(values), Max{});
    const Scale scale = quantiser.scale_for(largest);
    if (!writes) return;
    store(row + column, quantiser.encode(values, scale));
    if (column % Cache::kTile == 0) {
      store(row + p.width + column / Cache::kTile * sizeof(float), scale.value);
    }
  } else if (writes) {
    row += p.width + p.width / Cache::kTile * sizeof(float);
    store(row + 2 * in_rope, narrow<Bf16>(widen<T>(bits)));
  }
}

template <class T, Cache::Layout kLayout, bool kTeamEach>
__global__ void __launch_bounds__(kStoreThreads) store_kv_kernel(const StoreKv p) {
  constexpr int kVectors = kTeamEach ? kStoreTeams : 1;
  const Cache& cache = p.cache;
  const int64_t token =
      kTeamEach ? blockIdx.x * (kStoreThreads / kTeam) + threadIdx.x / kTeam : blockIdx.x;
  const auto column = [&](int v) -> int {
    return (kTeamEach ? v * kTeam + threadIdx.x % kTeam : threadIdx.x) * kVector;
  };
  const auto inside = [&](int v) { return column(v) < p.width + p.rope_width; };
  const bool exists = !kTeamEach || token < cache.slots.count;
  const bool early = !kTeamEach || (exists && cache.slots.count <= 6144);  // about one wave
  const uint16_t* from[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    from[v] = column(v) < p.width ? p.latent.at<uint16_t>(token) + column(v)
                                  : p.rope.at<uint16_t>(token) + (column(v) - p.width);
    if (early && inside(v)) prefetch(from[v]);
  }
  if (early) prefetch(cache.slots.address(token));
  await_previous_kernel();
  if (!exists) return;
  uint4 bits[kVectors]{};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (inside(v)) bits[v] = kTeamEach ? load_last(from[v]) : load(from[v]);
  }
  const int64_t slot = cache.slots[token];
  const float given = kLayout == Cache::kFp8 && cache.scale ? *cache.scale : 1.0f;
  release_next_kernel();
  uint8_t* row = cache.row(slot);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) store_vector<T, kLayout>(p, row, column(v), bits[v], given);
}

template <class T, bool kTeamEach>
const char* launch_store_kv(const StoreKv& p, const Queue& queue) {
  constexpr void (*kKernels[])(StoreKv) = {store_kv_kernel<T, Cache::kPlain, kTeamEach>,
                                           store_kv_kernel<T, Cache::kFp8, kTeamEach>,
                                           store_kv_kernel<T, Cache::kDsMla, kTeamEach>};
  const int threads =
      kTeamEach ? kStoreThreads : ceil_div(p.width + p.rope_width, kVector * kTeam) * kTeam;
  const dim3 blocks(ceil_div(p.cache.slots.count, kTeamEach ? kStoreThreads / kTeam : 1));
  return launch(kKernels[p.cache.layout], blocks, threads, queue, p);
}

template <class T>
const char* store_kv(const StoreKv& p, const Queue& queue) {
  const int tokens = p.cache.slots.count;
  if (tokens == 0) return nullptr;
  return (tokens < 768 ? launch_store_kv<T, false> : launch_store_kv<T, true>)(p, queue);
}

}  // namespace mlafuse
