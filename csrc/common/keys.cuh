// A token's key: latent norm, RoPE and the cache row, by one warp.
#pragma once

#include "fp8.cuh"
#include "rotary.cuh"
#include "shapes.cuh"

namespace mlafuse {

struct Cache {
  // As in formats/cache.py. Only store_kv_kernel is given kDsV4.
  enum Layout : int32_t { kPlain, kFp8, kDsMla, kDsV4 };
  static constexpr int kTile = 128;  // latent values that share a scale in kDsMla

  View rows;  // strides in bytes
  Indices slots;
  const float* scale;  // for kFp8; null means 1
  Quantiser quantiser;
  int32_t capacity;  // of all ranks together
  int32_t reserved, ranks, rank;  // Ownership in formats/cache.py
  int32_t block_size;
  Layout layout;

  // Null for a token that is not stored.
  MLAFUSE_DEVICE uint8_t* row(int64_t slot) const {
    if (slot < reserved || slot >= capacity) return nullptr;
    if (ranks > 1) {
      if (uint32_t(slot) % ranks != uint32_t(rank)) return nullptr;
      slot = uint32_t(slot) / ranks;
    }
    if (rows.outer == block_size * rows.inner) return rows.at<uint8_t>(0, slot);  // no division
    const uint32_t block = uint32_t(slot) / block_size;
    return rows.at<uint8_t>(block, uint32_t(slot) - block * block_size);
  }
};

struct Keys {
  View latent, rope, latent_out, rope_out;
  const uint16_t* weight;  // null skips the norm
  Cache cache;
  float epsilon;
  int32_t width;
  int32_t round_latent;  // whether FP8 is made from the 16-bit norm, or from the float32 one
};

constexpr int kLatentVectors = kLatentWidth / (kWarpSize * kVector);  // of one lane

// Two warps may share a key: one writes only the latent, the other only the RoPE part.
template <class T, bool kWithLatent = true, bool kWithRope = true>
MLAFUSE_DEVICE void write_key(const Keys& p, const Rotary& rotary, int64_t token, int lane) {
  const Cache& cache = p.cache;
  constexpr int kVectors = kWithLatent ? kLatentVectors : 0;
  const auto column = [&](int v) { return (v * kWarpSize + lane) * kVector; };
  const bool rotates = kWithRope && lane * kRotaryUnit < rotary.width;

  uint4 latent[kLatentVectors]{}, weight[kLatentVectors]{};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= p.width) continue;
    latent[v] = load(p.latent.at<uint16_t>(token) + column(v));
    if (p.weight) weight[v] = load(p.weight + column(v));
  }
  const int64_t slot = token < cache.slots.length ? cache.slots[token] : -1;
  const float cache_scale = cache.scale ? *cache.scale : 1.0f;
  RotaryUnit rope;
  if (rotates) rope.read(rotary, p.rope.at<uint16_t>(token), token, lane);

  Floats floats[kLatentVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) floats[v] = widen<T>(latent[v]);
  if (kWithLatent && p.weight) {
    float squares = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) squares += sum_of_squares(floats[v]);
    squares = reduce_lanes<kWarpSize>(squares, Sum{});
    const float inverse_rms = rsqrtf(fmaf(squares, reciprocal(p.width), p.epsilon));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Floats weights = widen<T>(weight[v]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) floats[v][i] = floats[v][i] * inverse_rms * weights[i];
      latent[v] = narrow<T>(floats[v]);
      if (p.round_latent) floats[v] = widen<T>(latent[v]);
    }
  }

  uint8_t* row = cache.row(slot);
  Scale scale = given_scale(cache_scale);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Floats& values = floats[v];
    if (cache.layout == Cache::kDsMla) {
      const float largest = largest_magnitude(values);
      scale = cache.quantiser.scale_for(reduce_lanes<Cache::kTile / kVector>(largest, Max{}));
      if (row && column(v) % Cache::kTile == 0) {
        store(row + p.width + column(v) / Cache::kTile * sizeof(float), scale.value);
      }
    }
    if (column(v) >= p.width) continue;
    if (p.latent_out.data) store(p.latent_out.at<uint16_t>(token) + column(v), latent[v]);
    if (!row) continue;
    if (cache.layout == Cache::kPlain) {
      store(row + 2 * column(v), latent[v]);
    } else {
      store(row + column(v), cache.quantiser.encode(values, scale));
    }
  }

  if (!rotates) return;
  rope.rotate<T>(rotary);
  if (p.rope_out.data) rope.write(rotary, p.rope_out.at<uint16_t>(token), lane);
  if (!row) return;
  if (cache.layout == Cache::kFp8) {
    row += p.width;
    store(row + rotary.first_column(lane), cache.quantiser.encode(widen<T>(rope.first), scale));
    store(row + rotary.second_column(lane), cache.quantiser.encode(widen<T>(rope.second), scale));
  } else if (cache.layout == Cache::kPlain) {
    rope.write(rotary, reinterpret_cast<uint16_t*>(row) + p.width, lane);
  } else {
    rope.first = narrow<Bf16>(widen<T>(rope.first));
    rope.second = narrow<Bf16>(widen<T>(rope.second));
    row += p.width + p.width / Cache::kTile * sizeof(float);
    rope.write(rotary, reinterpret_cast<uint16_t*>(row), lane);
  }
}

}  // namespace mlafuse
