// The second kernel: combines the partial results, and multiplies them by W_UV.
//
// A cluster takes one head of up to 16 tokens. Each of its blocks combines one slice of the latent,
// so that no partial result is read twice, and multiplies it by those rows of W_UV. Warp i sends
// its products to block i, which adds them in the order of the blocks.
#pragma once

#include "schedule.cuh"

namespace mlafuse::attention {

constexpr int kClusterBlocks = kWarps;
constexpr int kTeamLanes = kSliceWidth / 4, kTeams = kThreads / kTeamLanes;
constexpr int kClusterTokens = kTeams;
constexpr int kValueStep = kWarps * 16;  // A head's width is a multiple of this.

// A softmax over some rows: their largest score, and the sums of their weights and of four values.
struct Partial {
  float largest = kNoScore, total = 0;
  Quad sums{};

  // Takes every `step`-th entry from `first` on. `read(index, softmax, terms)` fetches one.
  template <class Read>
  MLAFUSE_DEVICE void merge(int first, int end, int step, Read read) {
    constexpr int kAhead = 4;
#pragma unroll 1
    for (; first < end; first += kAhead * step) {
      float2 softmaxes[kAhead];
      Quad terms[kAhead]{};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        softmaxes[i] = {kNoScore, 0};
        if (first + i * step < end) read(first + i * step, softmaxes[i], terms[i]);
      }
      const float earlier = largest;
#pragma unroll
      for (int i = 0; i < kAhead; ++i) largest = fmaxf(largest, softmaxes[i].x);
      const float shrink = fast_exp(earlier - largest);
      total *= shrink;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums.value[j] *= shrink;
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const float weight = fast_exp(softmaxes[i].x - largest);
        total = fmaf(softmaxes[i].y, weight, total);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums.value[j] = fmaf(terms[i].value[j], weight, sums.value[j]);
      }
    }
  }
};

struct ValuesMemory {
  static constexpr int kSteps = kSliceWidth / 16;

  struct alignas(16) Fixed {
    Quad sums[kTeams][kTeamLanes];
    uint16_t attended[kClusterTokens][kSliceWidth + kVector];
    float2 softmaxes[kTeams];
    Mbarrier delivered;
    Schedule schedule;
  };

  int row_tiles;  // of W_UV, that a warp multiplies by
  SharedLayout layout;
  int fixed, w_uv, inbox;

  __host__ __device__ ValuesMemory(const Attention& p)
      : row_tiles(p.value_width / kValueStep),
        fixed(layout.take(sizeof(Fixed))),
        w_uv(layout.take(row_tiles * kSteps * kThreads * sizeof(uint4))),
        inbox(layout.take(row_tiles * 2 * kClusterBlocks * kWarpSize * sizeof(Quad))) {}
};

struct ValuesBlock {
  static constexpr int kSteps = ValuesMemory::kSteps;

  // The partial results of one head of one token, `count` slots in a row.
  struct Run {
    int first, count;
  };

  const Attention& p;
  const ValuesMemory memory{p};
  ValuesMemory::Fixed& fixed = *reinterpret_cast<ValuesMemory::Fixed*>(shared_memory());
  uint4* const w_uv = reinterpret_cast<uint4*>(shared_memory() + memory.w_uv);
  Quad* const inbox = reinterpret_cast<Quad*>(shared_memory() + memory.inbox);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int rank = blockIdx.x % kClusterBlocks, head = blockIdx.x / kClusterBlocks % p.heads;
  const int first_token = blockIdx.x / kClusterBlocks / p.heads * kClusterTokens;
  const int tokens = min(kClusterTokens, p.tokens - first_token);
  const int products = (tokens + kTileColumns - 1) / kTileColumns * memory.row_tiles;
  const int tile_shift = memory.row_tiles - 1;  // There are one or two, so it is also their mask.
  // With few tokens, several teams share one.
  const int team = threadIdx.x / kTeamLanes, part = threadIdx.x % kTeamLanes;
  const int ways = kTeams / tokens, way = team % ways;

  // All that came before the op is complete or settled, so only the partial results need the wait.
  MLAFUSE_DEVICE void run() const {
    if (threadIdx.x == 0) fixed.delivered.init(1);
    copy_w_uv();
    if (p.overlap_next) pdl_launch_dependents();
    const int share = fixed.schedule.build(p);
    if (threadIdx.x == 0) {
      fixed.delivered.arrive_expect_tx(products * kClusterBlocks * kWarpSize * sizeof(Quad));
    }
    const Run own = team < ways * tokens ? run_of(first_token + team / ways, share) : Run{};
    sync_cluster();

    pdl_wait();
    gather(own);
    __syncthreads();
    if (team < tokens) normalise();
    cp_async_wait_all();
    __syncthreads();
    pdl_launch_dependents();
    multiply_and_send();
    fixed.delivered.wait(0);
    if (warp < products) add_and_write();
  }

 private:
  // The block's slice of W_UV keeps its order, in rows of 2^row_shift() vectors.
  MLAFUSE_DEVICE int row_shift() const { return p.by_value ? 3 : 4 + tile_shift; }

  // A row's vectors trade places, against bank conflicts.
  MLAFUSE_DEVICE uint4* w_uv_at(uint32_t row, int vector) const {
    return w_uv + (row << row_shift()) + (vector ^ row % 8);
  }

  MLAFUSE_DEVICE void copy_w_uv() const {
    const int vector = threadIdx.x & ((1 << row_shift()) - 1), first = rank * kSliceWidth;
    const uint16_t* from = p.w_uv.at<uint16_t>(head, p.by_value ? 0 : first) + vector * kVector +
                           (p.by_value ? first : 0);
#pragma unroll 4
    for (int i = 0; i < memory.row_tiles * kSteps; ++i) {
      const uint32_t row = (i * kThreads + threadIdx.x) >> row_shift();
      cp_async(w_uv_at(row, vector), from + row * p.w_uv.inner);
    }
  }

  // A token of no unit, or with no rows, has none.
  MLAFUSE_DEVICE Run run_of(int token, int share) const {
#pragma unroll 1
    for (int later = 0; later < p.split.span && later <= token; ++later) {
      const Unit unit = fixed.schedule.units[token - later];
      if (unit.tokens <= later || !unit.length) continue;
      const int start = fixed.schedule.starts[token - later], block = start / share;
      return {(block + token - later) * p.columns() + later * p.heads + head,
              (start + unit.tiles() - 1) / share - block + 1};
    }
    return {};
  }

  MLAFUSE_DEVICE void gather(const Run& run) const {
    Partial partial;
    partial.merge(way, run.count, ways, [&](int slot, float2& softmax, Quad& terms) {
      const int index = run.first + slot * p.columns();
      softmax = p.softmaxes[index];
      terms = load_quad(p.partials + index * kLatentWidth + rank * kSliceWidth + 4 * part);
    });
    fixed.sums[team][part] = partial.sums;
    if (part == 0) fixed.softmaxes[team] = {partial.largest, partial.total};
  }

  MLAFUSE_DEVICE void normalise() const {
    Partial partial;
    partial.merge(team * ways, (team + 1) * ways, 1, [&](int other, float2& softmax, Quad& terms) {
      softmax = fixed.softmaxes[other], terms = fixed.sums[other][part];
    });
    const float factor = partial.total == 0 ? 0 : reciprocal(partial.total);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = partial.sums.value[i] * factor;
      fixed.attended[team][p.latent_at(4 * part + i)] = pack(Bf16{}, value, 0);
    }
  }

  // A column without a token repeats the last one, and its sums are dropped.
  MLAFUSE_DEVICE void multiply_and_send() const {
#pragma unroll 1
    for (int product = 0; product < products; ++product) {
      const int token = min((product >> tile_shift) * kTileColumns + lane % 8, tokens - 1);
      const int tile = warp * memory.row_tiles + (product & tile_shift);
      const auto weights = [&](int step) {
        const int values = 2 * tile + lane / 8 % 2, latents = 2 * step + lane / 16;  // in eights
        return p.by_value ? ldmatrix<false>(w_uv_at(8 * values + lane % 8, latents))
                          : ldmatrix<true>(w_uv_at(8 * latents + lane % 8, values));
      };
      float sums[4]{};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const uint4 x = ldmatrix<false>(&fixed.attended[token][16 * step + lane / 8 * 8]);
        mma(Bf16{}, sums, weights(step), {x.x, x.y});
        mma(Bf16{}, sums, weights(step + 1), {x.z, x.w});
      }
      const uint4 bits{__float_as_uint(sums[0]), __float_as_uint(sums[1]),
                       __float_as_uint(sums[2]), __float_as_uint(sums[3])};
      Quad* to = inbox + (product * kClusterBlocks + rank) * kWarpSize + lane;
      fixed.delivered.store_remote(to, bits, warp);
    }
  }

  MLAFUSE_DEVICE void add_and_write() const {
    float sums[4]{};
#pragma unroll
    for (int peer = 0; peer < kClusterBlocks; ++peer) {
      const Quad terms = inbox[(warp * kClusterBlocks + peer) * kWarpSize + lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += terms.value[i];
    }
    const int value = (rank * memory.row_tiles + (warp & tile_shift)) * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = (warp >> tile_shift) * kTileColumns + lane % 4 * 2 + i % 2;
      if (token >= tokens) continue;
      p.out.at<uint16_t>(first_token + token, head)[value + i / 2 * 8] = pack(Bf16{}, sums[i], 0);
    }
  }
};

// Five blocks fit an SM's registers, so that 64 tokens of 16 heads take one wave.
__global__ void __launch_bounds__(kThreads, 5) w_uv_kernel(const __grid_constant__ Attention p) {
  if constexpr (MLAFUSE_FOR_SM90) ValuesBlock{p}.run();
}

}  // namespace mlafuse::attention
