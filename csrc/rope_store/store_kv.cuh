// The cache store alone, reached through the rope_store entry. At decode sizes a lane takes one
// vector of a token, which leaves little data or code to fetch between the loads and the stores.
#pragma once

#include "../common/keys.cuh"
#include "v4_row.cuh"

namespace mlafuse {

struct StoreKv {
  View latent, rope;
  Cache cache;
  int32_t width, rope_width;
};

constexpr int kStoreThreads = 128, kStoreWarps = kStoreThreads / kWarpSize;
constexpr int kLaneVectors = ceil_div(kLatentWidth + kRopeWidth, kWarpSize * kVector);
// From here a block for each token would wait for blocks to be started, so a warp takes a token.
constexpr int kLargeStoreTokens = 768;
constexpr int kStorePrefetchTokens = 6144;  // about one wave of blocks; beyond it, no prefetch

// `row` is null for a token that is not stored.
template <class T, Cache::Layout kLayout>
MLAFUSE_DEVICE void store_vector(const StoreKv& p, uint8_t* row, int column, uint4 bits,
                                 float cache_scale) {
  const Quantiser& quantiser = p.cache.quantiser;
  const int in_rope = column - p.width;
  const bool writes = row && in_rope < p.rope_width;
  if constexpr (kLayout == Cache::kPlain) {
    if (writes) store(row + 2 * column, bits);
  } else if constexpr (kLayout == Cache::kFp8) {
    const uint2 codes = quantiser.encode(widen<T>(bits), given_scale(cache_scale));
    if (writes) store(row + column, codes);
  } else if (in_rope < 0) {  // whole warps, as this layout's latent is 512 wide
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

template <class T, Cache::Layout kLayout, bool kWarpPerToken>
__global__ void __launch_bounds__(kStoreThreads) store_kv_kernel(const StoreKv p) {
  constexpr bool kV4 = kLayout == Cache::kDsV4;
  constexpr int kWarpVectors = kV4 ? kV4Width / (kWarpSize * kVector) : kLaneVectors;
  constexpr int kVectors = kWarpPerToken ? kWarpVectors : 1;
  const Cache& cache = p.cache;
  const int64_t token =
      kWarpPerToken ? blockIdx.x * kStoreWarps + threadIdx.x / kWarpSize : blockIdx.x;
  const auto column = [&](int v) -> int {
    return (kWarpPerToken ? v * kWarpSize + threadIdx.x % kWarpSize : threadIdx.x) * kVector;
  };
  const auto inside = [&](int v) { return column(v) < p.width + p.rope_width; };
  const bool exists = !kWarpPerToken || token < cache.slots.length;
  const bool prefetches = !kWarpPerToken || (exists && cache.slots.length <= kStorePrefetchTokens);
  const uint16_t* from[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    from[v] = column(v) < p.width ? p.latent.at<uint16_t>(token) + column(v)
                                  : p.rope.at<uint16_t>(token) + (column(v) - p.width);
    if (prefetches && inside(v)) prefetch_l2(from[v]);
  }
  if (prefetches) prefetch_l2(cache.slots.address(token));
  pdl_wait();
  if (!exists) return;
  uint4 bits[kVectors]{};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (inside(v)) bits[v] = kWarpPerToken ? load_streaming(from[v]) : load(from[v]);
  }
  const int64_t slot = cache.slots[token];
  const float scale = kLayout == Cache::kFp8 && cache.scale ? *cache.scale : 1.0f;
  pdl_launch_dependents();
  if constexpr (kV4) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store_v4_vector<T>(cache, slot, column(v), bits[v]);
  } else {
    uint8_t* row = cache.row(slot);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store_vector<T, kLayout>(p, row, column(v), bits[v], scale);
  }
}

template <class T>
const char* store_kv(const StoreKv& p, const Stream& stream) {
  constexpr void (*kKernels[][2])(StoreKv) = {
      {store_kv_kernel<T, Cache::kPlain, false>, store_kv_kernel<T, Cache::kPlain, true>},
      {store_kv_kernel<T, Cache::kFp8, false>, store_kv_kernel<T, Cache::kFp8, true>},
      {store_kv_kernel<T, Cache::kDsMla, false>, store_kv_kernel<T, Cache::kDsMla, true>},
      {store_kv_kernel<T, Cache::kDsV4, false>, store_kv_kernel<T, Cache::kDsV4, true>}};
  const int tokens = p.cache.slots.length, vectors = ceil_div(p.width + p.rope_width, kVector);
  if (tokens == 0) return nullptr;
  const bool large = tokens >= kLargeStoreTokens;
  const dim3 blocks(large ? ceil_div(tokens, kStoreWarps) : tokens);
  const int threads = large ? kStoreThreads : whole_warps(vectors);
  return launch(kKernels[p.cache.layout][large], blocks, threads, stream, p);
}

}  // namespace mlafuse
