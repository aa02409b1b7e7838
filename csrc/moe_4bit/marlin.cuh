// Marlin's tiles, which INT4 and MXFP4 weights share.
//
// A tile is 64 outputs by 16 inputs, as 16 bytes for each lane: a word for each band, whose nibbles
// are the lane's share of `mma`'s A operand. An expert's tiles lie by their inputs first, and so do
// its scales, of which a group has one for each output.
#pragma once

#include "boxes.cuh"

namespace mlafuse::moe::four_bit {

// A quad's eight scales of a group are one `Eight`.
template <class Eight>
using MarlinBoxes = StepBoxes<uint4[2 * kStepGroups][kWarpSize], Eight[kStepGroups][kWarpSize / 4],
                              sizeof(Eight) / 8>;

}  // namespace mlafuse::moe::four_bit
