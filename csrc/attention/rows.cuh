// The cache's layouts, and the loader that gathers a unit's rows into a ring in shared memory.
#pragma once

#include <climits>

#include "schedule.cuh"

namespace mlafuse::attention {

constexpr int kStages = 4;  // tiles in the ring: one in use, one arriving, and two in flight
constexpr int kRowLanes = kThreads / kTileRows;  // that copy one row together
constexpr int kScaleWidth = 128;                 // latent values that share a scale in kScaled

template <Layout kLayout>
struct Row {
  static constexpr bool kNarrow = kLayout != kPlain, kNarrowRope = kLayout == kFp8;
  static constexpr int kValueBytes = kNarrow ? 1 : 2, kScales = kLatentWidth * kValueBytes;
  static constexpr int kRope = kScales + (kLayout == kScaled ? kLatentWidth / kScaleWidth * 4 : 0);
  static constexpr int kBytes = kRope + kRopeWidth * (kNarrowRope ? 1 : 2);
  static constexpr int kPitch = kBytes | 16;  // An odd multiple of 16 has no bank conflicts.

  // The row's lanes call this. Without a source the row is zeros, whatever the cache holds.
  static MLAFUSE_DEVICE void copy(uint8_t* tile, const uint8_t* from, bool present) {
    const int first = threadIdx.x % kRowLanes * sizeof(uint4);
    uint8_t* to = tile + threadIdx.x / kRowLanes * kPitch;
#pragma unroll
    for (int step = 0; step < kBytes; step += kRowLanes * sizeof(uint4)) {
      if (step + first < kBytes) cp_async_or_zero(to + step + first, from + step + first, present);
    }
  }
};

// A row's address takes up to two dependent loads, of the selection and of the table. So a row's
// lanes look up a round of kRowLanes tiles at once, each for one tile, and one round ahead.
template <Layout kLayout>
class Loader {
 public:
  static constexpr int kTileBytes = kTileRows * Row<kLayout>::kPitch;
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
      const int phase = next % kRowLanes, stage = next % kStages;
      if (phase == 0) {
        offset = offset_of_page();
        index = index_in_round(next + kRowLanes);
      } else if (phase == kRowLanes / 2) {
        page = page_of_index();
      }
      const int64_t own = shuffle(offset, threadIdx.x % kWarpSize / kRowLanes * kRowLanes + phase);
      const uint8_t* from = p.cache.rows.at<uint8_t>(0) + (own < 0 ? 0 : own);
      Row<kLayout>::copy(ring + stage * kTileBytes, from, own >= 0);
      if (threadIdx.x % kRowLanes == 0) {
        positions[stage][threadIdx.x / kRowLanes] = own < 0 ? kAbsent : first + next * kTileRows;
      }
      ++next;
    }
    cp_async_commit();
  }

 private:
  const Attention& p;
  const int token, request, first, end, tiles;
  int index, page, next = 0;  // An index or a page is negative where there is no row.
  int64_t offset = 0;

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

  MLAFUSE_DEVICE int64_t offset_of_page() const {
    if (uint32_t(page) >= uint32_t(p.cache.pages)) return -1;
    return page * p.cache.rows.outer + uint32_t(index) % p.cache.page_size * p.cache.rows.inner;
  }
};

}  // namespace mlafuse::attention
