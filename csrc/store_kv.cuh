// The cache store alone. A block takes a token and a lane one vector, so that at decode sizes there
// is little to fetch, of data or of instructions, between the loads and the stores.
#pragma once

#include "keys.cuh"

namespace mlafuse {

struct StoreKv {
  View latent, rope;
  Cache cache;
  int32_t width, rope_width;
};

constexpr int kStoreThreads = 96;  // for the widest latent and RoPE part

template <class T, Cache::Layout kLayout>
__global__ void __launch_bounds__(kStoreThreads) store_kv_kernel(const StoreKv p) {
  const Cache& cache = p.cache;
  const int64_t token = blockIdx.x;
  const int column = threadIdx.x * kVector, in_rope = column - p.width;
  const bool inside = in_rope < p.rope_width;
  const uint16_t* from = in_rope < 0 ? p.latent.at<uint16_t>(token) + column
                                     : p.rope.at<uint16_t>(token) + in_rope;
  if (inside) prefetch(from);
  prefetch(cache.slots.address(token));
  await_previous_kernel();
  const uint4 bits = inside ? load(from) : uint4{};
  const float given = kLayout == Cache::kFp8 && cache.scale ? *cache.scale : 1.0f;
  const int64_t slot = cache.slots[token];
  release_next_kernel();
  uint8_t* row = cache.row(slot);

  if constexpr (kLayout == Cache::kPlain) {
    if (row && inside) store(row + 2 * column, bits);
  } else if constexpr (kLayout == Cache::kFp8) {
    const uint2 codes = cache.quantiser.encode(widen<T>(bits), given_scale(given));
    if (row && inside) store(row + column, codes);
  } else if (in_rope < 0) {  // whole teams, as this layout's latent is 512 wide
    const Floats values = widen<T>(bits);
    const float largest = reduce_lanes<Cache::kTile / kVector>(largest_magnitude(values), Max{});
    const Scale scale = cache.quantiser.scale_for(largest);
    if (!row) return;
    store(row + column, cache.quantiser.encode(values, scale));
    if (column % Cache::kTile == 0) {
      store(row + p.width + column / Cache::kTile * sizeof(float), scale.value);
    }
  } else if (row && inside) {
    row += p.width + p.width / Cache::kTile * sizeof(float);
    store(row + 2 * in_rope, narrow<Bf16>(widen<T>(bits)));
  }
}

template <class T>
const char* launch_store_kv(const StoreKv& p, const Queue& queue) {
  constexpr void (*kKernels[])(StoreKv) = {store_kv_kernel<T, Cache::kPlain>,
                                           store_kv_kernel<T, Cache::kFp8>,
                                           store_kv_kernel<T, Cache::kDsMla>};
  if (p.cache.slots.count == 0) return nullptr;
  const int threads = ceil_div(p.width + p.rope_width, kVector * kTeam) * kTeam;
  return launch(kKernels[p.cache.layout], dim3(p.cache.slots.count), threads, queue, p);
}

}  // namespace mlafuse
