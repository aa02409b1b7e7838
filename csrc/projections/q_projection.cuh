// Everything after the A projection. A cluster takes a head a round. Each block computes 32 values
// of the query and sends them to all blocks, then multiplies the whole query by columns of W_UK.
#pragma once

#include "../common/keys.cuh"
#include "../common/queries.cuh"
#include "streaming.cuh"
#include "tuning.cuh"

namespace mlafuse {

struct QProjection {
  Input input;
  Weights weights;
  Keys keys;
  Queries queries;
  Rotary rotary;
  View x, residual;  // set for a single token, whose residual this kernel updates
  int32_t hidden, tokens, buffers, rounds;
  int32_t weights_wait, w_uk_waits;  // whether each is loaded only after the A projection
  int32_t releases;                  // whether the next kernel may start once that is complete
};

template <bool kFp8, int kWidth, int kNope>
struct QShape {
  static constexpr int kRows = 32, kHead = kNope + kRopeWidth, kBlocks = kHead / kRows;
  static constexpr int kWarps = q_warps(kWidth / kGroup), kThreads = kWarps * kWarpSize;
  // The first kAbsorbers warps each multiply by kColumns columns of W_UK. The last applies RoPE.
  static constexpr int kColumns = 16, kAbsorbers = ceil_div(kLatentWidth / kColumns, kBlocks);
  static constexpr int kQueryPitch = kHead + kVector, kUnits = kRopeWidth / kRotaryUnit;
  static constexpr int kOwnTokens = ceil_div(kQTokens, kBlocks);  // to stage, and to rotate
  static_assert(kAbsorbers < kWarps);

  template <int kTiles>
  using Gemm = StreamingGemm<kFp8, kWidth, kRows, kWarps, kTiles>;
  using Sizes = Gemm<1>;
  using Stage = Stager<kFp8, kWidth, kOwnTokens, 8, false>;
  static_assert(Stage::kThreads <= kThreads && kBlocks <= 8);

  struct Fixed {
    uint4 w_uk[kAbsorbers][kNope / 16][kWarpSize];
    RotaryUnit rope_units[kOwnTokens * kUnits];
    Ring ring;
    Mbarrier staged;
    // A block sends a head only after reading the previous one, so double buffering suffices.
    Mbarrier delivered[2];
    typename Stage::GroupStats stats;
  };

  // Writes a staged token to the shared memory of every block in the cluster.
  static MLAFUSE_DEVICE void send(const Stage& stager, int token, const Staged& to,
                                  Mbarrier& full) {
    const float scale = stager.emit([&](int offset, uint4 bits) {
#pragma unroll
      for (int peer = 0; peer < kBlocks; ++peer) {
        full.store_remote(to.values + token * to.pitch + offset, bits, peer);
      }
    });
    if (kFp8 && stager.part < kBlocks) {
      full.store_remote(to.scales_of(stager.group) + token, __float_as_uint(scale), stager.part);
    }
    stager.copy_normed(token);
  }

  struct Memory : SharedLayout {
    int sums, values, scales, queries, buffers;

    __host__ __device__ Memory(const QProjection& p) {
      take(sizeof(Fixed));
      sums = take(p.tokens * Sizes::kSumsPitch * sizeof(float));
      values = take(p.tokens * Sizes::kStagedPitch);
      scales = take(Sizes::kGroups * kQTokens * sizeof(float));
      queries = take((p.rounds > 1 ? 2 : 1) * p.tokens * kQueryPitch * sizeof(uint16_t));
      bytes = (bytes + 127) & ~127;
      buffers = take(p.buffers * Sizes::kBufferBytes);
    }
  };
};

// A warp's 16 columns of one head's W_UK, in shared memory as 8 x 8 matrices.
template <int kNope>
struct WukColumns {
  static constexpr int kSteps = kNope / 16;

  const Queries& q;
  uint4 (&shared)[kSteps][kWarpSize];
  const int column, lane;

  MLAFUSE_DEVICE void start(int head) const {
    const uint16_t* from = q.by_column
        ? q.w_uk.at<uint16_t>(head, column + lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 8
        : q.w_uk.at<uint16_t>(head, lane % 16) + column + lane / 16 * 8;
    const int64_t step = q.by_column ? 16 : 16 * q.w_uk.inner;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) cp_async(&shared[i][lane], from + i * step);
  }

  MLAFUSE_DEVICE void read(uint4 (&w_uk)[kSteps]) const {
    cp_async_wait_all();
    sync_warp();
    if (q.by_column) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) w_uk[i] = ldmatrix<false>(&shared[i][lane]);
    } else {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) w_uk[i] = ldmatrix<true>(&shared[i][lane]);
    }
    sync_warp();
  }

  // Each lane passes the query of token `lane % 16`.
  MLAFUSE_DEVICE void absorb(const uint4 (&w_uk)[kSteps], const uint16_t* query, int head,
                             float scale) const {
    float left[4]{}, right[4]{};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const uint4 x = ldmatrix<false>(query + i * 16 + lane / 16 * 8);
      mma(Bf16{}, left, x, uint2{w_uk[i].x, w_uk[i].y});
      mma(Bf16{}, right, x, uint2{w_uk[i].z, w_uk[i].w});
    }
    // Two pairs of columns of one token, then the same columns of token + 8.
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

// Lets the compiler treat the width as a constant.
MLAFUSE_DEVICE Rotary of_known_width(Rotary rotary) {
  rotary.width = kRopeWidth;
  return rotary;
}

// Runs on the producer warp after its last TMA load. Two blocks share each token's key: one writes
// the latent, the other the RoPE part. Then it updates a single token's residual.
MLAFUSE_DEVICE void write_keys(const QProjection& p, int lane) {
  const Rotary rotary = of_known_width(p.rotary);
  Keys keys = p.keys;
  keys.width = kLatentWidth;
  keys.cache.quantiser = for_e4m3fn(keys.cache.quantiser);
  const int own = blockIdx.x / 2;
  if (own < p.tokens) {
    if (keys.cache.slots.length) prefetch_l1(keys.cache.slots.data);
    if (keys.cache.scale) prefetch_l1(keys.cache.scale);
    prefetch_l1(keys.weight + lane * kLatentWidth / kWarpSize);
    if (blockIdx.x % 2 && rotary.table.data) {
      const int64_t index = rotary.row_start(own) + lane * kRopeWidth / kWarpSize;
      prefetch_l1(rotary.table.at<uint16_t>(0) + (index << rotary.float_table));
    }
  }
  pdl_wait();
  if (p.releases) pdl_launch_dependents();
#pragma unroll 1
  for (int token = own; token < p.tokens; token += gridDim.x / 2) {
    if (blockIdx.x % 2) {
      write_key<Bf16, false, true>(keys, rotary, token, lane);
    } else {
      write_key<Bf16, true, false>(keys, rotary, token, lane);
    }
  }
  if (!p.residual.data) return;
  const int first = ((gridDim.x - 1 - blockIdx.x) * kWarpSize + lane) * kVector;
#pragma unroll 1
  for (int i = first; i < p.hidden; i += gridDim.x * kWarpSize * kVector) {
    uint16_t* residual = p.residual.at<uint16_t>(0) + i;
    const Floats x = widen<Bf16>(load(p.x.at<uint16_t>(0) + i));
    store(residual, narrow<Bf16>(plus(x, widen<Bf16>(load(residual)))));
  }
}

// Without kManyRounds a cluster has one head, and keeps nothing in registers for another.
template <bool kFp8, int kWidth, int kNope, int kTiles, bool kManyRounds>
__global__ void __maxnreg__(kQRegisters<kWidth>)
    q_projection_kernel(const __grid_constant__ QProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Shape = QShape<kFp8, kWidth, kNope>;
    using Gemm = typename Shape::template Gemm<kTiles>;
    const typename Shape::Memory memory(p);
    uint8_t* shared = shared_memory();
    auto& fixed = *reinterpret_cast<typename Shape::Fixed*>(shared);
    const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
    const int rank = blockIdx.x % Shape::kBlocks, clusters = gridDim.x / Shape::kBlocks;
    const int first_head = blockIdx.x / Shape::kBlocks;
    const int rounds = kManyRounds ? (p.queries.heads - first_head - 1) / clusters + 1 : 1;
    const auto first_row = [&](int head) { return head * Shape::kHead + rank * Shape::kRows; };
    Ring::Cursor cursor(p.buffers, rounds * Gemm::kSteps);
    const auto buffer = [&] { return shared + memory.buffers + cursor.index * Gemm::kBufferBytes; };
    fixed.ring.template init<Shape::kWarps>(warp);
    if (warp >= Shape::kWarps - 2 && elect_one()) {
      (warp == Shape::kWarps ? fixed.staged : fixed.delivered[warp % 2]).init(1);
    }
    __syncthreads();
    sync_cluster();

    if (warp == Shape::kWarps) {  // the producer
      if (elect_one()) {
        constexpr int kScales = kFp8 ? Gemm::kGroups * sizeof(float) : 0;
        fixed.staged.arrive_expect_tx(p.tokens * (Gemm::kRowBytes + kScales));
        if (p.weights_wait) pdl_wait();
#pragma unroll 1
        for (int round = 0, head = first_head; round < rounds; ++round, head += clusters) {
#pragma unroll 1
          for (int step = 0; step < Gemm::kSteps; ++step, cursor.advance()) {
            Gemm::fill(fixed.ring, cursor, buffer(), p.weights, first_row(head), step);
          }
        }
      }
      sync_warp();
      write_keys(p, lane);
      return sync_before_exit<Shape::kThreads + kWarpSize>();
    }

    Queries q = p.queries;
    q.fp8.fnuz = false;
    const Rotary rotary = of_known_width(p.rotary);
    const int column = (rank * Shape::kAbsorbers + warp) * Shape::kColumns;
    const bool absorbs = warp < Shape::kAbsorbers && column < kLatentWidth;
    const WukColumns<kNope> w_uk{q, fixed.w_uk[absorbs ? warp : 0], column, lane};
    const int unit = lane % Shape::kUnits, rotated = rank + lane / Shape::kUnits * Shape::kBlocks;
    const bool rotates = warp == Shape::kWarps - 1 && rotated < q.decodes;

    typename Shape::Stage stager(p.input);
    const bool stages = warp < Shape::Stage::kThreads / kWarpSize && rank < p.tokens;
    if (stages) stager.read_weight();
    const float query_scale = q.read_scale();
    const Gemm zeroed(warp, p.tokens);
    float block_scales = zeroed.block_scales(p.weights, p.input.per_token, first_row(first_head));
    float2 row_scales = zeroed.row_scales(p.weights, p.input.per_token, first_row(first_head));
    if (absorbs && !p.w_uk_waits) w_uk.start(first_head);
    if (rotates) {
      RotaryUnit rope;
      rope.read_table(rotary, rotated, unit);
      fixed.rope_units[lane] = rope;
    }
    pdl_wait();

    const Staged staged{shared + memory.values, shared + memory.scales, Gemm::kStagedPitch,
                        kQTokens};
    const int own = rank + stager.row * Shape::kBlocks;
    if (stages && shuffle(own, 0) < p.tokens) {
      stager.template norm<Shape::kThreads>(min(own, p.tokens - 1), fixed.stats, false);
      if (own < p.tokens) Shape::send(stager, own, staged, fixed.staged);
    } else if (rank < p.tokens) {
      stager.template skip<Shape::kThreads>();
    }
    if (absorbs && p.w_uk_waits) w_uk.start(first_head);
    fixed.staged.wait(0);
#pragma unroll 1
    for (int round = 0, head = first_head; round < rounds; ++round, head += clusters) {
      if (round) sync_first_threads<Shape::kThreads>();
      Mbarrier& delivered = fixed.delivered[round % 2];
      if (threadIdx.x == 0) delivered.arrive_expect_tx(p.tokens * Shape::kHead * sizeof(uint16_t));
      const auto query = [&](int token) {
        return reinterpret_cast<uint16_t*>(shared + memory.queries) +
               (round % 2 * p.tokens + token) * Shape::kQueryPitch;
      };

      Gemm gemm = zeroed;
#pragma unroll 1
      for (int step = 0; step < Gemm::kSteps; ++step, cursor.advance()) {
        const auto x = gemm.read(staged, step);
        fixed.ring.wait(cursor);
        gemm.add(fixed.ring, cursor, buffer(), x, block_scales, step);
      }
      float* sums = reinterpret_cast<float*>(shared + memory.sums);
      gemm.finish(sums, row_scales, [&](int token, uint32_t pair) {
        uint16_t* to = query(token) + rank * Shape::kRows + gemm.pair_row();
#pragma unroll
        for (int peer = 0; peer < Shape::kBlocks; ++peer) delivered.store_remote(to, pair, peer);
      });

      const int next = head + clusters;
      if (round + 1 < rounds) {
        block_scales = zeroed.block_scales(p.weights, p.input.per_token, first_row(next));
        row_scales = zeroed.row_scales(p.weights, p.input.per_token, first_row(next));
      }
      if (absorbs) {
        uint4 columns[kNope / 16];
        w_uk.read(columns);
        if (round + 1 < rounds) w_uk.start(next);
        delivered.wait(round / 2 % 2);
        w_uk.absorb(columns, query(min(lane % 16, p.tokens - 1)), head, query_scale);
      } else {
        delivered.wait(round / 2 % 2);
        if (!rotates) continue;
        const int first = rotary.first_column(unit), second = rotary.second_column(unit);
        RotaryUnit rope = fixed.rope_units[lane];
        rope.first = load(query(rotated) + kNope + first);
        rope.second = load(query(rotated) + kNope + second);
        rope.rotate<Bf16>(rotary);
        q.write<Bf16>(rotated, head, kLatentWidth + first, rope.first, query_scale);
        q.write<Bf16>(rotated, head, kLatentWidth + second, rope.second, query_scale);
      }
    }
    // Not needed for the result, but with 16-bit weights it makes the kernel up to 1.5 µs faster.
    sync_before_exit<Shape::kThreads + kWarpSize>();
  }
}

}  // namespace mlafuse
