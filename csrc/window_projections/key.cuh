// A token's row of the window's cache: the kv norm, RoPE and the store, by one warp.
#pragma once

#include "../projections/staging.cuh"
#include "../rope_store/v4_row.cuh"
#include "arguments.cuh"
#include "pairs.cuh"

namespace mlafuse::window_projections {

// The norm is rounded to bfloat16 before RoPE, as in vLLM.
MLAFUSE_DEVICE void store_key(const WindowQuery& p, int token) {
  constexpr int kVectors = kV4Width / (kWarpSize * kVector), kLast = kVectors - 1;
  const auto column = [](int v) -> int {
    return (v * kWarpSize + threadIdx.x % kWarpSize) * kVector;
  };
  prefetch_l2(p.kv_norm + column(0) * kVectors);
  prefetch_l2(p.cache.slots.address(token));
  prefetch_l2(p.rotary.positions.address(token));
  pdl_wait();
  if (p.overlap_next) pdl_launch_dependents();

  uint4 latent[kVectors], weight[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    latent[v] = load(p.latents.at<uint16_t>(token) + p.q_width() + column(v));
    weight[v] = load(p.kv_norm + column(v));
  }
  const int64_t slot = p.cache.slots[token];
  const RotaryPairs pairs(p.rotary, token, column(kLast) % kRopeWidth);
  pairs.prefetch();

  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) squares += sum_of_squares(widen<Bf16>(latent[v]));
  squares = reduce_lanes<kWarpSize>(squares, Sum{});
  const float factor = rsqrtf(fmaf(squares, 1.0f / kV4Width, p.epsilon));
  Cache cache = p.cache;
  cache.quantiser = for_e4m3fn(cache.quantiser);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Floats normed = times(widen<Bf16>(latent[v]), factor);
    const Floats weights = widen<Bf16>(weight[v]);
#pragma unroll
    for (int i = 0; i < kVector; ++i) normed[i] *= weights[i];
    uint4 bits = narrow<Bf16>(normed);
    if (v == kLast && column(v) >= kV4Latent) bits = narrow<Bf16>(pairs.rotate(widen<Bf16>(bits)));
    store_v4_vector<Bf16>(cache, slot, column(v), bits);
  }
}

}  // namespace mlafuse::window_projections
