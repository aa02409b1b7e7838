// Everything after the A projection. A cluster takes a head at a time: each block makes 32 values
// of its query and sends them to all, then each multiplies the whole by some columns of W_UK.
#pragma once

#include "../common/keys.cuh"
#include "../common/queries.cuh"
#include "streaming.cuh"

namespace mlafuse {

constexpr int kLatent = 512, kRope = 64;

struct QProjection {
  Input input;
  Weights weights;
  Keys keys;
  Queries queries;
  Rotary rotary;
  View x, residual;  // if the one token's residual has yet to be updated
  int32_t hidden, tokens, slots, rounds;
  int32_t weights_wait, up_waits;  // whether they are fetched only after the A projection
};

template <bool kFp8, int kWidth, int kNope>
struct QShape {
  static constexpr int kRows = 32, kHead = kNope + kRope, kBlocks = kHead / kRows;
  // More teams would leave no registers for a block of the A projection beside this one.
  static constexpr int kTeams = kWidth / kGroup > 12 ? kWidth / kGroup / 2 : kWidth / kGroup;
  static constexpr int kThreads = kTeams * kTeam;
  // The first teams absorb, kColumns columns each. The last rotates.
  static constexpr int kColumns = 16, kAbsorbers = ceil_div(kLatent / kColumns, kBlocks);
  static constexpr int kQueryPitch = kHead + kVector, kUnits = kRope / kRotaryUnit;
  static constexpr int kOwnTokens = ceil_div(kMaxTokens, kBlocks);  // to stage, and to rotate
  static_assert(kAbsorbers < kTeams);

  template <int kTiles>
  using Multiplier = Product<kFp8, kWidth, kRows, kTeams, kTiles>;
  using Sizes = Multiplier<1>;
  using Rows = Stager<kFp8, kWidth, kOwnTokens, 8, false>;
  static_assert(Rows::kThreads <= kThreads && kBlocks <= 8);

  struct Fixed {
    uint4 up[kAbsorbers][kNope / 16][kTeam];
    RotaryUnit turns[kOwnTokens * kUnits];
    Ring ring;
    Signal staged;
    // A block that has sent a head has read the one before, so two mailboxes suffice.
    Signal delivered[2];
    typename Rows::Mail mail;
  };

  // Sends a token to all blocks.
  static MLAFUSE_DEVICE void share(const Rows& rows, int token, const Staged& to, Signal& signal) {
    const float scale = rows.emit([&](int offset, uint4 bits) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        signal.send(to.values + token * to.pitch + offset, bits, block);
      }
    });
    if (kFp8 && rows.part < kBlocks) {
      signal.send(&to.scales[rows.group][token], __float_as_uint(scale), rows.part);
    }
    rows.copy_normed(token);
  }

  struct Memory : Arena {
    int sums, values, scales, queries, slots;

    __host__ __device__ Memory(const QProjection& p) {
      take(sizeof(Fixed));
      sums = take(p.tokens * Sizes::kSumsPitch * sizeof(float));
      values = take(p.tokens * Sizes::kStagedPitch);
      scales = take(Sizes::kGroups * kScaleBytes);
      queries = take((p.rounds > 1 ? 2 : 1) * p.tokens * kQueryPitch * sizeof(uint16_t));
      bytes = (bytes + 127) & ~127;
      slots = take(p.slots * Sizes::kSlotBytes);
    }
  };
};

// A team's 16 columns of one head's W_UK, in shared memory as 8 x 8 matrices.
template <int kNope>
struct UpColumns {
  static constexpr int kSteps = kNope / 16;

  const Queries& q;
  uint4 (&shared)[kSteps][kTeam];
  const int column, lane;

  MLAFUSE_DEVICE void start(int head) const {
    const uint16_t* from =
        q.by_column ? q.up.at<uint16_t>(head, column + lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 8
                    : q.up.at<uint16_t>(head, lane % 16) + column + lane / 16 * 8;
    const int64_t step = q.by_column ? 16 : 16 * q.up.inner;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) start_copy(&shared[i][lane], from + i * step);
  }

  MLAFUSE_DEVICE void read(uint4 (&up)[kSteps]) const {
    await_copies();
    sync_team();
    if (q.by_column) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) up[i] = load_matrices<false>(&shared[i][lane]);
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) up[i] = load_matrices<true>(&shared[i][lane]);
    }
    sync_team();
  }

  // `query` is that of token lane % 16.
  MLAFUSE_DEVICE void absorb(const uint4 (&up)[kSteps], const uint16_t* query, int head,
                             float scale) const {
    float left[4]{}, right[4]{};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4 x = load_matrices<false>(query + i * 16 + lane / 16 * 8);
      mma(Bf16{}, left, x, uint2{up[i].x, up[i].y});
      mma(Bf16{}, right, x, uint2{up[i].z, up[i].w});
    }
    // Two pairs of columns of one token, then of the eighth after it.
    const uint4 bits = narrow<Bf16>(
        {{left[0], left[1], right[0], right[1], left[2], left[3], right[2], right[3]}});
    const uint2 codes = q.quantise(widen<Bf16>(bits), scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = half * 8 + lane / 4, first = column + lane % 4 * 2;
      if (token >= q.decodes) break;
      if (q.scale) {
        uint8_t* out = q.out.at<uint8_t>(token, head) + first;
        store(out, uint16_t(half ? codes.y : codes.x));
        store(out + 8, uint16_t((half ? codes.y : codes.x) >> 16));
      } else {
        uint16_t* out = q.out.at<uint16_t>(token, head) + first;
        store(out, half ? bits.z : bits.x);
        store(out + 8, half ? bits.w : bits.y);
      }
    }
  }
};

MLAFUSE_DEVICE Rotary of_known_width(Rotary rotary) {
  rotary.width = kRope;
  return rotary;
}

// By the team that fills the ring, once it has: half a key a block, then the residual.
MLAFUSE_DEVICE void write_keys(const QProjection& p, int lane) {
  const Rotary rotary = of_known_width(p.rotary);
  Keys keys = p.keys;
  keys.width = kLatent;
  keys.cache.quantiser = for_e4m3fn(keys.cache.quantiser);
  const int own = blockIdx.x / 2;
  if (own < p.tokens) {
    if (keys.cache.slots.count) prefetch_near(keys.cache.slots.data);
    if (keys.cache.scale) prefetch_near(keys.cache.scale);
    prefetch_near(keys.weight + lane * kLatent / kTeam);
    if (blockIdx.x % 2 && rotary.table.data) {
      const int64_t at = (rotary.row_start(own) + lane * kRope / kTeam) << rotary.float_table;
      prefetch_near(rotary.table.at<uint16_t>(0) + at);
    }
  }
  await_previous_kernel();
#pragma unroll 1
  for (int token = own; token < p.tokens; token += gridDim.x / 2) {
    if (blockIdx.x % 2) {
      write_key<Bf16, false, true>(keys, rotary, token, lane);
    } else {
      write_key<Bf16, true, false>(keys, rotary, token, lane);
    }
  }
  if (!p.residual.data) return;
  const int first = ((gridDim.x - 1 - blockIdx.x) * kTeam + lane) * kVector;
#pragma unroll 1
  for (int i = first; i < p.hidden; i += gridDim.x * kTeam * kVector) {
    uint16_t* residual = p.residual.at<uint16_t>(0) + i;
    const Floats x = widen<Bf16>(load(p.x.at<uint16_t>(0) + i));
    store(residual, narrow<Bf16>(plus(x, widen<Bf16>(load(residual)))));
  }
}

// Without kRounds a cluster has one head, and keeps nothing in registers for another.
template <bool kFp8, int kWidth, int kNope, int kTiles, bool kRounds>
__global__ void __maxnreg__(kWidth == 1536 ? 88 : 112)
    q_projection_kernel(const __grid_constant__ QProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Shape = QShape<kFp8, kWidth, kNope>;
    using Multiplier = typename Shape::template Multiplier<kTiles>;
    const typename Shape::Memory memory(p);
    uint8_t* shared = shared_memory();
    auto& fixed = *reinterpret_cast<typename Shape::Fixed*>(shared);
    const int team = team_index(), lane = threadIdx.x % kTeam;
    const int rank = blockIdx.x % Shape::kBlocks, clusters = gridDim.x / Shape::kBlocks;
    const int first_head = blockIdx.x / Shape::kBlocks;
    const int rounds = kRounds ? (p.queries.count - first_head - 1) / clusters + 1 : 1;
    const auto first_row = [&](int head) { return head * Shape::kHead + rank * Shape::kRows; };
    Ring::Cursor at(p.slots, rounds * Multiplier::kSteps);
    const auto slot = [&] { return shared + memory.slots + at.slot * Multiplier::kSlotBytes; };
    fixed.ring.template open<Shape::kTeams>(team);
    if (team >= Shape::kTeams - 2 && is_elected()) {
      (team == Shape::kTeams ? fixed.staged : fixed.delivered[team % 2]).open(1);
    }
    __syncthreads();
    sync_cluster();

    if (team == Shape::kTeams) {
      if (is_elected()) {
        constexpr int kScales = kFp8 ? Multiplier::kGroups * sizeof(float) : 0;
        fixed.staged.arrive_expecting(p.tokens * (Multiplier::kRowBytes + kScales));
        if (p.weights_wait) await_previous_kernel();
#pragma unroll 1
        for (int round = 0, head = first_head; round < rounds; ++round, head += clusters) {
#pragma unroll 1
          for (int step = 0; step < Multiplier::kSteps; ++step, at.advance()) {
            Multiplier::fill(fixed.ring, at, slot(), p.weights, first_row(head), step);
          }
        }
      }
      sync_team();
      write_keys(p, lane);
      return leave_together<Shape::kThreads + kTeam>();
    }

    Queries q = p.queries;
    q.fp8.fnuz = false;
    const Rotary rotary = of_known_width(p.rotary);
    const int column = (rank * Shape::kAbsorbers + team) * Shape::kColumns;
    const bool absorbs = team < Shape::kAbsorbers && column < kLatent;
    const UpColumns<kNope> up{q, fixed.up[absorbs ? team : 0], column, lane};
    const int unit = lane % Shape::kUnits, rotated = rank + lane / Shape::kUnits * Shape::kBlocks;
    const bool rotates = team == Shape::kTeams - 1 && rotated < q.decodes;

    typename Shape::Rows rows(p.input);
    const bool stages = team < Shape::Rows::kThreads / kTeam && rank < p.tokens;
    if (stages) rows.read_gain();
    const float query_scale = q.read_scale();
    const Multiplier blank(team, p.tokens);
    float block_scales = blank.block_scales(p.weights, p.input.per_token, first_row(first_head));
    float2 row_scales = blank.row_scales(p.weights, p.input.per_token, first_row(first_head));
    if (absorbs && !p.up_waits) up.start(first_head);
    if (rotates) {
      RotaryUnit turn;
      turn.read_table(rotary, rotated, unit);
      fixed.turns[lane] = turn;
    }
    await_previous_kernel();

    const Staged staged =
        staged_at(shared + memory.values, shared + memory.scales, Multiplier::kStagedPitch);
    const int own = rank + rows.row * Shape::kBlocks;
    if (stages && from_lane(own, 0) < p.tokens) {
      rows.template norm<Shape::kThreads>(min(own, p.tokens - 1), fixed.mail, false);
      if (own < p.tokens) Shape::share(rows, own, staged, fixed.staged);
    } else if (rank < p.tokens) {
      rows.template skip<Shape::kThreads>();
    }
    if (absorbs && p.up_waits) up.start(first_head);
    fixed.staged.await(0);
#pragma unroll 1
    for (int round = 0, head = first_head; round < rounds; ++round, head += clusters) {
      if (round) sync_first<Shape::kThreads>();
      Signal& delivered = fixed.delivered[round % 2];
      if (threadIdx.x == 0) delivered.arrive_expecting(p.tokens * Shape::kHead * sizeof(uint16_t));
      const auto query = [&](int token) {
        return reinterpret_cast<uint16_t*>(shared + memory.queries) +
               (round % 2 * p.tokens + token) * Shape::kQueryPitch;
      };

      Multiplier product = blank;
#pragma unroll 1
      for (int step = 0; step < Multiplier::kSteps; ++step, at.advance()) {
        const auto x = product.read(staged, step);
        fixed.ring.await(at);
        product.add(fixed.ring, at, slot(), x, block_scales, step);
      }
      float* sums = reinterpret_cast<float*>(shared + memory.sums);
      product.finish(sums, row_scales, [&](int token, uint32_t pair) {
        uint16_t* to = query(token) + rank * Shape::kRows + product.pair_row();
#pragma unroll
        for (int block = 0; block < Shape::kBlocks; ++block) delivered.send(to, pair, block);
      });

      const int next = head + clusters;
      if (round + 1 < rounds) {
        block_scales = blank.block_scales(p.weights, p.input.per_token, first_row(next));
        row_scales = blank.row_scales(p.weights, p.input.per_token, first_row(next));
      }
      if (absorbs) {
        uint4 columns[kNope / 16];
        up.read(columns);
        if (round + 1 < rounds) up.start(next);
        delivered.await(round / 2 % 2);
        up.absorb(columns, query(min(lane % 16, p.tokens - 1)), head, query_scale);
      } else {
        delivered.await(round / 2 % 2);
        if (!rotates) continue;
        const int first = rotary.first_column(unit), second = rotary.second_column(unit);
        RotaryUnit turn = fixed.turns[lane];
        turn.first = load(query(rotated) + kNope + first);
        turn.second = load(query(rotated) + kNope + second);
        turn.rotate<Bf16>(rotary);
        q.write<Bf16>(rotated, head, kLatent + first, turn.first, query_scale);
        q.write<Bf16>(rotated, head, kLatent + second, turn.second, query_scale);
      }
    }
    // Not needed for the result, but with 16-bit weights the kernel is up to 1.5 µs faster so.
    leave_together<Shape::kThreads + kTeam>();
  }
}

}  // namespace mlafuse
