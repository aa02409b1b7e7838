// A block attends for one band. One warpgroup loads, one makes the scores and their softmax, and
// two sum the latents. The tensor cores sum one step while the next is in the softmax.
#pragma once

#include "loader.cuh"

namespace mlafuse::prefill {

constexpr int kThreads = (2 + kValueGroups) * kGroupThreads;
// Of a thread. With fewer, ptxas spills, or waits after each wgmma.
constexpr int kRegisters = 128, kScoreRegisters = 80, kValueRegisters = 160;
constexpr int kLoadRegisters =
    (2 + kValueGroups) * kRegisters - kScoreRegisters - kValueGroups * kValueRegisters;

// Of one column, in base 2. The four lanes that share it agree on the largest score.
struct Softmax {
  float maximum = attention::kNoScore, total = 0;

  // Returns the factor for all that has been summed so far. A maximum that lagged would spare most
  // rescaling, but the largest weight would then be rounded, which adds a tenth to the error.
  MLAFUSE_DEVICE float admit(float largest) {
    largest = reduce_lanes<4>(largest, Max{});
    if (!(largest > maximum)) return 1;
    const float factor = fast_exp2(maximum - largest);
    maximum = largest, total *= factor;
    return factor;
  }

  // The total is of the weights as they are rounded, so that their errors largely cancel.
  MLAFUSE_DEVICE uint32_t weigh(float first, float second, float scale) {
    const auto weight = [&](float score) { return fast_exp2(fmaf(score, scale, -maximum)); };
    const uint32_t pair = pack(Bf16{}, weight(first), weight(second));
    const float2 rounded = unpack(Bf16{}, pair);
    total += rounded.x + rounded.y;
    return pair;
  }
};

// Starts the product of the query and a step's rows.
MLAFUSE_DEVICE void multiply_keys(float (&scores)[32], Memory& memory, uint32_t step) {
  const Panel* keys = memory.stages[step % kStages].panels;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (panel % kPartPanels == 0) {
      memory.signals[step % kStages].loaded[panel / kPartPanels].wait(parity_of(step));
      wgmma_fence();
    }
    wgmma_by_rows(scores, memory.query[panel], keys[panel], /*adds=*/panel > 0);
  }
  wgmma_commit();
}

// Lets the step before `step` be summed. Any earlier, that would compete with this step's scores
// for the tensor cores, which would then idle during its softmax.
MLAFUSE_DEVICE void release_weights(Memory& memory, uint32_t step) {
  if (step == 0) return;
  fence_proxy_async();
  memory.signals[(step - 1) % kStages].weighted.arrive();
}

MLAFUSE_DEVICE void score(const Task& task) {
  constexpr float kLog2E = 1.4426950409f;
  const int column = upper_column(), pair = threadIdx.x % 4;
  const float scale = task.p.softmax_scale * kLog2E;
  const auto bit_of = [&](int own) {
    return own < task.columns() ? 1u << (kSlotBits + own / task.p.heads) : 0;
  };
  const uint32_t bits[] = {bit_of(column), bit_of(column + 8)};
  Softmax softmaxes[2];
  float scores[32]{};
  task.memory.query_loaded.wait(0);
  fence_proxy_async();
  for (uint32_t step = 0; step < task.band.steps; ++step) {
    Signals& signals = task.memory.signals[step % kStages];
    uint2 entries[Panel::kPieces];
#pragma unroll
    for (int i = 0; i < Panel::kPieces; ++i) {
      entries[i] = reinterpret_cast<const uint2*>(task.entries(step))[4 * i + pair];
    }
    multiply_keys(scores, task.memory, step);
    release_weights(task.memory, step);
    wgmma_wait_all();
    pin(scores);
    float largest[] = {-INFINITY, -INFINITY}, factors[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const uint32_t entry = i % 2 ? entries[i / 4].y : entries[i / 4].x;
      if (!(entry & bits[i / 2 % 2])) scores[i] = -INFINITY;
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = softmaxes[half].admit(largest[half] * scale);
    }
    sync_first_threads<kGroupThreads>();  // Every warp has read the RoPE keys.
    Panel& weights = task.memory.stages[step % kStages].weights();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      auto* piece = reinterpret_cast<uint32_t*>(weights.piece(column + i % 2 * 8, i / 2));
      piece[pair] = softmaxes[i % 2].weigh(scores[2 * i], scores[2 * i + 1], scale);
    }
    if (pair < 2) signals.factors[column + 8 * pair] = pair ? factors[1] : factors[0];
  }
  release_weights(task.memory, task.band.steps);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = reduce_lanes<4>(softmaxes[half].total, Sum{});
    if (pair == 0) task.memory.totals[column + 8 * half] = total;
  }
  task.memory.scored.arrive();
}

// Columns past the band's repeat its last, and select nothing.
MLAFUSE_DEVICE void load_query(const Task& task, uint32_t thread) {
  constexpr int kColumnsAtOnce = kValueGroups * kGroupThreads / Panel::kPieces;
  const uint32_t piece = thread % Panel::kPieces;
  for (int column = thread / Panel::kPieces; column < kColumns; column += kColumnsAtOnce) {
    const int source = min(column, task.columns() - 1);
    const uint16_t* absorbed = task.at(task.p.absorbed, source);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint16_t* from =
          panel < kLatentPanels ? absorbed + panel * Panel::kSize : task.at(task.p.rotated, source);
      cp_async_alone(task.memory.query[panel].piece(column, piece), from + piece * kVector);
    }
  }
  task.memory.query_loaded.arrive_after_copies();
}

using Sums = float[kRounds][64];

// A warp's sums pass through the query's memory, so that it stores whole rows.
MLAFUSE_DEVICE void store_sums(const Task& task, const Sums& sums, int group) {
  const int column = upper_column(), lane = threadIdx.x % kWarpSize;
  // Of the 32 pieces of a row that the warpgroup has.
  const auto panel_of = [&](int piece) {
    return (piece / 16 * kValueGroups + group) * kPartPanels + piece / Panel::kPieces % kPartPanels;
  };
  Panel* panels = task.memory.query;
  task.memory.scored.wait(0);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = task.memory.totals[column + 8 * half];
    const float factor = total == 0 ? 0 : reciprocal(total);
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const float* pair = &sums[i / 16][i % 16 * 4 + 2 * half];
      uint4* piece = panels[panel_of(i)].piece(column + 8 * half, i % Panel::kPieces);
      reinterpret_cast<uint32_t*>(piece)[lane % 4] =
          total == 0 ? 0 : pack(Bf16{}, pair[0] * factor, pair[1] * factor);
    }
  }
  sync_warp();
  const int first = column / 16 * 16, panel = panel_of(lane), piece = lane % Panel::kPieces;
  for (int own = first; own < min(first + 16, task.columns()); ++own) {
    uint16_t* to = task.at(task.p.out, own) + panel * Panel::kSize + piece * kVector;
    store(to, *panels[panel].piece(own, piece));
  }
}

MLAFUSE_DEVICE void sum_values(const Task& task, int group) {
  load_query(task, group * kGroupThreads + threadIdx.x % kGroupThreads);
  const int column = upper_column();
  Sums sums{};
  for (uint32_t step = 0; step < task.band.steps; ++step) {
    Signals& signals = task.memory.signals[step % kStages];
    Stage& stage = task.memory.stages[step % kStages];
    signals.weighted.wait(parity_of(step));
    const float upper = signals.factors[column], lower = signals.factors[column + 8];
    if (ballot(upper != 1 || lower != 1)) {
#pragma unroll
      for (int i = 0; i < kRounds * 64; ++i) sums[i / 64][i % 64] *= i / 2 % 2 ? lower : upper;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const Panel* values = stage.panels + (round * kValueGroups + group) * kPartPanels;
      pin(sums[round]);
      wgmma_fence();
      wgmma_by_columns(sums[round], stage.weights(), values);
      wgmma_commit();
      wgmma_wait_all();
      pin(sums[round]);
      if (elect_one()) signals.freed[round].arrive();
    }
  }
  store_sums(task, sums, group);
}

template <Layout kLayout>
__global__ void __launch_bounds__(kThreads, 1) band_kernel(const __grid_constant__ Prefill p) {
#if MLAFUSE_FOR_SM90
  uint8_t* bytes = shared_memory();
  Memory& memory = *reinterpret_cast<Memory*>(bytes + -shared_address(bytes) % alignof(Memory));
  if (threadIdx.x == 0) {
    for (Signals& signals : memory.signals) signals.init();
    memory.query_loaded.init(kValueGroups * kGroupThreads);
    memory.scored.init(kGroupThreads);
  }
  __syncthreads();
  pdl_wait();
  // A request's later tokens have more rows, so they go first.
  const Task task{p, memory, p.bands[gridDim.x - 1 - blockIdx.x]};
  if (!task.band.tokens) return;
  const int group = warp_index() / kGroupWarps;
  if (group == 0) {
    set_registers<kScoreRegisters, kRegisters>();
    score(task);
  } else if (group <= kValueGroups) {
    set_registers<kValueRegisters, kRegisters>();
    sum_values(task, group - 1);
  } else {
    set_registers<kLoadRegisters, kRegisters>();
    if constexpr (kLayout == attention::kPlain) load_wide(task, /*in_copy=*/false);
    else if (task.band.tokens > 1 && p.copy.holds_all()) load_wide(task, /*in_copy=*/true);
    else load_scaled(task);
  }
#endif
}

}  // namespace mlafuse::prefill
