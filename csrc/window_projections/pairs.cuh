// DeepSeek-V4's RoPE, on the four interleaved pairs of one vector of float32 values.
#pragma once

#include "../common/rotary.cuh"
#include "../common/shapes.cuh"
#include "../sm90/primitives.cuh"

namespace mlafuse::window_projections {

struct RotaryPairs {
  const float* cosines;  // The sines lie half a row further.

  // `column` counts from the start of the RoPE part.
  MLAFUSE_DEVICE RotaryPairs(const Rotary& rotary, int token, int column)
      : cosines(rotary.table.at<float>(0) + rotary.row_start(token) + column / 2) {}

  MLAFUSE_DEVICE void prefetch() const {
    prefetch_l1(cosines);
    prefetch_l1(cosines + kRopeWidth / 2);
  }

  MLAFUSE_DEVICE Floats rotate(const Floats& x) const {
    const Quad cos = load_quad(cosines), sin = load_quad(cosines + kRopeWidth / 2);
    Floats rotated;
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) {
      rotated[2 * i] = x[2 * i] * cos.value[i] - x[2 * i + 1] * sin.value[i];
      rotated[2 * i + 1] = x[2 * i + 1] * cos.value[i] + x[2 * i] * sin.value[i];
    }
    return rotated;
  }
};

}  // namespace mlafuse::window_projections
