// A small decode batch's whole prologue, projections included. docs/architecture.md has its design.
//
// The first kernel calls pdl_launch_dependents only after its own pdl_wait. So when a later kernel
// starts, all work before the op is complete, and it may read anything but the op's own results.
// The last kernel never calls it, because the kernel that follows is the host's.
#ifndef __HIP__  // AMD builds have no such entry

#include <algorithm>
#include <iterator>

#include "../common/entry.cuh"
#include "a_projection.cuh"
#include "q_projection.cuh"

namespace mlafuse {

struct Prologue {
  Input a_input, q_input;
  Weights a_weights, q_weights;
  Keys keys;
  Queries queries;
  Rotary rotary;
  // The A projection's result, then room for its input as 16 bits, or as FP8 and scales. The
  // latents' views in `q_input` and `keys` are made from it here.
  uint8_t* scratch;
  int32_t tokens, hidden, q_width;

  int latents_width() const { return q_width + kLatentWidth + kRopeWidth; }
  View latents(int column) const { return {scratch + 2 * column, latents_width(), 1}; }

  Staged staged(int pitch) const {
    uint8_t* values = scratch + 2 * tokens * latents_width();
    return staged_at(values, values + tokens * hidden, pitch);
  }
};

template <bool kFp8, int kWidth>
const char* launch_a_projection(const Prologue& p, const Stream& stream) {
  using Shape = AShape<kFp8, kWidth>;
  AProjection a{p.a_input, p.a_weights, p.latents(0)};
  a.tokens = p.tokens;
  const int blocks = p.latents_width() / Shape::kRows, steps = Shape::Sizes::kSteps;
  // `ready` input needs no staging. A single token is staged by the projection's own blocks.
  const bool ready = !kFp8 && !p.a_input.norm_weight, stages = !ready && p.tokens == 1;
  const bool two_tiles = p.tokens > kTileTokens;
  a.buffers = std::min(steps, a_buffers(stages && kFp8, two_tiles, p.queries.heads));
  a.hold_step = p.a_input.norm_weight ? kStepsBeforeNorm : steps;
  a.pdl_step = pdl_step(steps, p.tokens, p.a_input.norm_weight);
  a.is_first = ready || stages;
  if (ready) {
    a.staged = {static_cast<uint8_t*>(p.a_input.x.data), nullptr, int32_t(2 * p.a_input.x.outer)};
  } else if (!stages) {
    a.staged = p.staged(Shape::Sizes::kRowBytes);
    LaunchShape shape{p.tokens, Shape::Stage::kThreads, sizeof(typename Shape::Stage::GroupStats)};
    const char* error = launch_max_shared(stage_kernel<kFp8, kWidth>, shape, stream, a);
    if (error) return error;
  }
  const auto kernel = stages      ? a_projection_kernel<kFp8, kWidth, 1, true>
                      : two_tiles ? a_projection_kernel<kFp8, kWidth, 2, false>
                                  : a_projection_kernel<kFp8, kWidth, 1, false>;
  const int bytes = typename Shape::Memory(a, stages).bytes;
  return launch_max_shared(kernel, {blocks, Shape::kThreads + kWarpSize, bytes}, stream, a);
}

template <bool kFp8, int kWidth, int kNope>
const char* launch_q_projection(const Prologue& p, const Stream& stream) {
  using Shape = QShape<kFp8, kWidth, kNope>;
  QProjection q{p.q_input, p.q_weights, p.keys, p.queries, p.rotary, p.a_input.x};
  q.input.x = p.latents(0);
  q.keys.latent = p.latents(p.q_width);
  q.keys.rope = p.latents(p.q_width + kLatentWidth);
  if (p.tokens == 1) q.residual = p.a_input.residual;
  q.hidden = p.hidden;
  q.tokens = p.tokens;
  const int heads = p.queries.heads;
  q.rounds = ceil_div(heads, max_clusters(Shape::kBlocks));
  const int blocks = ceil_div(heads, q.rounds) * Shape::kBlocks;
  q.buffers = std::min(kQBuffers, q.rounds * Shape::Sizes::kSteps);
  const bool large = kWidth == kGlm5.q_latent && heads >= kEarlyLoadHeads && p.tokens > 1;
  q.w_uk_waits = large || heads > kEarlyLoadHeads;
  q.weights_wait = large || (heads > kEarlyLoadHeads && q.rounds == 1 && p.tokens > 1);
  while (typename Shape::Memory(q).bytes > kMaxSharedBytes) --q.buffers;
  void (*const kernels[2][2])(QProjection) = {
      {q_projection_kernel<kFp8, kWidth, kNope, 1, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 1, true>},
      {q_projection_kernel<kFp8, kWidth, kNope, 2, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 2, true>}};
  const auto kernel = kernels[p.tokens > kTileTokens][q.rounds > 1];
  const int bytes = typename Shape::Memory(q).bytes;
  const LaunchShape shape{blocks, Shape::kThreads + kWarpSize, bytes, Shape::kBlocks};
  return launch_max_shared(kernel, shape, stream, q);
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
  return error ? error : q(p, stream);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(decode_prologue, Prologue)
#endif
