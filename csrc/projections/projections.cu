// A small decode batch's whole prologue, projections included. docs/architecture.md has its design.
//
// The first kernel calls pdl_launch_dependents only after its own pdl_wait. So when a later kernel
// starts, all work before the op is complete, and it may read anything but the op's own results.
// The last kernel calls it only with `overlap_next`: the hosts' kernels are untested after that.
#ifndef __HIP__  // AMD builds have no such entry

#include <algorithm>
#include <iterator>

#include "../common/entry.cuh"
#include "a_projection.cuh"
#include "index_projection.cuh"
#include "q_projection.cuh"

namespace mlafuse {

// Of the indexer's inputs only `key` is given. It has room for the heads' weights after the key.
struct Index {
  Matrix key_proj, weights_proj, query_proj;
  Indexer indexer;
};

struct Prologue {
  Input a_input, q_input;
  Weights a_weights, q_weights;
  Keys keys;
  Queries queries;
  Rotary rotary;
  Index indexing;
  // The A projection's result, then room for its staged input. The latents' views in `q_input` and
  // `keys` are made from it here.
  uint8_t* scratch;
  int32_t tokens, hidden, q_width, overlap_next;

  int latents_width() const { return q_width + kLatentWidth + kRopeWidth; }
  View latents(int column) const { return {scratch + 2 * column, latents_width(), 1}; }
  uint8_t* staged() const { return scratch + 2 * tokens * latents_width(); }
  bool indexes() const { return indexing.key_proj.rows; }

  // A single token is staged by the A projection's own blocks, unless others need its norm.
  bool stages_in_blocks() const { return tokens == 1 && !(indexes() && a_input.norm_weight); }
};

template <bool kFp8, int kWidth>
const char* launch_a_projection(const Prologue& p, const Stream& stream) {
  using Shape = AShape<kFp8, kWidth>;
  AProjection a{p.a_input, p.a_weights, p.latents(0)};
  const View& normed = p.a_input.norm_weight ? p.a_input.normed : p.a_input.x;
  a.keys = {p.indexing.key_proj, p.indexing.weights_proj, normed, p.indexing.indexer.key};
  a.tokens = p.tokens;
  a.blocks = p.latents_width() / Shape::kRows;
  const int blocks = a.blocks + a.keys.blocks();
  const int steps = Shape::Sizes::kSteps;
  // `ready` input needs no staging.
  const bool ready = !kFp8 && !p.a_input.norm_weight, stages = !ready && p.stages_in_blocks();
  const bool two_tiles = p.tokens > kTileTokens;
  a.buffers = std::min(steps, a_buffers(Shape::kRows, stages && kFp8, two_tiles, p.queries.heads));
  a.hold_step = p.a_input.norm_weight ? kStepsBeforeNorm : steps;
  a.pdl_step = pdl_step(steps, p.tokens, p.a_input.norm_weight);
  a.is_first = ready || stages;
  if (!a.is_first) {
    a.staged = p.staged();
    LaunchShape shape{p.tokens, Shape::Stage::kThreads, sizeof(typename Shape::Stage::GroupStats)};
    const char* error = launch_max_shared(stage_kernel<kFp8, kWidth>, shape, stream, a);
    if (error) return error;
  }
  while (typename Shape::Memory(a, stages).bytes > kMaxSharedBytes) --a.buffers;
  const auto kernel = stages                       ? a_projection_kernel<kFp8, kWidth, 1, true>
                      : p.tokens > 2 * kTileTokens ? a_projection_kernel<kFp8, kWidth, 4, false>
                      : two_tiles                  ? a_projection_kernel<kFp8, kWidth, 2, false>
                                                   : a_projection_kernel<kFp8, kWidth, 1, false>;
  const int bytes = typename Shape::Memory(a, stages).bytes;
  return launch_max_shared(kernel, {blocks, Shape::kThreads + kWarpSize, bytes}, stream, a);
}

// The q projection of up to kQTokens tokens, from token `first` on.
inline QProjection q_projection_from(const Prologue& p, int first) {
  QProjection q{p.q_input, p.q_weights, p.keys, p.queries, p.rotary, p.a_input.x};
  q.input.x = p.latents(0);
  q.keys.latent = p.latents(p.q_width);
  q.keys.rope = p.latents(p.q_width + kLatentWidth);
  if (p.stages_in_blocks()) q.residual = p.a_input.residual;
  q.hidden = p.hidden;
  q.tokens = std::min(p.tokens - first, kQTokens);
  const bool is_last = first + q.tokens == p.tokens;
  q.releases = !is_last || p.indexes() || p.overlap_next;

  const auto skip_rows = [first](View& rows, int element_bytes) {
    if (!rows.data) return;
    rows.data = static_cast<uint8_t*>(rows.data) + first * rows.outer * element_bytes;
  };
  for (View* rows : {&q.input.x, &q.input.normed, &q.keys.latent, &q.keys.rope, &q.keys.latent_out,
                     &q.keys.rope_out}) {
    skip_rows(*rows, sizeof(uint16_t));
  }
  skip_rows(q.queries.out, q.queries.scale ? 1 : sizeof(uint16_t));
  q.queries.decodes = std::clamp(p.queries.decodes - first, 0, q.tokens);
  for (Indices* indices : {&q.keys.cache.slots, &q.rotary.positions}) {
    indices->length = std::max(indices->length - first, 0);
    if (indices->length) indices->data = indices->address(first);
  }
  return q;
}

template <bool kFp8, int kWidth, int kNope>
const char* launch_q_tokens(QProjection q, const Stream& stream) {
  using Shape = QShape<kFp8, kWidth, kNope>;
  const int heads = q.queries.heads;
  q.rounds = ceil_div(heads, max_clusters(Shape::kBlocks));
  const int blocks = ceil_div(heads, q.rounds) * Shape::kBlocks;
  q.buffers = std::min(kQBuffers, q.rounds * Shape::Sizes::kSteps);
  const bool is_glm5 = kWidth == kGlm5.q_latent;
  q.w_uk_waits = heads > kEarlyLoadHeads - is_glm5;
  q.weights_wait = heads > kEarlyLoadHeads && q.rounds == 1 && q.tokens > kTileTokens;
  while (typename Shape::Memory(q).bytes > kMaxSharedBytes) --q.buffers;
  void (*const kernels[2][2])(QProjection) = {
      {q_projection_kernel<kFp8, kWidth, kNope, 1, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 1, true>},
      {q_projection_kernel<kFp8, kWidth, kNope, 2, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 2, true>}};
  const auto kernel = kernels[q.tokens > kTileTokens][q.rounds > 1];
  const int bytes = typename Shape::Memory(q).bytes;
  const LaunchShape shape{blocks, Shape::kThreads + kWarpSize, bytes, Shape::kBlocks};
  return launch_max_shared(kernel, shape, stream, q);
}

template <bool kFp8, int kWidth, int kNope>
const char* launch_q_projection(const Prologue& p, const Stream& stream) {
  const char* error = nullptr;
  for (int first = 0; first < p.tokens && !error; first += kQTokens) {
    error = launch_q_tokens<kFp8, kWidth, kNope>(q_projection_from(p, first), stream);
  }
  return error;
}

template <bool kFp8, int kTokenTiles = 1>
const char* launch_index_projection(const Prologue& p, const Stream& stream) {
  using Block = IndexBlock<kFp8, kTokenTiles>;
  if constexpr (Block::Rows::kTokens < kMaxTokens) {
    if (p.tokens > Block::Rows::kTokens) {
      return launch_index_projection<kFp8, 2 * kTokenTiles>(p, stream);
    }
  }
  IndexProjection index{p.indexing.query_proj,    p.indexing.indexer,   p.latents(0),
                        p.q_input.norm_weight, p.q_input.epsilon, p.q_width};
  const View& keys = index.indexer.key;
  index.indexer.weights = {static_cast<uint16_t*>(keys.data) + kIndexWidth, keys.outer, 1};
  const LaunchShape shape{(index.indexer.heads + 1) * Block::kBlocks, Block::Rows::kThreads,
                          sizeof(typename Block::Memory), Block::kBlocks};
  return launch_max_shared(index_projection_kernel<kFp8, kTokenTiles>, shape, stream, index);
}

// Looks each projection up in kModels. Its launcher is left alone if no model has its widths.
template <size_t kIndex = 0>
void find_launchers(const Prologue& p, Launcher<Prologue>& a, Launcher<Prologue>& q) {
  constexpr Model kModel = kModels[kIndex];
  if (p.hidden == kModel.hidden) {
    a = p.a_weights.scales.data ? launch_a_projection<true, kModel.hidden>
                                : launch_a_projection<false, kModel.hidden>;
  }
  if (p.q_width == kModel.q_latent && p.queries.nope == kModel.nope) {
    q = p.q_weights.scales.data ? launch_q_projection<true, kModel.q_latent, kModel.nope>
                                : launch_q_projection<false, kModel.q_latent, kModel.nope>;
  }
  if constexpr (kIndex + 1 < std::size(kModels)) find_launchers<kIndex + 1>(p, a, q);
}

inline const char* decode_prologue(const Prologue& p, const Stream& stream) {
  Launcher<Prologue> a = nullptr, q = nullptr;
  find_launchers(p, a, q);
  if (!a || !q || p.tokens > kMaxTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  const char* error = a(p, stream);
  if (!error) error = q(p, stream);
  if (error || !p.indexes()) return error;
  return p.indexing.query_proj.scales.data ? launch_index_projection<true>(p, stream)
                                        : launch_index_projection<false>(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(decode_prologue, Prologue)
#endif
