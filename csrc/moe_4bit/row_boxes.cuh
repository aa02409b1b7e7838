// The Boxes of 4-bit matrices that lie row by row, as CUTLASS reads them. See boxes.cuh.
//
// A step is 32 bytes of each of 64 rows. TMA swizzles them, or a warp would find all of its rows in
// the same banks. The scales are in blocks of a tile by two steps. A box of the down projection has
// one step of each tile, and so brings twice the scales that it needs.
#pragma once

#include "boxes.cuh"

namespace mlafuse::moe::four_bit {

struct RowBoxes {
  static constexpr int kStepBytes = kStepInputs / 2, kBlockSteps = 2;
  // Of the pieces in which a row arrives, or the most that a swizzle spans.
  static constexpr int kGateUpPitch = 128, kDownPitch = kStepBytes;
  static constexpr int kPieceSteps = kGateUpPitch / kStepBytes;

  // A step's two scales in a row are neighbours.
  using ScaleBlock = uint16_t[kBandOutputs][kTileBands][kBlockSteps];

  static constexpr bool kUpFirst = true;
  static constexpr int kDownOnlyBytes = kConsumerWarps / kBlockSteps * sizeof(ScaleBlock);

  struct Step {
    const uint8_t* first_band;  // what the lane points `ldmatrix` to
    int band_bytes;
    const uint16_t* first_scales;

    // The lane's words of the first group, from the upper and the lower row, then the second's.
    MLAFUSE_DEVICE uint4 words(int band) const {
      return ldmatrix<false>(first_band + band * band_bytes);
    }

    // A byte for each group, of the lane's upper row or of its lower one.
    MLAFUSE_DEVICE uint32_t scales(int band, bool lower) const {
      return first_scales[(lower * kBandOutputs / 2 * kTileBands + band) * kBlockSteps];
    }
  };

  uint8_t weights[kConsumerWarps][kTileOutputs * kStepBytes];
  ScaleBlock scales[kConsumerWarps];

  static const char* encode(MatrixMaps& maps, const Projection& of) {
    const View &weights = of.matrices.weights, &scales = of.matrices.scales;
    const uint32_t pitch = of.is_down ? kDownPitch : kGateUpPitch;
    const char* error = maps.weights.encode(
        {weights.data,
         pitch,
         {of.outputs, of.inputs / 2 / pitch, of.experts},
         {uint64_t(weights.inner), pitch, uint64_t(weights.outer)},
         {of.is_down ? kDownRows : kTileOutputs, of.is_down ? 1u : kBoxSteps / kPieceSteps},
         /*swizzled=*/true});
    if (error) return error;
    return maps.scales.encode(
        {scales.data,
         sizeof(ScaleBlock),
         {of.inputs / (kBlockSteps * kStepInputs), of.outputs / kTileOutputs, of.experts},
         {sizeof(ScaleBlock), uint64_t(scales.inner), uint64_t(scales.outer)},
         {of.is_down ? 1u : kBoxSteps / kBlockSteps, of.is_down ? kBoxSteps : 1u}});
  }

  static MLAFUSE_DEVICE int box_bytes(bool is_down) {
    return kBoxSteps * sizeof weights[0] + block_of(kBoxSteps, is_down) * sizeof(ScaleBlock);
  }

  MLAFUSE_DEVICE void fill(int half, const MatrixMaps& maps, Mbarrier& full, BoxStart at) {
    const int warp = half * kBoxSteps, row = at.tile * kTileOutputs;
    const int piece = at.is_down ? at.step : uint32_t(at.step) / kPieceSteps;
    maps.weights.stream(weights[warp], full, row, piece, at.expert);
    if (at.is_down) {
      maps.weights.stream(weights[warp + kBoxSteps / 2], full, row + kDownRows, piece, at.expert);
    }
    maps.scales.stream(scales[block_of(warp, at.is_down)], full, uint32_t(at.step) / kBlockSteps,
                       at.tile, at.expert);
  }

  MLAFUSE_DEVICE Step step_of(int warp, Unit unit, bool is_down) const {
    const int lane = threadIdx.x % kWarpSize, pitch = is_down ? kDownPitch : kGateUpPitch;
    const int in_piece = is_down ? 0 : uint32_t(warp) % kPieceSteps;
    const uint8_t* row = weights[warp - in_piece] + lane % kBandOutputs * pitch;
    const uint8_t* words = row + in_piece * kStepBytes + lane / kBandOutputs * sizeof(uint4);
    const uint32_t step = is_down ? uint32_t(unit.first) / kStepInputs : warp;
    const uint16_t* own_scales = &scales[block_of(warp, is_down)][lane / 4][0][step % kBlockSteps];
    return {swizzled(words, pitch), kBandOutputs * pitch, own_scales};
  }

 private:
  // A copy takes at most 256 rows, so a box of the down projection takes two.
  static constexpr uint32_t kDownRows = kBoxSpan / 2;

  static MLAFUSE_DEVICE int block_of(int warp, bool is_down) {
    return is_down ? warp : uint32_t(warp) / kBlockSteps;
  }
};

}  // namespace mlafuse::moe::four_bit
