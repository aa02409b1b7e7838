// Widens the live rows of an FP8 cache into the same slots of a 16-bit one.
//
// How many rows are live is read on the device, so the grid is fixed and strides over them.
#pragma once

#include "entry.cuh"
#include "vector.cuh"

namespace mlafuse {

struct GatherKv {
  View cache, out;  // [pages, page_size, width]
  View table;       // int32 [requests, table_width]: each request's pages
  Indices starts;   // [requests + 1]: how many tokens precede each request
  int32_t table_width, pages, page_size, width, fnuz, fp16;

  // The slot of the live token `index`, or -1 where the table names none.
  MLAFUSE_DEVICE int64_t slot_of(int64_t index) const {
    int request = 0;
    for (int end = starts.count - 1; end - request > 1;) {
      const int middle = (request + end) / 2;
      if (starts[middle] <= index) {
        request = middle;
      } else {
        end = middle;
      }
    }
    const uint32_t token = index - starts[request], entry = token / page_size;
    if (entry >= uint32_t(table_width)) return -1;
    const int32_t page = *table.at<int32_t>(request, entry);
    return page < 0 || page >= pages ? -1 : int64_t(page) * page_size + (token - entry * page_size);
  }
};

constexpr int kGatherThreads = 256, kGatherBlocks = 768;
constexpr int kRowLanes = 8;
constexpr int kGatherVectors = 9;  // in flight at once: a lane's share of 576 values
constexpr int kGatherRows = kGatherThreads / kRowLanes;

// Exact. A code's bits, moved to the top of a float's fields, lack only the exponent's bias.
MLAFUSE_DEVICE Floats decode_fp8(uint2 codes, bool fnuz) {
  const float rebias = fnuz ? 0x1p119f : 0x1p120f;
  const uint32_t nan_mask = fnuz ? 0xff000000u : 0x7f000000u;
  const uint32_t nan_code = fnuz ? 0x80000000u : 0x7f000000u;
  Floats x;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const uint32_t top = (i < 4 ? codes.x : codes.y) << (24 - i % 4 * 8);
    const float value = __uint_as_float(int32_t(top) >> 4 & 0x87f00000u) * rebias;
    x[i] = (top & nan_mask) == nan_code ? __uint_as_float(0x7fc00000u) : value;
  }
  return x;
}

template <class T>
MLAFUSE_DEVICE void widen_row(const GatherKv& p, uint32_t slot, int lane) {
  constexpr int kStep = kRowLanes * kVector;
  const uint32_t page = slot / p.page_size, row = slot - page * p.page_size;
  const uint8_t* from = p.cache.at<uint8_t>(page, row);
  uint16_t* to = p.out.at<uint16_t>(page, row);
  for (int base = lane * kVector; base < p.width; base += kGatherVectors * kStep) {
    uint2 codes[kGatherVectors]{};
#pragma unroll
    for (int v = 0; v < kGatherVectors; ++v) {
      const int column = base + v * kStep;
      if (column < p.width) codes[v] = *reinterpret_cast<const uint2*>(from + column);
    }
#pragma unroll
    for (int v = 0; v < kGatherVectors; ++v) {
      const int column = base + v * kStep;
      if (column < p.width) store(to + column, narrow<T>(decode_fp8(codes[v], p.fnuz)));
    }
  }
}

struct GatherKvGrid {
  GatherKv params;
  int32_t rows;  // that all blocks take in one pass
};

template <class T>
__global__ void __launch_bounds__(kGatherThreads) gather_kv_kernel(const GatherKvGrid grid) {
  const GatherKv& p = grid.params;
  await_previous_kernel();
  const int64_t capacity = int64_t(p.pages) * p.page_size, live = p.starts[p.starts.count - 1];
  // Requests that share a prefix name its rows again and again. Then the whole cache is less.
  const bool whole = live >= capacity;
  const int64_t first = blockIdx.x * kGatherRows + threadIdx.x / kRowLanes;
  for (int64_t index = first; index < (whole ? capacity : live); index += grid.rows) {
    const int64_t slot = whole ? index : p.slot_of(index);
    if (slot >= 0) widen_row<T>(p, slot, threadIdx.x % kRowLanes);
  }
}

inline const char* gather_kv(const GatherKv& p, const Queue& queue) {
  const int64_t most = int64_t(p.starts.count - 1) * p.table_width * p.page_size;
  if (most == 0 || p.pages == 0) return nullptr;
  const int64_t wanted = ceil_div(most, kGatherRows);
  const int blocks = wanted < kGatherBlocks ? wanted : kGatherBlocks;
  const auto kernel = p.fp16 ? gather_kv_kernel<Fp16> : gather_kv_kernel<Bf16>;
  return launch(kernel, dim3(blocks), kGatherThreads, queue, GatherKvGrid{p, blocks * kGatherRows});
}

}  // namespace mlafuse

MLAFUSE_ENTRY(gather_kv, mlafuse::GatherKv, mlafuse::gather_kv)
