// Gathers a block's share of the rows into a ring in shared memory.
#pragma once

#include "../sm90/small_copy.cuh"
#include "arguments.cuh"

namespace mlafuse::window {

constexpr int kStages = 3;  // tiles in the ring: one in use, and two in flight

// A row's values are as many bytes as a row of the fp8 layout, and lie in shared memory as one.
using Row = attention::Row<attention::kFp8>;
static_assert(Row::kBytes == kV4ValueBytes && sizeof(uint2) == kV4ScaleBytes);

// A row that is not live is all zeros, scales included, whatever the cache holds. A band past the
// share's end has no values.
struct alignas(128) Tile {
  uint8_t values[kTileBands][kBandRows * Row::kBytes];
  uint2 scales[kTileRows];
  uint8_t live[kTileRows];
};

// A row's address takes up to two dependent loads, of its index and of the table. So the eight
// lanes that copy a row look up a round of eight bands at once, each for one, and a round ahead.
class Loader {
 public:
  MLAFUSE_DEVICE Loader(const Attention& p, const Share& share) : p(p), share(share) {}

  // Finds the first round's rows.
  MLAFUSE_DEVICE void start() {
    read_index(0);
    read_page();
    locate();
  }

  // Has L2 fetch those rows. It is a hint only, so it may precede pdl_wait.
  MLAFUSE_DEVICE void prefetch() const {
    if (!values) return;
#pragma unroll
    for (int byte = 0; byte < Row::kBytes; byte += 64) prefetch_l2(values + byte);
    prefetch_l2(scales);
  }

  // Starts the next tile's copies as one group, which is empty past the last tile.
  MLAFUSE_DEVICE void issue(Tile (&ring)[kStages]) {
    if (next * kTileBands < share.bands()) {
      const int phase = next % kRoundTiles;
      copy(ring[next % kStages], phase);
      if (phase == 0) read_index((next + kRoundTiles) * kTileBands);
      if (phase == kRoundTiles / 2) read_page();
      if (phase == kRoundTiles - 1) locate();
      ++next;
    }
    cp_async_commit();
  }

 private:
  static constexpr int kRowLanes = attention::kRowLanes, kRoundTiles = kRowLanes / kTileBands;

  const Attention& p;
  const Share& share;
  const int own_band = threadIdx.x % kRowLanes, own_row = threadIdx.x / kRowLanes;
  uint32_t next = 0;
  // The row that is being looked up. Its index or its page is negative where there is none.
  bool pooled = false;
  int index = -1, page = -1, row_in_page = 0;
  // This round's row, or null.
  const uint8_t *values = nullptr, *scales = nullptr;

  MLAFUSE_DEVICE int page_size() const { return pooled ? p.pooled.page_size : p.window.page_size; }

  MLAFUSE_DEVICE void read_index(int first_band) {
    const int place = share.first + (first_band + own_band) * kBandRows + own_row;
    pooled = place >= share.window_rows;
    index = -1;
    if (place >= share.end) return;
    const int32_t* from = pooled ? p.pooled.indices.at<int32_t>(share.token) - share.window_rows
                                 : p.window.indices.at<int32_t>(share.token);
    index = from[place];
  }

  MLAFUSE_DEVICE void read_page() {
    page = -1;
    if (index < 0) return;
    page = uint32_t(index) / page_size();
    row_in_page = index - page * page_size();
    if (!pooled || !p.pooled.table.data) return;
    page = page < p.pooled.table_width ? p.pooled.table.at<int32_t>(share.request)[page] : -1;
  }

  MLAFUSE_DEVICE void locate() {
    values = nullptr;
    if (uint32_t(page) >= uint32_t(pooled ? p.pooled.pages : p.window.pages)) return;
    const int64_t row = row_in_page;
    const uint8_t* start =
        pooled ? p.pooled.values.at<uint8_t>(page) : p.window.values.at<uint8_t>(page);
    values = start + row * kV4ValueBytes;
    scales = start + int64_t(page_size()) * kV4ValueBytes + row * kV4ScaleBytes;
  }

  MLAFUSE_DEVICE void copy(Tile& tile, int phase) const {
#pragma unroll
    for (int band = 0; band < kTileBands; ++band) {
      if (next * kTileBands + band >= share.bands()) break;
      const int holder = threadIdx.x % kWarpSize - own_band + phase * kTileBands + band;
      Row::copy(tile.values[band], reinterpret_cast<uint8_t*>(shuffle(uint64_t(values), holder)));
    }
    if (own_band / kTileBands != phase) return;
    const int row = own_band % kTileBands * kBandRows + own_row;
    tile.live[row] = values != nullptr;
    if (values) cp_async_small(&tile.scales[row], scales);
    else tile.scales[row] = {};
  }
};

}  // namespace mlafuse::window
