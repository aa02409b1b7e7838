// The cache store alone. A lane takes one vector of a token, so that at decode sizes there is
// little to fetch, of data or of instructions, between the loads and the stores.
#pragma once

#include "keys.cuh"

namespace mlafuse {

struct StoreKv {
  View latent, rope;
  Cache cache;
  int32_t width, rope_width;
};

constexpr int kStoreThreads = 96;  // for the widest latent and RoPE part

// `row` is null for a token that is not stored.
template <class T, Cache::Layout kLayout>
MLAFUSE_DEVICE void store_vector(const StoreKv& p, uint8_t* row, uint4 bits, float given) {
  const Quantiser& quantiser = p.cache.quantiser;
  const int column = threadIdx.x * kVector, in_rope = column - p.width;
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

// A block takes kTokens tokens: with one each, a large batch waits for blocks to be started.
template <class T, Cache::Layout kLayout, int kTokens>
__global__ void __launch_bounds__(kStoreThreads) store_kv_kernel(const StoreKv p) {
  const Cache& cache = p.cache;
  const int64_t first = int64_t(blockIdx.x) * kTokens;
  const int column = threadIdx.x * kVector, in_rope = column - p.width;
  const bool inside = in_rope < p.rope_width;
  const uint16_t* from = in_rope < 0 ? p.latent.at<uint16_t>(first) + column
                                     : p.rope.at<uint16_t>(first) + in_rope;
  const int64_t pitch = in_rope < 0 ? p.latent.outer : p.rope.outer;
  if (kTokens == 1) {
    if (inside) prefetch(from);
    prefetch(cache.slots.address(first));
  }
  await_previous_kernel();
  uint4 bits[kTokens]{};
  int64_t slots[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const bool exists = i == 0 || first + i < cache.slots.count;
    if (exists && inside) bits[i] = load(from + i * pitch);
    slots[i] = exists ? cache.slots[first + i] : -1;
  }
  const float given = kLayout == Cache::kFp8 && cache.scale ? *cache.scale : 1.0f;
  release_next_kernel();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    store_vector<T, kLayout>(p, cache.row(slots[i]), bits[i], given);
  }
}

template <class T, int kTokens>
const char* launch_store_kv(const StoreKv& p, const Queue& queue) {
  constexpr void (*kKernels[])(StoreKv) = {store_kv_kernel<T, Cache::kPlain, kTokens>,
                                           store_kv_kernel<T, Cache::kFp8, kTokens>,
                                           store_kv_kernel<T, Cache::kDsMla, kTokens>};
  const int threads = ceil_div(p.width + p.rope_width, kVector * kTeam) * kTeam;
  const dim3 blocks(ceil_div(p.cache.slots.count, kTokens));
  return launch(kKernels[p.cache.layout], blocks, threads, queue, p);
}

template <class T>
const char* store_kv(const StoreKv& p, const Queue& queue) {
  if (p.cache.slots.count == 0) return nullptr;
  return (p.cache.slots.count < 2560 ? launch_store_kv<T, 1> : launch_store_kv<T, 4>)(p, queue);
}

}  // namespace mlafuse
