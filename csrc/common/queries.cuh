// The query: RoPE for every token and, for the leading decode tokens, the absorbed row
// [nope x W_UK, rope] that the attention kernel reads.
#pragma once

#include "fp8.cuh"
#include "rotary.cuh"

namespace mlafuse {

struct Queries {
  View query;          // [tokens, heads, nope + rope]
  View w_uk;           // [heads, nope, latent], when the kernel multiplies by itself
  View absorbed;       // [decodes, heads, latent], when a GEMM has already multiplied
  View out;            // [decodes, heads, latent + rope]
  const float* scale;  // null when `out` is 16-bit
  Fp8 fp8;
  int32_t heads, nope, latent, decodes;
  int32_t by_column;  // `w_uk` is [heads, latent, nope] instead

  MLAFUSE_DEVICE float read_scale() const { return scale ? *scale : 1.0f; }

  MLAFUSE_DEVICE uint2 quantise(const Floats& x, float divisor) const {
    return fp8.encode(times(x, reciprocal(divisor)));
  }

  template <class T>
  MLAFUSE_DEVICE void write(int64_t token, int head, int column, uint4 bits, float divisor) const {
    if (scale) {
      store(out.at<uint8_t>(token, head) + column, quantise(widen<T>(bits), divisor));
    } else {
      store(out.at<uint16_t>(token, head) + column, bits);
    }
  }
};

// A thread's place among tokens x heads x parts. Python's checks keep that count below 2^32.
struct HeadPart {
  uint32_t token, head, part;

  MLAFUSE_DEVICE HeadPart(uint32_t index, uint32_t heads, uint32_t parts)
      : token(index / parts / heads), head(index / parts % heads), part(index % parts) {}
};

// A thread takes kHeads heads, which share their cosines and sines.
template <class T, int kHeads>
MLAFUSE_DEVICE void rotate_query(const Queries& p, const Rotary& rotary, uint32_t tokens,
                                 uint32_t index) {
  const uint32_t step = (p.heads + kHeads - 1) / kHeads;
  const HeadPart place(index, step, rotary.width / kRotaryUnit);
  if (place.token >= tokens) return;
  const int first = rotary.first_column(place.part), second = rotary.second_column(place.part);
  const float scale = p.read_scale();
  uint4 bits[kHeads][2]{};
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = place.head + i * step;
    if (i && head >= p.heads) break;
    const uint16_t* from = p.query.at<uint16_t>(place.token, head) + p.nope;
    bits[i][0] = load(from + first), bits[i][1] = load(from + second);
  }
  RotaryUnit rope;
  rope.read_table(rotary, place.token, place.part);
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = place.head + i * step;
    if (i && head >= p.heads) break;
    rope.first = bits[i][0], rope.second = bits[i][1];
    rope.rotate<T>(rotary);
    if (place.token >= uint32_t(p.decodes)) {
      rope.write(rotary, p.query.at<uint16_t>(place.token, head) + p.nope, place.part);
    } else {
      p.write<T>(place.token, head, p.latent + first, rope.first, scale);
      p.write<T>(place.token, head, p.latent + second, rope.second, scale);
    }
  }
}

template <class T>
MLAFUSE_DEVICE void copy_absorbed(const Queries& p, uint32_t index) {
  const HeadPart place(index, p.heads, p.latent / kVector);
  if (place.token >= uint32_t(p.decodes)) return;
  const uint4 bits = load(p.absorbed.at<uint16_t>(place.token, place.head) + place.part * kVector);
  p.write<T>(place.token, place.head, place.part * kVector, bits, p.read_scale());
}

}  // namespace mlafuse
