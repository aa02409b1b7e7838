// The warpgroup that gathers a band's rows into shared memory, as bfloat16.
#pragma once

#include "stages.cuh"
#include "widen.cuh"

namespace mlafuse::prefill {

constexpr int kPassRows = kGroupThreads / Panel::kPieces, kOwnRows = kStepRows / kPassRows;

// Eight lanes read 128 bytes of a row together. A thread has one piece of that, in kOwnRows rows.
class Gatherer {
 public:
  const uint32_t first_row, piece;
  const uint8_t* rows[kOwnRows];  // in the cache or its copy, at the thread's piece

  MLAFUSE_DEVICE Gatherer(const Task& task, uint32_t first_row, uint32_t piece)
      : first_row(first_row), piece(piece), task(task) {
    fetch_entries(0);
  }

  MLAFUSE_DEVICE uint32_t row(int own) const { return first_row + own * kPassRows; }

  // Steps come in order, as each fetches the entries of the next.
  MLAFUSE_DEVICE void locate(int step, bool in_copy = false) {
    const Cache& cache = task.p.cache;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const uint32_t slot = entries[i] & kSlotMask, size = cache.page_size;
      rows[i] = in_copy ? row_in_copy(task.p.copy, slot)
                        : cache.rows.at<uint8_t>(slot / size, slot % size);
      rows[i] += piece * sizeof(uint4);
    }
    fetch_entries(step + 1);
  }

  MLAFUSE_DEVICE void copy(Panel& panel, int offset) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) cp_async_alone(panel.piece(row(i), piece), rows[i] + offset);
  }

 private:
  const Task& task;
  uint32_t entries[kOwnRows]{};

  MLAFUSE_DEVICE void fetch_entries(int step) {
    if (step >= task.band.steps) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) entries[i] = task.entries(step)[row(i)];
  }
};

MLAFUSE_DEVICE void load_wide(const Task& task, bool in_copy) {
  const uint32_t thread = threadIdx.x % kGroupThreads;
  Gatherer gatherer(task, thread / Panel::kPieces, thread % Panel::kPieces);
  for (uint32_t step = 0; step < task.band.steps; ++step) {
    Signals& signals = task.memory.signals[step % kStages];
    gatherer.locate(step, in_copy);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel % kPartPanels == 0) wait_until_free(signals, step, panel / kPartPanels);
      gatherer.copy(task.memory.stages[step % kStages].panels[panel], panel * 2 * Panel::kSize);
      if (panel % kPartPanels == kPartPanels - 1 || panel == kLatentPanels) {
        signals.loaded[panel / kPartPanels].arrive_after_copies();
      }
    }
  }
  cp_async_wait_all();
}

// A step's latents wait in registers until its stage is free. A part has one scale.
MLAFUSE_DEVICE void load_scaled(const Task& task) {
  static_assert(kPartPanels * Panel::kSize == attention::kScaleWidth);
  // A piece of FP8 becomes two. Eight lanes store together, so they take four pieces each from two
  // rows, whose swizzles then keep them in different banks.
  const uint32_t thread = threadIdx.x % kGroupThreads;
  Gatherer gatherer(task, thread / 16 * 2 + thread / 4 % 2, thread / 8 % 2 * 4 + thread % 4);
  const uint32_t piece = gatherer.piece;
  for (uint32_t step = 0; step < task.band.steps; ++step) {
    Signals& signals = task.memory.signals[step % kStages];
    Panel* panels = task.memory.stages[step % kStages].panels;
    uint4 codes[kLatentParts][kOwnRows];
    Quad scales[kOwnRows];
    gatherer.locate(step);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const uint8_t* row = gatherer.rows[i] - piece * sizeof(uint4);
      scales[i] = load_quad(reinterpret_cast<const float*>(row + ScaledRow::kScales));
    }
#pragma unroll
    for (int part = 0; part < kLatentParts; ++part) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        codes[part][i] = load(gatherer.rows[i] + part * attention::kScaleWidth);
      }
    }
#pragma unroll
    for (int part = 0; part < kLatentParts; ++part) {
      wait_until_free(signals, step, part);
      if (part == kLatentParts - kValueGroups) {
        gatherer.copy(panels[kLatentPanels], ScaledRow::kRope);
        signals.loaded[kLatentParts].arrive_after_copies();
      }
      Panel& panel = panels[part * kPartPanels + piece / 4];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const SplitScale scale(scales[i].value[part]);
        const uint4 own = codes[part][i];
        *panel.piece(gatherer.row(i), piece % 4 * 2) = scale.times(own.x, own.y);
        *panel.piece(gatherer.row(i), piece % 4 * 2 + 1) = scale.times(own.z, own.w);
      }
      fence_proxy_async();  // Without it, wgmma overtakes these stores.
      signals.loaded[part].arrive();
    }
  }
  cp_async_wait_all();
}

}  // namespace mlafuse::prefill
