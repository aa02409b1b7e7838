// The A projection: a block for every 16 rows of weights, which for DeepSeek is one for each of an
// H100's multiprocessors.
#pragma once

#include "streaming.cuh"

namespace mlafuse {

struct AProjection {
  Input input;
  Weights weights;
  View latents;
  Staged staged;  // in global memory, unless the blocks stage their input themselves
  int32_t tokens, slots;
  int32_t release;  // the step before which the next kernel may start
  int32_t first;    // whether this is the op's first kernel
};

template <bool kFp8, int kWidth>
struct AShape {
  static constexpr int kRows = kTileRows;
  static constexpr int kTeams = kWidth % (7 * kGroup) ? 8 : 7, kThreads = kTeams * kTeam;
  template <int kTiles>
  using Multiplier = Product<kFp8, kWidth, kRows, kTeams, kTiles>;
  using Sizes = Multiplier<1>;
  using Rows = Stager<kFp8, kWidth, 1, 4, true>;
  static_assert(Rows::kThreads <= kThreads);

  struct Fixed {
    Ring ring;
    typename Rows::Mail mail;
  };

  struct Memory : Arena {
    int sums, values, scales, slots;

    __host__ __device__ Memory(const AProjection& p, bool stages) {
      take(sizeof(Fixed));
      sums = take(p.tokens * Sizes::kSumsPitch * sizeof(float));
      values = take(stages ? Sizes::kStagedPitch : 0);
      scales = take(stages ? Sizes::kGroups * sizeof(float) : 0);
      bytes = (bytes + 127) & ~127;
      slots = take(p.slots * Sizes::kSlotBytes);
    }
  };
};

// Stages a token a block.
template <bool kFp8, int kWidth>
__global__ void __maxnreg__(80) stage_kernel(const __grid_constant__ AProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Rows = typename AShape<kFp8, kWidth>::Rows;
    Rows rows(p.input);
    rows.prefetch_gain();
    await_previous_kernel();
    release_next_kernel();
    rows.read_gain();
    rows.norm(blockIdx.x, *reinterpret_cast<typename Rows::Mail*>(shared_memory()), true);
    rows.write(blockIdx.x, p.staged);
    rows.copy_normed(blockIdx.x);
  }
}

// With kStages there is one token, and every block stages it for itself. They all read the
// residual, so the next kernel has to update it.
template <bool kFp8, int kWidth, int kTiles, bool kStages>
__global__ void __maxnreg__(80) a_projection_kernel(const __grid_constant__ AProjection p) {
  if constexpr (MLAFUSE_FOR_SM90) {
    using Shape = AShape<kFp8, kWidth>;
    using Multiplier = typename Shape::template Multiplier<kTiles>;
    const typename Shape::Memory memory(p, kStages);
    uint8_t* shared = shared_memory();
    auto& fixed = *reinterpret_cast<typename Shape::Fixed*>(shared);
    const int team = team_index(), first_row = blockIdx.x * Shape::kRows;
    Ring::Cursor at(p.slots, Multiplier::kSteps);
    typename Shape::Rows rows(p.input);
    const bool stages = kStages && team < Shape::Rows::kThreads / kTeam;
    if (stages) rows.prefetch_gain();
    fixed.ring.template open<Shape::kTeams>(team);
    __syncthreads();
    if (p.first) await_previous_kernel();

    if (team == Shape::kTeams) {
      if (!is_elected()) return;
#pragma unroll 1
      for (int step = 0; step < Multiplier::kSteps; ++step) {
        if (step == p.release) release_next_kernel();
        Multiplier::fill(fixed.ring, shared + memory.slots, at, p.weights, first_row, step);
      }
      return;
    }

    Multiplier product(team, p.tokens);
    const float block_scales = product.block_scales(p.weights, p.input.per_token, first_row);
    const float2 row_scales = product.row_scales(p.weights, p.input.per_token, first_row);
    Staged staged = p.staged;
    if constexpr (kStages) {
      staged = {shared + memory.values, reinterpret_cast<float*>(shared + memory.scales),
                Multiplier::kStagedPitch};
      if (stages) {
        rows.read_gain();
        rows.norm(0, fixed.mail, false);
        rows.write(0, staged);
        if (blockIdx.x == 0) rows.copy_normed(0);
      }
      sync_first<Shape::kThreads>();
    } else {
      await_previous_kernel();
    }
    // Global memory is read two steps ahead.
    constexpr int kAhead = kStages ? 1 : 2;
    typename Multiplier::Operand x[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) x[i] = product.read(staged, i);
#pragma unroll 1
    for (int first = 0; first < Multiplier::kSteps; first += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int step = first + i;
        product.add(fixed.ring, shared + memory.slots, at, x[i], block_scales, step);
        if (step + kAhead < Multiplier::kSteps) x[i] = product.read(staged, step + kAhead);
      }
    }
    float* sums = reinterpret_cast<float*>(shared + memory.sums);
    product.finish(sums, row_scales, [&](int token, uint32_t pair) {
      store(p.latents.at<uint16_t>(token) + first_row + product.pair_row(), pair);
    });
  }
}

}  // namespace mlafuse
