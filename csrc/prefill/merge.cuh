// Merges the selections of a band's tokens into one list of entries, through a hash table.
#pragma once

#include "widen.cuh"

namespace mlafuse::prefill {

constexpr int kMergeThreads = 1024, kMergeWarps = kMergeThreads / kWarpSize;
constexpr int kPicks = kMaxSelection / kMergeThreads;  // of one token, that a thread has
constexpr int kNoSlot = -1;

struct Owner {
  int32_t request, first, tokens;  // of a band
};

template <int kTokens>
struct MergeMemory {
  uint32_t cells[2 * kTokens * kMaxSelection];  // Half at most hold entries, and the others zero.
  uint32_t counts[kMergeWarps];
  uint32_t asked[kMergeThreads];  // some runs that the block has asked for, from 1 on
  uint32_t some_slot;
  Owner band;
};

// Where a request starts within the chunk. The padding after the last counts as one more request.
MLAFUSE_DEVICE int start_of(const Prefill& p, int request) {
  if (request == 0) return 0;
  if (request > p.context.requests) return p.chunk_size();
  return min(max(p.context.starts[request], p.chunk_start) - p.chunk_start, p.chunk_size());
}

// A request's bands are numbered from `start / band_tokens + request`, which needs no prefix sum.
MLAFUSE_DEVICE void find_band(const Prefill& p, int index, Owner& band) {
  for (int request = threadIdx.x; request <= p.context.requests; request += kMergeThreads) {
    const int start = start_of(p, request), end = start_of(p, request + 1);
    const int first = start + (index - (start / p.band_tokens + request)) * p.band_tokens;
    if (start <= first && first < end) band = {request, first, min(p.band_tokens, end - first)};
  }
}

MLAFUSE_DEVICE uint32_t bit_of(int own) { return 1u << (kSlotBits + own / kPicks); }

// A thread's picks as slots. No load is under a branch, so that they are all in flight together.
template <int kOwn>
MLAFUSE_DEVICE void read_slots(int (&slots)[kOwn], const Prefill& p, const Owner& band) {
  const Context& context = p.context;
  const uint32_t width = context.selection_width, page_size = p.cache.page_size;
#pragma unroll
  for (int token = 0; token < kOwn / kPicks; ++token) {
    const int row = p.chunk_start + band.first + min(token, band.tokens - 1);
    const int32_t* picks = context.selection.at<int32_t>(row);
#pragma unroll
    for (int i = 0; i < kPicks; ++i) {
      slots[token * kPicks + i] = picks[min(i * kMergeThreads + threadIdx.x, width - 1)];
    }
  }
  const uint32_t places = context.table.data ? context.table_width : p.cache.pages;
  const uint32_t lane = threadIdx.x % kWarpSize;
  int counted = lane < band.tokens ? width : 0;
  if (context.lengths && counted) {
    counted = min(counted, context.lengths[p.chunk_start + band.first + lane]);
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const bool counts =
        int(i % kPicks * kMergeThreads + threadIdx.x) < shuffle(counted, i / kPicks);
    if (!counts || uint32_t(slots[i]) >= places * page_size) slots[i] = kNoSlot;
  }
  if (!context.table.data) return;
  const int32_t* table = context.table.at<int32_t>(band.request);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t place = uint32_t(max(slots[i], 0)) / page_size, page = table[place];
    const bool exists = (slots[i] != kNoSlot) & (page < uint32_t(p.cache.pages));
    slots[i] = exists ? int((page - place) * page_size + slots[i]) : kNoSlot;
  }
}

// Adds an entry of one token. Returns its cell, or -1 if that token has selected the slot already.
// Neighbouring slots get neighbouring cells, and so other banks. The odd stride reaches every cell.
template <uint32_t kCells>
MLAFUSE_DEVICE int insert(uint32_t (&cells)[kCells], uint32_t entry) {
  const uint32_t slot = entry & kSlotMask, mixed = slot / kCells * 0x9e3779b1u;
  for (uint32_t probe = slot + (mixed >> 17);; probe += (slot / 32 * 0x85ebca6bu >> 17) | 1) {
    uint32_t* cell = cells + probe % kCells;
    const uint32_t found = atomicCAS(cell, 0u, entry);
    if (!found) return probe % kCells;
    if ((found & kSlotMask) == slot) {
      return atomicOr(cell, entry) & entry & ~kSlotMask ? -1 : int(probe % kCells);
    }
  }
}

// The list's order does not depend on the table's: a slot stands where its first token has it.
template <int kTokens>
__global__ void __launch_bounds__(kMergeThreads, kMaxBandTokens / kTokens)
    merge_kernel(const __grid_constant__ Prefill p) {
#if MLAFUSE_FOR_SM90
  auto& memory = *reinterpret_cast<MergeMemory<kTokens>*>(shared_memory());
#pragma unroll
  for (int i = 0; i < sizeof memory.cells / sizeof(uint4); i += kMergeThreads) {
    reinterpret_cast<uint4*>(memory.cells)[i + threadIdx.x] = {};
  }
  memory.asked[threadIdx.x] = 0;
  if (threadIdx.x == 0) memory.band = {};
  __syncthreads();
  pdl_wait();
  find_band(p, blockIdx.x, memory.band);
  __syncthreads();
  const Owner band = memory.band;
  const auto [request, first, tokens] = band;
  if (!tokens || request == p.context.requests) {
    if (threadIdx.x == 0) p.bands[blockIdx.x] = {first, tokens, 0};
    return;
  }

  constexpr int kOwn = kTokens * kPicks;
  int slots[kOwn], cells[kOwn];
  read_slots(slots, p, band);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    cells[i] = slots[i] == kNoSlot ? -1 : insert(memory.cells, slots[i] | bit_of(i));
  }
  __syncthreads();

  uint32_t entries[kOwn], count = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t repeated = slots[i] == kNoSlot ? 0 : slots[i] | bit_of(i);
    const uint32_t entry = cells[i] < 0 ? repeated : memory.cells[cells[i]];
    entries[i] = entry & ~kSlotMask & (bit_of(i) - 1) ? 0 : entry;
    count += entries[i] != 0;
  }
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  count = warp_sum(count);
  if (lane == 0) memory.counts[warp] = count;
  __syncthreads();

  const int total = warp_sum(memory.counts[lane]);
  uint32_t* list = p.entries + int64_t(first) * p.room();
  int next = warp_sum(lane < warp ? memory.counts[lane] : 0);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t kept = ballot(entries[i]);
    const int place = next + __popc(kept & ((1u << lane) - 1));
    if (entries[i]) list[place] = entries[i];
    if (entries[i] && place == 0) memory.some_slot = entries[i] & kSlotMask;
    next += __popc(kept);
  }
  __syncthreads();
  // The last step is filled with a row that is live, as any other might hold NaN.
  const int steps = (total + kStepRows - 1) / kStepRows, spare = total + threadIdx.x;
  if (spare < steps * kStepRows) list[spare] = memory.some_slot;
  if (threadIdx.x == 0) p.bands[blockIdx.x] = {first, tokens, steps};

  if (!p.copy.rows || tokens == 1) return;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const uint32_t slot = entries[i] & kSlotMask, mark = slot / kRunRows + 1;
    if (entries[i] && atomicExch(memory.asked + mark % kMergeThreads, mark) != mark) {
      ask_for_run(p.copy, slot);
    }
  }
#endif
}

}  // namespace mlafuse::prefill
