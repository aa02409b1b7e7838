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
  int32_t hold;     // the step before which the weights let a block's own staging finish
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
    Signal normed;
    typename Rows::Mail mail;
  };

  // Unless the block stages its input, a slot holds the step's share of that after the weights.
  // At the end the slots hold the teams' sums.
  struct Memory : Arena {
    static constexpr int kStepScales = kFp8 ? kTeams * kScaleBytes : 0;

    int values, scales, slot_bytes, slots;

    __host__ __device__ Memory(const AProjection& p, bool stages) {
      take(sizeof(Fixed));
      values = take(stages ? Sizes::kStagedPitch : 0);
      scales = take(stages ? Sizes::kGroups * kScaleBytes : 0);
      slot_bytes = Sizes::kSlotBytes + (stages ? 0 : kStepScales + p.tokens * Sizes::kPitch);
      bytes = (bytes + 127) & ~127;
      slots = take(p.slots * slot_bytes);
    }
  };
  static_assert(kMaxTokens * Sizes::kSumsPitch * sizeof(float) <= Sizes::kSlotBytes);

  static MLAFUSE_DEVICE Staged input_in(uint8_t* slot) {
    uint8_t* scales = slot + Sizes::kSlotBytes;
    return staged_at(scales + Memory::kStepScales, scales, Sizes::kPitch);
  }

  static MLAFUSE_DEVICE void fetch_input(const AProjection& p, Signal& filled, uint8_t* slot,
                                         int step) {
    const Staged to = input_in(slot);
    const uint8_t* from = p.staged.values + step * Sizes::kStepBytes;
    if (kFp8) filled.fetch(to.scales, p.staged.scales + step * kTeams, Memory::kStepScales);
#pragma unroll 2
    for (int token = 0; token < p.tokens; ++token) {
      filled.fetch(to.values + token * to.pitch, from + token * p.staged.pitch, Sizes::kStepBytes);
    }
  }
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
    auto& mail = *reinterpret_cast<typename Rows::Mail*>(shared_memory());
    rows.template norm<Rows::kThreads>(blockIdx.x, mail, true);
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
    if (kStages && threadIdx.x == 0) fixed.normed.open(1);
    __syncthreads();
    if (p.first) await_previous_kernel();
    const auto slot = [&](int i) { return shared + memory.slots + i * memory.slot_bytes; };
    // Blocks start at different columns, so that they do not all ask for the same input at once.
    const auto part = [&](int step) -> int {
      return (step + blockIdx.x) % Multiplier::kSteps;
    };

    if (team == Shape::kTeams) {
      const int more = kStages ? 0 : Shape::Memory::kStepScales + p.tokens * Multiplier::kStepBytes;
      if (is_elected()) {
#pragma unroll 1
        for (int step = 0, inputs = 0; step < Multiplier::kSteps; ++step, at.advance()) {
          if (step == p.release) release_next_kernel();
          if (kStages && step == p.hold) fixed.normed.await(0);
          Multiplier::fill(fixed.ring, at, slot(at.slot), p.weights, first_row, part(step), more);
          // The ring fills with weights while the input is still being made.
          if (kStages || (!p.first && step + 1 < p.slots)) continue;
          if (!inputs) await_previous_kernel();
#pragma unroll 1
          for (; inputs <= step; ++inputs) {
            const int i = at.slot - (step - inputs);
            Shape::fetch_input(p, fixed.ring.filled[i], slot(i), part(inputs));
          }
        }
      }
      return;
    }

    Multiplier product(team, p.tokens);
    const float block_scales = product.block_scales(p.weights, p.input.per_token, first_row);
    const float2 row_scales = product.row_scales(p.weights, p.input.per_token, first_row);
    const Staged own =
        staged_at(shared + memory.values, shared + memory.scales, Multiplier::kStagedPitch);
    if constexpr (kStages) {
      if (stages) {
        rows.read_gain();
        rows.template norm<Shape::kThreads>(0, fixed.mail, false);
        if (threadIdx.x == 0) fixed.normed.arrive();
        rows.write(0, own);
        if (blockIdx.x == 0) rows.copy_normed(0);
      } else {
        rows.template skip<Shape::kThreads>();
      }
      sync_first<Shape::kThreads>();
    }
#pragma unroll 1
    for (int step = 0; step < Multiplier::kSteps; ++step, at.advance()) {
      fixed.ring.await(at);
      const auto x =
          kStages ? product.read(own, part(step)) : product.read(Shape::input_in(slot(at.slot)), 0);
      product.add(fixed.ring, at, slot(at.slot), x, block_scales, part(step));
    }
    sync_first<Shape::kThreads>();
    float* sums = reinterpret_cast<float*>(slot(0));
    product.finish(sums, row_scales, [&](int token, uint32_t pair) {
      store(p.latents.at<uint16_t>(token) + first_row + product.pair_row(), pair);
    });
  }
}

}  // namespace mlafuse
