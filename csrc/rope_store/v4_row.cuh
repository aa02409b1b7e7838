// DeepSeek-V4's cache. A page holds all of its tokens' values, and then all of their scales.
#pragma once

#include <type_traits>

#include "../common/keys.cuh"
#include "../common/microscaling.cuh"

namespace mlafuse {

// As in formats/cache.py.
constexpr int kV4Latent = 448, kV4Tile = 64, kV4Width = kV4Latent + kRopeWidth;
constexpr int kV4ValueBytes = kV4Latent + 2 * kRopeWidth, kV4ScaleBytes = kV4Width / kV4Tile;

// Writes the eight values from `column` on. The whole warp must call it.
template <class T>
MLAFUSE_DEVICE void store_v4_vector(const Cache& cache, int64_t slot, int column, uint4 bits) {
  const Floats values = widen<T>(bits);
  const float largest = reduce_lanes<kV4Tile / kVector>(largest_magnitude(values), Max{});
  uint8_t* row = cache.row(slot);
  if (!row) return;
  // The RoPE part lies where an eighth tile would, so its code of zero becomes the pad byte.
  uint32_t code = 0;
  if (column < kV4Latent) {
    const Fp8& fp8 = cache.quantiser.fp8;
    const BlockScale scale = mx_scale(fmaxf(largest, cache.quantiser.magnitude_floor), false);
    code = scale.code + fp8.fnuz;  // e4m3fnuz has half the range, and so twice the scale
    store(row + column, fp8.encode(times(values, fp8.fnuz ? scale.inverse / 2 : scale.inverse)));
  } else {
    store(row + 2 * column - kV4Latent, std::is_same_v<T, Bf16> ? bits : narrow<Bf16>(values));
  }
  if (column % kV4Tile) return;
  const int64_t in_page = uint32_t(slot) / cache.ranks % cache.block_size;
  uint8_t* scales = row + (cache.block_size - in_page) * kV4ValueBytes + in_page * kV4ScaleBytes;
  scales[column / kV4Tile] = code;
}

}  // namespace mlafuse
