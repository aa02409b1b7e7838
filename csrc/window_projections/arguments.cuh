// What the two entries of DeepSeek-V4's prologue are given.
//
// With `settled`, the weights and their scales may be read while earlier kernels run. With
// `overlap_next` the next kernel may start early, but never before the earlier ones are complete.
#pragma once

#include "../common/keys.cuh"
#include "../sm90/product.cuh"

namespace mlafuse {

// Weights in bfloat16, or in FP8 with a scale for each block. Absent ones have no rows.
struct ScaledWeights {
  static constexpr int kBlock = 128;  // rows, and columns, that share a scale

  Matrix matrix;
  int32_t ue8m0;  // whether a scale is one byte of exponent, or else a float32

  // A scale as it is stored. Decoding it later keeps other loads in flight.
  MLAFUSE_DEVICE uint32_t read_scale(int row, int column) const {
    const int i = row / kBlock, j = column / kBlock;
    return ue8m0 ? *matrix.scales.at<uint8_t>(i, j) : *matrix.scales.at<uint32_t>(i, j);
  }

  MLAFUSE_DEVICE float decode(uint32_t scale) const { return __uint_as_float(scale << 23 * ue8m0); }
};

struct InputProjection {
  ScaledWeights weights;
  View out;
  int32_t float_out;  // or else bfloat16
};

struct InputProjections {
  View x;
  InputProjection latents, compressor, index_compressor, index_weights;  // The first is FP8.
  int32_t tokens, settled, overlap_next;
};

struct IndexQuery {
  ScaledWeights wq_b;
  View weights;                 // bfloat16 [tokens, heads]
  View query_out, weights_out;  // FP8 [tokens, heads, kIndexWidth], and float32 [tokens, heads]
  Quantiser quantiser;
  float softmax_scale, head_scale;
};

struct WindowQuery {
  View latents;  // the q latent and then the kv latent, before their norms
  const uint16_t *q_norm, *kv_norm;
  ScaledWeights wq_b;
  View query;  // [tokens, padded_heads, kV4Width]
  IndexQuery indexing;
  Cache cache;
  Rotary rotary;  // interleaved, with a float32 table
  float epsilon;
  int32_t tokens, padded_heads, settled, overlap_next;

  __host__ __device__ int q_width() const { return wq_b.matrix.row_bytes; }
};

}  // namespace mlafuse
