// The product of decode queries and W_UK, on the tensor cores.
//
// A block takes a run of one head's tokens, which pass through shared memory. Each warp keeps 32
// columns of W_UK in registers, as the mma's A operand. Rows and columns are permuted to suit wide
// loads, which changes no dot product: of a chunk's 32 rows a lane holds 8 adjacent ones, 4 columns
// wide.
#pragma once

#include "../common/queries.cuh"

namespace mlafuse {

constexpr int kAbsorbThreads = 128;  // also the columns of W_UK in a block
constexpr int kAbsorbChunk = 32;     // rows of the weights
constexpr int kAbsorbRound = 32;     // tokens in shared memory

// For up to kChunks chunks. A warp multiplies kTiles x 8 tokens side by side.
template <class T, bool kByColumn, int kChunks, int kTiles>
struct Absorb {
  const Queries& p;
  const int quad = threadIdx.x % kWarpSize / 4, part = threadIdx.x % 4;
  int first, end, head, column;

  MLAFUSE_DEVICE Absorb(const Queries& p, int run) : p(p) {
    const HeadPart place(blockIdx.x, p.heads, (p.latent + kAbsorbThreads - 1) / kAbsorbThreads);
    first = place.token * run;
    end = first + run < p.decodes ? first + run : p.decodes;
    head = place.head;
    column = place.part * kAbsorbThreads + threadIdx.x - part;
  }

  MLAFUSE_DEVICE void run() const {
    __shared__ Round round;
    const float scale = p.read_scale();
    Chunks next;
    read_queries(next, first);
    Chunks loaded[4]{}, weights[2][2];
    if (column < p.latent) read_weights(loaded);
    stage(round, next);
    arrange(weights, loaded);
#pragma unroll 1
    for (int token = first;; token += kAbsorbRound) {
      const bool last = token + kAbsorbRound >= end;
      if (!last) read_queries(next, token + kAbsorbRound);
#pragma unroll 1
      for (int base = 0; base < kAbsorbRound && token + base < end; base += kTiles * 8) {
        float sums[kTiles][2][4]{};
#pragma unroll
        for (int i = 0; i < kTiles; ++i) multiply(sums[i], weights, round[base + i * 8 + quad]);
#pragma unroll
        for (int i = 0; i < kTiles; ++i) write(sums[i], token + base + i * 8 + part * 2, scale);
      }
      if (last) return;
      __syncthreads();
      stage(round, next);
    }
  }

 private:
  static constexpr int kVectors = kChunks * kAbsorbChunk / kVector;  // of a token
  using Chunks = uint4[kChunks];
  using Round = uint4[kAbsorbRound][kVectors + 4];  // padded, to put neighbours in other banks

  MLAFUSE_DEVICE void read_queries(Chunks& to, int from) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t index = i * kAbsorbThreads + threadIdx.x;
      const int token = from + index / kVectors, offset = index % kVectors * kVector;
      const bool inside = token < end && offset < p.nope;
      to[i] = inside ? load(p.query.at<uint16_t>(token, head) + offset) : uint4{};
    }
  }

  static MLAFUSE_DEVICE void stage(Round& round, const Chunks& queries) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t index = i * kAbsorbThreads + threadIdx.x;
      round[index / kVectors][index % kVectors] = queries[i];
    }
    __syncthreads();
  }

  // A vector holds the eight rows of one column, or else the four columns of two rows.
  MLAFUSE_DEVICE void read_weights(Chunks (&to)[4]) const {
    const int row = part * kVector;
    const uint16_t* w_uk = kByColumn ? p.w_uk.at<uint16_t>(head, column) + row
                                   : p.w_uk.at<uint16_t>(head, row) + column;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c * kAbsorbChunk >= p.nope) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kByColumn) {
          to[i][c] = load(w_uk + i * p.w_uk.inner + c * kAbsorbChunk);
        } else {
          const uint16_t* from = w_uk + (c * kAbsorbChunk + 2 * i) * p.w_uk.inner;
          const uint2 a = *reinterpret_cast<const uint2*>(from);
          const uint2 b = *reinterpret_cast<const uint2*>(from + p.w_uk.inner);
          to[i][c] = uint4{a.x, a.y, b.x, b.y};
        }
      }
    }
  }

  // Rearranges the loads into mma fragments: by half of the rows, then by pair of columns.
  static MLAFUSE_DEVICE void arrange(Chunks (&to)[2][2], const Chunks (&from)[4]) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 a = from[2 * i][c], b = from[2 * i + 1][c];
        if constexpr (kByColumn) {
          to[0][i][c] = {a.x, b.x, a.y, b.y};
          to[1][i][c] = {a.z, b.z, a.w, b.w};
        } else {
          to[i][0][c] = {lows(a.x, a.z), highs(a.x, a.z), lows(b.x, b.z), highs(b.x, b.z)};
          to[i][1][c] = {lows(a.y, a.w), highs(a.y, a.w), lows(b.y, b.w), highs(b.y, b.w)};
        }
      }
    }
  }

  MLAFUSE_DEVICE void multiply(float (&sums)[2][4], const Chunks (&weights)[2][2],
                               const uint4* query) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const uint4 x = query[c * 4 + part];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 input = half ? uint2{x.z, x.w} : uint2{x.x, x.y};
        mma(T{}, sums[0], weights[half][0][c], input);
        mma(T{}, sums[1], weights[half][1][c], input);
      }
    }
  }

  // Four columns of this token, then of the next.
  MLAFUSE_DEVICE void write(const float (&s)[2][4], int token, float scale) const {
    if (token >= end || column >= p.latent) return;
    const uint4 bits =
        narrow<T>({{s[0][0], s[0][2], s[1][0], s[1][2], s[0][1], s[0][3], s[1][1], s[1][3]}});
    const bool both = token + 1 < end;
    if (p.scale) {
      const uint2 codes = p.quantise(widen<T>(bits), scale);
      store(p.out.at<uint8_t>(token, head) + column, codes.x);
      if (both) store(p.out.at<uint8_t>(token + 1, head) + column, codes.y);
    } else {
      store(p.out.at<uint16_t>(token, head) + column, uint2{bits.x, bits.y});
      if (both) store(p.out.at<uint16_t>(token + 1, head) + column, uint2{bits.z, bits.w});
    }
  }
};

}  // namespace mlafuse
