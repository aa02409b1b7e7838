// A small decode batch's whole prologue, projections included. docs/projections.md has the design.
//
// The first kernel releases the next only after its own wait. So by the time that a later one
// starts, all work before the op is complete, and it may read anything but the op's own results.
// The last kernel releases nothing early: what follows it is the host's.
#ifndef __HIP__  // AMD builds have no such entry

#include <algorithm>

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

  int latents_width() const { return q_width + kLatent + kRope; }
  View latents(int column) const { return {scratch + 2 * column, latents_width(), 1}; }

  Staged staged(int pitch) const {
    uint8_t* values = scratch + 2 * tokens * latents_width();
    return staged_at(values, values + tokens * hidden, pitch);
  }
};

template <bool kFp8, int kWidth>
const char* launch_a_projection(const Prologue& p, const Queue& queue) {
  using Shape = AShape<kFp8, kWidth>;
  AProjection a{p.a_input, p.a_weights, p.latents(0)};
  a.tokens = p.tokens;
  const int blocks = p.latents_width() / Shape::kRows, steps = Shape::Sizes::kSteps;
  const bool ready = !kFp8 && !p.a_input.gain, stages = !ready && p.tokens == 1;
  // The rings leave room for a block of the next kernel, unless that is too large anyway.
  const int slots =
      stages && kFp8 ? (p.queries.count > 16 ? 8 : 6) : p.tokens > kTileTokens ? 3 : 4;
  a.slots = std::min(steps, slots);
  a.hold = p.a_input.gain ? 2 : steps;
  a.release = steps < 8 ? 0 : steps - (p.tokens > 1 ? 3 : p.a_input.gain ? 5 : 6);
  a.first = ready || stages;
  if (ready) {
    a.staged = {static_cast<uint8_t*>(p.a_input.x.data), nullptr, int32_t(2 * p.a_input.x.outer)};
  } else if (!stages) {
    a.staged = p.staged(Shape::Sizes::kRowBytes);
    Launch shape{p.tokens, Shape::Rows::kThreads, sizeof(typename Shape::Rows::Mail)};
    if (const char* error = launch_sharing(stage_kernel<kFp8, kWidth>, shape, queue, a)) {
      return error;
    }
  }
  const auto kernel = stages                    ? a_projection_kernel<kFp8, kWidth, 1, true>
                      : p.tokens <= kTileTokens ? a_projection_kernel<kFp8, kWidth, 1, false>
                                                : a_projection_kernel<kFp8, kWidth, 2, false>;
  const int bytes = typename Shape::Memory(a, stages).bytes;
  return launch_sharing(kernel, {blocks, Shape::kThreads + kTeam, bytes}, queue, a);
}

template <bool kFp8, int kWidth, int kNope>
const char* launch_q_projection(const Prologue& p, const Queue& queue) {
  using Shape = QShape<kFp8, kWidth, kNope>;
  QProjection q{p.q_input, p.q_weights, p.keys, p.queries, p.rotary, p.a_input.x};
  q.input.x = p.latents(0);
  q.keys.latent = p.latents(p.q_width);
  q.keys.rope = p.latents(p.q_width + kLatent);
  if (p.tokens == 1) q.residual = p.a_input.residual;
  q.hidden = p.hidden;
  q.tokens = p.tokens;
  // An H100 has room for 17 clusters of 6 blocks, or 15 of 8.
  const int heads = p.queries.count;
  q.rounds = ceil_div(heads, Shape::kBlocks == 6 ? 16 : 15);
  const int blocks = ceil_div(heads, q.rounds) * Shape::kBlocks;
  q.slots = std::min(2, q.rounds * Shape::Sizes::kSteps);
  // Fetching early delays the A projection. That pays for a few heads, or if staging is too short
  // to hide a fetch.
  const bool large = kWidth == 2048 && heads >= 8 && p.tokens > 1;  // GLM-5's heads
  q.up_waits = large || heads > 8;
  q.weights_wait = large || (heads > 8 && q.rounds == 1 && p.tokens > 1);
  while (typename Shape::Memory(q).bytes > kMaxSharedBytes) --q.slots;
  void (*const kernels[2][2])(QProjection) = {
      {q_projection_kernel<kFp8, kWidth, kNope, 1, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 1, true>},
      {q_projection_kernel<kFp8, kWidth, kNope, 2, false>,
       q_projection_kernel<kFp8, kWidth, kNope, 2, true>}};
  const auto kernel = kernels[p.tokens > kTileTokens][q.rounds > 1];
  const int bytes = typename Shape::Memory(q).bytes;
  return launch_sharing(kernel, {blocks, Shape::kThreads + kTeam, bytes, Shape::kBlocks}, queue, q);
}

using Launcher = const char* (*)(const Prologue&, const Queue&);

// formats/projections.py lists the same widths.
template <bool kFp8>
Launcher a_launcher(const Prologue& p) {
  return p.hidden == 7168   ? launch_a_projection<kFp8, 7168>
         : p.hidden == 6144 ? launch_a_projection<kFp8, 6144>
         : p.hidden == 2048 ? launch_a_projection<kFp8, 2048>
                            : nullptr;
}

template <bool kFp8>
Launcher q_launcher(const Prologue& p) {
  const auto is = [&](int width, int nope) { return p.q_width == width && p.queries.nope == nope; };
  return is(1536, 128)   ? launch_q_projection<kFp8, 1536, 128>
         : is(2048, 192) ? launch_q_projection<kFp8, 2048, 192>
         : is(768, 192)  ? launch_q_projection<kFp8, 768, 192>
                         : nullptr;
}

inline const char* decode_prologue(const Prologue& p, const Queue& queue) {
  const Launcher a = p.a_weights.scales.data ? a_launcher<true>(p) : a_launcher<false>(p);
  const Launcher q = p.q_weights.scales.data ? q_launcher<true>(p) : q_launcher<false>(p);
  if (!a || !q || p.tokens > kMaxTokens) return "there is no kernel for this shape";
  if (p.tokens == 0) return nullptr;
  const char* error = a(p, queue);
  return error ? error : q(p, queue);
}

}  // namespace mlafuse

MLAFUSE_ENTRY(decode_prologue, mlafuse::Prologue, mlafuse::decode_prologue)
#endif
