// A few rows of weights times a few tokens. One thread streams the weights through a ring of slots
// in shared memory. The other teams split each slot by columns, and add their sums in fixed order.
#pragma once

#include <type_traits>

#include "staging.cuh"

namespace mlafuse {

constexpr int kTileRows = 16, kTileTokens = 8;  // of one tensor-core instruction
constexpr int kChunkBytes = 128;                // of each row, that a team multiplies in a step
constexpr int kScaleBytes = kMaxTokens * 4;     // of a group
constexpr int kRowPadding = 64;                 // puts neighbouring rows in different banks

struct Weights {
  const uint8_t* data;
  int64_t pitch;
  View scales;  // [rows / kGroup, groups], or [rows]; absent for 16-bit weights
};

// The copy engine blocks whoever asks too much of it, so the thread that fills does nothing else.
struct Ring {
  static constexpr int kMaxSlots = 8;

  Signal filled[kMaxSlots], emptied[kMaxSlots];

  struct Cursor {
    int slots, refills;  // from this step on
    int slot = 0, lap = 0;

    MLAFUSE_DEVICE Cursor(int slots, int steps) : slots(slots), refills(steps - slots) {}

    MLAFUSE_DEVICE void advance() {
      --refills;
      if (++slot == slots) slot = 0, ++lap;
    }
  };

  MLAFUSE_DEVICE void await(const Cursor& at) { filled[at.slot].await(at.lap & 1); }

  // By the kTeams that read and the one that fills, since a team opens only one signal at a time.
  // A barrier must follow.
  template <int kTeams>
  MLAFUSE_DEVICE void open(int team) {
    if (!is_elected()) return;
#pragma unroll 1
    for (int i = team; i < kMaxSlots; i += kTeams + 1) {
      filled[i].open(1);
      emptied[i].open(kTeams * kTeam);
    }
  }
};

// kTeams teams multiply kRows rows of kWidth weights by up to kTiles x kTileTokens tokens.
template <bool kFp8, int kWidth, int kRows, int kTeams, int kTiles>
struct Product {
  static constexpr int kRowBytes = kWidth * (kFp8 ? 1 : 2), kGroups = kWidth / kGroup;
  static constexpr int kStepBytes = kTeams * kChunkBytes, kSteps = kRowBytes / kStepBytes;
  static constexpr int kPitch = kStepBytes + kRowPadding, kSlotBytes = kRows * kPitch;
  static constexpr int kStagedPitch = kRowBytes + kRowPadding;
  static constexpr int kSumsPitch = kTeams * kRows + 4;  // floats a token, padded likewise
  static constexpr int kRowTiles = kRows / kTileRows;
  static_assert(kSteps * kStepBytes == kRowBytes && kGroup % kRows == 0);

  // Waits until the slot is free and fetches its weights. `more` bytes are the caller's to fetch.
  static MLAFUSE_DEVICE void fill(Ring& ring, const Ring::Cursor& at, uint8_t* slot,
                                  const Weights& w, int first_row, int step, int more = 0) {
    if (at.lap) ring.emptied[at.slot].await(~at.lap & 1);
    Signal& filled = ring.filled[at.slot];
    filled.arrive_expecting(kRows * kStepBytes + more);
    const uint8_t* from = w.data + first_row * w.pitch + step * kStepBytes;
#pragma unroll 4
    for (int i = 0; i < kRows; ++i) filled.fetch(slot + i * kPitch, from + i * w.pitch, kStepBytes);
  }

  // A lane's share of the tokens' chunk. A sum does not care about the order of its terms, so it is
  // two runs of 16 bytes, as is its share of a row of weights.
  struct Operand {
    uint4 bits[kTiles][2];
    float2 scales[kTiles];
  };

  const int team, tokens;
  const int quad = threadIdx.x % kTeam / 4, part = threadIdx.x % 4;
  float sums[kRowTiles][kTiles][4]{};

  MLAFUSE_DEVICE Product(int team, int tokens) : team(team), tokens(tokens) {}

  // Missing tokens get the last one's values and any scale. Their sums are dropped.
  MLAFUSE_DEVICE Operand read(const Staged& from, int step) const {
    const int chunk = step * kTeams + team;
    Operand x;
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int token = min(t * kTileTokens + quad, tokens - 1);
      const uint8_t* at = from.values + (token * from.pitch + part * 16) + chunk * kChunkBytes;
      x.bits[t][0] = load(at);
      x.bits[t][1] = load(at + kChunkBytes / 2);
      if (kFp8) x.scales[t] = reinterpret_cast<float2*>(from.scales[chunk] + t * kTileTokens)[part];
    }
    return x;
  }

  // Lane i gets the scale of this team's block of weights in step i.
  MLAFUSE_DEVICE float block_scales(const Weights& w, bool per_token, int first_row) const {
    const int step = min(int(threadIdx.x % kTeam), kSteps - 1);
    if (!kFp8 || per_token) return 1;
    return *w.scales.at<float>(first_row / kGroup, step * kTeams + team);
  }

  // Consumes a slot that has been filled.
  MLAFUSE_DEVICE void add(Ring& ring, const Ring::Cursor& at, const uint8_t* slot, const Operand& x,
                          float block_scales, int step) {
    const uint8_t* from = slot + (quad * kPitch + team * kChunkBytes + part * 16);
    const float scale = kFp8 && kSteps > 1 ? from_lane(block_scales, step) : block_scales;
    float products[kRowTiles][kTiles][4]{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint8_t* upper = from + r * kTileRows * kPitch + i * kChunkBytes / 2;
        multiply(kFp8 ? products[r] : sums[r], load(upper), load(upper + 8 * kPitch), x, i);
      }
    }
    if (at.refills > 0) {
      finish_reading();
      ring.emptied[at.slot].arrive();
    }
    if constexpr (kFp8) {
      each_sum([&](int r, int t, int i) {
        const float both = (i % 2 ? x.scales[t].y : x.scales[t].x) * scale;
        sums[r][t][i] = fmaf(products[r][t][i], both, sums[r][t][i]);
      });
    }
  }

  // A thread's part in the result: two neighbouring rows of every kStride-th token.
  static constexpr int kPairs = kRows / 2, kStride = kTeams * kTeam / kPairs;

  static MLAFUSE_DEVICE int pair_row() { return threadIdx.x % kPairs * 2; }

  static MLAFUSE_DEVICE float2 row_scales(const Weights& w, bool per_token, int first_row) {
    if (!kFp8 || !per_token) return {1, 1};
    const int row = first_row + pair_row();
    return {*w.scales.at<float>(row), *w.scales.at<float>(row + 1)};
  }

  // Adds up the teams' sums, and calls `take(token, pair)` with the thread's part of the result.
  template <class Take>
  MLAFUSE_DEVICE void finish(float* shared, float2 row_scales, Take take) {
    each_sum([&](int r, int t, int i) {
      const int token = t * kTileTokens + 2 * part + i % 2, row = r * kTileRows + i / 2 * 8 + quad;
      if (token < tokens) shared[token * kSumsPitch + team * kRows + row] = sums[r][t][i];
    });
    sync_first<kTeams * kTeam>();
#pragma unroll
    for (int first = 0; first < kTiles * kTileTokens; first += kStride) {
      const int token = first + threadIdx.x / kPairs;
      if (token >= tokens) break;
      const float2* each = reinterpret_cast<float2*>(shared + token * kSumsPitch + pair_row());
      float2 sum = each[0];
#pragma unroll
      for (int i = 1; i < kTeams; ++i) sum.x += each[i * kPairs].x, sum.y += each[i * kPairs].y;
      take(token, pack(Bf16{}, sum.x * row_scales.x, sum.y * row_scales.y));
    }
  }

 private:
  template <class Visit>
  static MLAFUSE_DEVICE void each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kTiles * 4; ++i) visit(i / 4 / kTiles, i / 4 % kTiles, i % 4);
  }

  // On sm90 only `wgmma` multiplies FP8, and wants 64 rows. As float16 the products are the same.
  static MLAFUSE_DEVICE void multiply(float (&to)[kTiles][4], uint4 upper, uint4 lower,
                                      const Operand& x, int half) {
    const auto word = [](uint4 v, int i) {
      return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
    };
    const auto four = [&](uint4 v, int i) {
      return kFp8 ? widen_fp8(word(v, i)) : uint2{word(v, 2 * i), word(v, 2 * i + 1)};
    };
#pragma unroll
    for (int i = 0; i < (kFp8 ? 4 : 2); ++i) {
      const uint2 a = four(upper, i), b = four(lower, i);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        mma(std::conditional_t<kFp8, Fp16, Bf16>{}, to[t], uint4{a.x, b.x, a.y, b.y},
            four(x.bits[t][half], i));
      }
    }
  }
};

// Hands out a block's shared memory, on the host to count it and in the kernel to use it.
struct Arena {
  int bytes = 0;

  __host__ __device__ int take(int size) {
    const int offset = bytes;
    bytes += (size + 15) & ~15;
    return offset;
  }
};

}  // namespace mlafuse
