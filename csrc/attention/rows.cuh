// The cache's layouts, and the loader that gathers a unit's rows into a ring in shared memory.
#pragma once

#include <climits>

#include "schedule.cuh"

namespace mlafuse::attention {

constexpr int kStages = 4;  // tiles in the ring: one in use, one arriving, and two in flight
constexpr int kRowLanes = kThreads / kTileRows;  // that copy one row together
constexpr int kScaleWidth = 128;                 // latent values that share a scale in kScaled

static __device__ uint4 kZeroRow[(kLatentWidth + kRopeWidth) / kVector];

template <Layout kLayout>
struct Row {
  static constexpr bool kNarrow = kLayout != kPlain, kNarrowRope = kLayout == kFp8;
  static constexpr int kValueBytes = kNarrow ? 1 : 2, kScales = kLatentWidth * kValueBytes;
  static constexpr int kRope = kScales + (kLayout == kScaled ? kLatentWidth / kScaleWidth * 4 : 0);
  static constexpr int kBytes = kRope + kRopeWidth * (kNarrowRope ? 1 : 2);

  // Padding would shift a copy against its source's lines, which triples its cost. So the 16-byte
  // pieces of a row trade places instead, within the largest power of two that divides its size.
  static constexpr int kSpan = kBytes & -kBytes, kSwizzled = kSpan - sizeof(uint4);

  // Where `own + fixed` bytes into a row lie in a tile. The two have no bit in common.
  static MLAFUSE_DEVICE int place(uint32_t row, int own, int fixed = 0) {
    const int swizzle = row / (128 / kSpan) * sizeof(uint4) & kSwizzled;
    return row * kBytes + (own ^ swizzle ^ (fixed & kSwizzled)) + (fixed & ~kSwizzled);
  }

  // The row's lanes call this. Without a source the row is zeros, whatever the cache holds.
  static MLAFUSE_DEVICE void copy(uint8_t* tile, const uint8_t* row) {
    const int first = threadIdx.x % kRowLanes * sizeof(uint4);
    const uint8_t* from = (row ? row : reinterpret_cast<const uint8_t*>(kZeroRow)) + first;
    uint8_t* to = tile + place(threadIdx.x / kRowLanes, first);
#pragma unroll
    for (int step = 0; step < kBytes; step += kRowLanes * sizeof(uint4)) {
      if (step + first < kBytes) cp_async_alone(to + step, from + step);
    }
  }
};

// A row's address takes up to two dependent loads, of the selection and of the table. So a row's
// lanes look up a round of kRowLanes tiles at once, each for one tile, and one round ahead.
template <Layout kLayout>
class Loader {
 public:
  static constexpr int kTileBytes = kTileRows * Row<kLayout>::kBytes;
  static constexpr int kAbsent = INT_MAX;  // the position of a row that does not count

  using Positions = int[kStages][kTileRows];

  MLAFUSE_DEVICE Loader(const Attention& p, int token, const Unit& unit, int first_tile, int tiles)
      : p(p),
        token(token),
        request(unit.request),
        first(first_tile * kTileRows + threadIdx.x / kRowLanes),
        end(min(unit.length, (first_tile + tiles) * kTileRows)),
        tiles(tiles),
        index(index_in_round(0)),
        page(page_of_index()) {}

  // Starts the next tile's copies as one group, which is empty past the last tile.
  MLAFUSE_DEVICE void issue(uint8_t* ring, Positions& positions) {
    if (next < tiles) {
      const int phase = uint32_t(next) % kRowLanes, stage = uint32_t(next) % kStages;
      if (phase == 0) {
        row = row_in_page();
        index = index_in_round(next + kRowLanes);
      } else if (phase == kRowLanes / 2) {
        page = page_of_index();
      }
      const int holder = threadIdx.x % kWarpSize / kRowLanes * kRowLanes + phase;
      const auto* own = reinterpret_cast<const uint8_t*>(shuffle(uint64_t(row), holder));
      Row<kLayout>::copy(ring + stage * kTileBytes, own);
      if (threadIdx.x % kRowLanes == 0) {
        positions[stage][threadIdx.x / kRowLanes] = own ? first + next * kTileRows : kAbsent;
      }
      ++next;
    }
    cp_async_commit();
  }

 private:
  const Attention& p;
  const int token, request, first, end, tiles;
  int index, page, next = 0;  // An index or a page is negative where there is no row.
  const uint8_t* row = nullptr;

  MLAFUSE_DEVICE int index_in_round(int first_tile) const {
    const int position = first + (first_tile + threadIdx.x % kRowLanes) * kTileRows;
    const View& selection = p.context.selection;
    if (position >= end) return -1;
    return selection.data ? selection.at<int32_t>(token)[position] : position;
  }

  MLAFUSE_DEVICE int page_of_index() const {
    if (index < 0) return -1;
    const int place = uint32_t(index) / p.cache.page_size;
    if (!p.context.table.data) return place;
    return place < p.context.table_width ? p.context.table.at<int32_t>(request)[place] : -1;
  }

  MLAFUSE_DEVICE const uint8_t* row_in_page() const {
    if (uint32_t(page) >= uint32_t(p.cache.pages)) return nullptr;
    return p.cache.rows.at<uint8_t>(page, uint32_t(index) % p.cache.page_size);
  }
};

}  // namespace mlafuse::attention
