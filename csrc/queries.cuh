// The query: RoPE for every token and, for the leading decode tokens, the absorbed row
// [nope x W_UK, rope] that the attention kernel reads.
#pragma once

#include "fp8.cuh"
#include "rotary.cuh"

namespace mlafuse {

struct Queries {
  View heads;          // [tokens, count, nope + rope]
  View up;             // W_UK, [count, nope, latent], when the kernel multiplies by itself
  View absorbed;       // [decodes, count, latent], when the product is made already
  View out;            // [decodes, count, latent + rope]
  const float* scale;  // null when `out` is 16-bit
  Fp8 fp8;
  int32_t count, nope, latent, decodes;
  int32_t by_column;  // `up` is [count, latent, nope] instead

  MLAFUSE_DEVICE float read_scale() const { return scale ? *scale : 1.0f; }

  MLAFUSE_DEVICE uint2 quantise(const Floats& x, float by) const {
    return fp8.encode(times(x, reciprocal(by)));
  }

  template <class T>
  MLAFUSE_DEVICE void write(int64_t token, int head, int column, uint4 bits, float by) const {
    if (scale) {
      store(out.at<uint8_t>(token, head) + column, quantise(widen<T>(bits), by));
    } else {
      store(out.at<uint16_t>(token, head) + column, bits);
    }
  }
};

// A thread's place among tokens x heads x parts. The checks keep that count below 2^32.
struct HeadPart {
  uint32_t token, head, part;

  MLAFUSE_DEVICE HeadPart(uint32_t index, uint32_t heads, uint32_t parts)
      : token(index / parts / heads), head(index / parts % heads), part(index % parts) {}
};

template <class T>
MLAFUSE_DEVICE void rotate_query(const Queries& p, const Rotary& rotary, uint32_t tokens,
                                 uint32_t index) {
  const HeadPart at(index, p.count, rotary.width / kRotaryUnit);
  if (at.token >= tokens) return;
  uint16_t* head = p.heads.at<uint16_t>(at.token, at.head) + p.nope;
  const float scale = p.read_scale();
  RotaryUnit rope;
  rope.read(rotary, head, at.token, at.part);
  rope.rotate<T>(rotary);
  if (at.token >= uint32_t(p.decodes)) return rope.write(rotary, head, at.part);
  p.write<T>(at.token, at.head, p.latent + rotary.first_column(at.part), rope.first, scale);
  p.write<T>(at.token, at.head, p.latent + rotary.second_column(at.part), rope.second, scale);
}

template <class T>
MLAFUSE_DEVICE void copy_absorbed(const Queries& p, uint32_t index) {
  const HeadPart at(index, p.count, p.latent / kVector);
  if (at.token >= uint32_t(p.decodes)) return;
  const uint4 bits = load(p.absorbed.at<uint16_t>(at.token, at.head) + at.part * kVector);
  p.write<T>(at.token, at.head, at.part * kVector, bits, p.read_scale());
}

// A team multiplies up to kTokens tokens by kColumns columns of one head's W_UK on the tensor
// cores. Weights take the instruction's wide side and go from memory straight to registers. A sum
// does not care about the order of its terms, nor a product about that of its columns, so both are
// permuted to suit wide loads: of a chunk's 32 rows a lane holds 8 adjacent ones, 4 columns wide.
struct Absorb {
  static constexpr int kTokens = 32, kColumns = 32, kChunk = 32;
  static constexpr int kTiles = kTokens / 8;
  static constexpr int kChunks = 4;  // in flight at once

  int first_token, head, column, row, tile_token, out_token;

  MLAFUSE_DEVICE Absorb(const Queries& p, uint32_t team, int lane) {
    const HeadPart at(team, p.count, p.latent / kColumns);
    first_token = at.token * kTokens;
    head = at.head;
    column = at.part * kColumns + lane / 4 * 4;
    row = lane % 4 * kVector;
    tile_token = lane / 4;
    out_token = lane % 4 * 2;
  }

  template <class T, bool kByColumn>
  MLAFUSE_DEVICE void run(const Queries& p) const {
    if (first_token >= p.decodes) return;
    const float scale = p.read_scale();
    float sums[kTiles][2][4]{};
    for (int base = 0; base < p.nope; base += kChunks * kChunk) {
      accumulate<T, kByColumn>(p, base, sums);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = first_token + tile * 8 + out_token;
      if (token >= p.decodes) break;
      const auto& s = sums[tile];
      // Four columns of this token, then of the next.
      const uint4 bits = narrow<T>(
          {{s[0][0], s[0][2], s[1][0], s[1][2], s[0][1], s[0][3], s[1][1], s[1][3]}});
      const bool both = token + 1 < p.decodes;
      if (p.scale) {
        const uint2 codes = p.quantise(widen<T>(bits), scale);
        store(p.out.at<uint8_t>(token, head) + column, codes.x);
        if (both) store(p.out.at<uint8_t>(token + 1, head) + column, codes.y);
      } else {
        store(p.out.at<uint16_t>(token, head) + column, uint2{bits.x, bits.y});
        if (both) store(p.out.at<uint16_t>(token + 1, head) + column, uint2{bits.z, bits.w});
      }
    }
  }

 private:
  template <class T, bool kByColumn>
  MLAFUSE_DEVICE void accumulate(const Queries& p, int base, float (&sums)[kTiles][2][4]) const {
    uint2 weights[kChunks][kVector]{};
    uint4 columns[kChunks][4]{};
    uint4 inputs[kTiles][kChunks]{};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = first_token + tile * 8 + tile_token;
      const uint16_t* input = p.heads.at<uint16_t>(token, head) + base + row;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const bool inside = token < p.decodes && base + c * kChunk < p.nope;
        if (inside) inputs[tile][c] = load(input + c * kChunk);
      }
    }
    const uint16_t* up = kByColumn ? p.up.at<uint16_t>(head, column) + base + row
                                   : p.up.at<uint16_t>(head, base + row) + column;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (base + c * kChunk >= p.nope) continue;
      if constexpr (kByColumn) {
#pragma unroll
        for (int i = 0; i < 4; ++i) columns[c][i] = load(up + i * p.up.inner + c * kChunk);
      } else {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          weights[c][i] = *reinterpret_cast<const uint2*>(up + (c * kChunk + i) * p.up.inner);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2* w = weights[c] + 4 * half;
        const uint4 left = kByColumn ? fragment(columns[c][0], columns[c][1], half)
                                     : fragment(w[0].x, w[1].x, w[2].x, w[3].x);
        const uint4 right = kByColumn ? fragment(columns[c][2], columns[c][3], half)
                                      : fragment(w[0].y, w[1].y, w[2].y, w[3].y);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint4 x = inputs[tile][c];
          const uint2 input = half ? uint2{x.z, x.w} : uint2{x.x, x.y};
          mma(T{}, sums[tile][0], left, input);
          mma(T{}, sums[tile][1], right, input);
        }
      }
    }
  }

  // Four of the eight rows of two columns.
  static MLAFUSE_DEVICE uint4 fragment(uint4 a, uint4 b, int half) {
    return half ? uint4{a.z, b.z, a.w, b.w} : uint4{a.x, b.x, a.y, b.y};
  }

  // Transposes four rows of two columns.
  static MLAFUSE_DEVICE uint4 fragment(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return {lows(a, b), highs(a, b), lows(c, d), highs(c, d)};
  }
};

}  // namespace mlafuse
