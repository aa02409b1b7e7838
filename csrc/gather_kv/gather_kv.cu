// Widens the live rows of an FP8 cache into the same slots of a 16-bit one.
//
// How many rows are live is read on the device, so the grid is fixed and strides over them.

#include "../common/entry.cuh"
#include "../common/shapes.cuh"
#include "../common/vector.cuh"

namespace mlafuse {

struct GatherKv {
  View cache, out;  // [pages, page_size, width]
  View table;       // int32 [requests, table_width]: each request's pages
  Indices starts;   // [requests + 1]: how many tokens precede each request
  int32_t table_width, pages, page_size, width, fnuz, fp16;

  MLAFUSE_DEVICE uint32_t page_of(uint32_t row) const {
    return page_size == 1 ? row : row / page_size;
  }

  // The slot of the live token `index`, or -1 where the table names none.
  MLAFUSE_DEVICE int64_t slot_of(int64_t index) const {
    int request = 0;
    for (int end = starts.length - 1; end - request > 1;) {
      const int middle = (request + end) / 2;
      if (starts[middle] <= index) {
        request = middle;
      } else {
        end = middle;
      }
    }
    const uint32_t token = index - starts[request], entry = page_of(token);
    if (entry >= uint32_t(table_width)) return -1;
    const int32_t page = *table.at<int32_t>(request, entry);
    return page < 0 || page >= pages ? -1 : int64_t(page) * page_size + (token - entry * page_size);
  }
};

constexpr int kGatherThreads = 256;
constexpr int kGatherBlocks = 4 * 132;  // four for each SM of an H100
constexpr int kRowVectors = (kLatentWidth + kRopeWidth) / kVector;  // a whole row is in flight
// A small gather gives each row a warp, for latency. One that outgrows the grid uses fewer lanes.
constexpr int kLargeGatherLanes = 8;

// Exact. A code's bits, moved to the top of a float's fields, lack only the exponent's bias.
template <bool kFnuz>
MLAFUSE_DEVICE Floats decode_fp8(uint2 codes) {
#ifdef MLAFUSE_WIDENS_FP8
  if constexpr (!kFnuz) {
    const uint2 low = widen_fp8(codes.x), high = widen_fp8(codes.y);
    return widen<Fp16>({low.x, low.y, high.x, high.y});
  }
#endif
  const float rebias = kFnuz ? 0x1p119f : 0x1p120f;
  const uint32_t nan_mask = kFnuz ? 0xff000000u : 0x7f000000u;
  const uint32_t nan_code = kFnuz ? 0x80000000u : 0x7f000000u;
  Floats x;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const uint32_t top = (i < 4 ? codes.x : codes.y) << (24 - i % 4 * 8);
    const float value = __uint_as_float(int32_t(top) >> 4 & 0x87f00000u) * rebias;
    x[i] = (top & nan_mask) == nan_code ? __uint_as_float(0x7fc00000u) : value;
  }
  return x;
}

// kLanes threads share a row. Requests with a common prefix list its rows repeatedly, so there may
// be more live tokens than slots. With `whole`, every slot is widened once instead.
template <class T, bool kFnuz, int kLanes>
MLAFUSE_DEVICE void widen_rows(const GatherKv& p, int64_t count, bool whole) {
  constexpr int kStep = kLanes * kVector, kVectors = (kRowVectors + kLanes - 1) / kLanes;
  constexpr int kRows = kGatherThreads / kLanes;
  const int64_t first = blockIdx.x * kRows + threadIdx.x / kLanes;
  for (int64_t index = first; index < count; index += gridDim.x * kRows) {
    const int64_t slot = whole ? index : p.slot_of(index);
    if (slot < 0) continue;
    const uint32_t page = p.page_of(slot), row = slot - page * p.page_size;
    const uint8_t* from = p.cache.at<uint8_t>(page, row);
    uint16_t* to = p.out.at<uint16_t>(page, row);
    for (int base = threadIdx.x % kLanes * kVector; base < p.width; base += kVectors * kStep) {
      uint2 codes[kVectors]{};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int column = base + v * kStep;
        if (column < p.width) codes[v] = *reinterpret_cast<const uint2*>(from + column);
      }
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int column = base + v * kStep;
        if (column < p.width) store(to + column, narrow<T>(decode_fp8<kFnuz>(codes[v])));
      }
    }
  }
}

template <class T, bool kFnuz>
__global__ void __launch_bounds__(kGatherThreads) gather_kv_kernel(const GatherKv p) {
  constexpr int kWarps = kGatherThreads / kWarpSize;
  // Prefetches as if every row were the first request's: a batch of one is bound by latency.
  const uint32_t token = blockIdx.x * kWarps + threadIdx.x / kWarpSize, entry = p.page_of(token);
  const bool listed = entry < uint32_t(p.table_width);
  if (listed) prefetch_l2(p.table.at<int32_t>(0, entry));
  pdl_wait();
  const uint32_t page = listed ? *p.table.at<int32_t>(0, entry) : -1;
  const int64_t capacity = int64_t(p.pages) * p.page_size, live = p.starts[p.starts.length - 1];
  const int column = threadIdx.x % kWarpSize * 32;
  if (token < p.starts[1] && page < uint32_t(p.pages) && column < p.width) {
    prefetch_l2(p.cache.at<uint8_t>(page, token - entry * p.page_size) + column);
  }
  const bool whole = live >= capacity;
  const int64_t count = whole ? capacity : live;
  if (count <= gridDim.x * kWarps) {
    pdl_launch_dependents();
    widen_rows<T, kFnuz, kWarpSize>(p, count, whole);
  } else {
    widen_rows<T, kFnuz, kLargeGatherLanes>(p, count, whole);
  }
}

inline const char* gather_kv(const GatherKv& p, const Stream& stream) {
  const int64_t most = int64_t(p.starts.length - 1) * p.table_width * p.page_size;
  if (most == 0 || p.pages == 0) return nullptr;
  constexpr void (*kKernels[][2])(GatherKv) = {
      {gather_kv_kernel<Bf16, false>, gather_kv_kernel<Bf16, true>},
      {gather_kv_kernel<Fp16, false>, gather_kv_kernel<Fp16, true>}};
  const int64_t wanted = ceil_div(most, kGatherThreads / kWarpSize);
  const int blocks = wanted < kGatherBlocks ? wanted : kGatherBlocks;
  return launch(kKernels[p.fp16][p.fnuz], dim3(blocks), kGatherThreads, stream, p);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(gather_kv, GatherKv)
