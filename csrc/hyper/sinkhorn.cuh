// Sinkhorn's normalisation of a token's residual mix.
#pragma once

#include "arguments.cuh"

namespace mlafuse::hyper {

// The iterations are one long chain, so every lane runs all of it, without shuffles. The matrix
// never changes: it stands for matrix[i][j] / (rows.divisor[i] columns.divisor[j]). Dividing a row
// by its sum plus epsilon then takes one dot product, and rounding errors do not pile up.
class Sinkhorn {
 public:
  // The softmax, and the first normalisation of the columns. Lane 4 i + j has logit [i][j].
  MLAFUSE_DEVICE void start(float logit, float mix_epsilon) {
    epsilon = mix_epsilon;
    const float power = expf(logit - reduce_lanes<kStreams>(logit, Max{}));
    const float own = power / reduce_lanes<kStreams>(power, Sum{}) + epsilon;
#pragma unroll
    for (int i = 0; i < kStreams * kStreams; ++i) matrix[i] = shuffle(own, i);
    rows = columns = {{1, 1, 1, 1}, {1, 1, 1, 1}};
    normalise<1, kStreams>(columns, rows);
  }

  MLAFUSE_DEVICE void iterate(int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      normalise<kStreams, 1>(rows, columns);
      normalise<1, kStreams>(columns, rows);
    }
  }

  MLAFUSE_DEVICE void write(const View& mixes, int token) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      Quad row;
#pragma unroll
      for (int j = 0; j < kStreams; ++j) {
        row.value[j] = matrix[i * kStreams + j] * rows.inverse[i] * reciprocal(columns.divisor[j]);
      }
      store(mixes.at<float>(token, i), row);
    }
  }

 private:
  struct Lines {
    float divisor[kStreams], inverse[kStreams];
  };

  float matrix[kStreams * kStreams], epsilon;
  Lines rows, columns;

  // The lines start kApart elements from each other, and a line's own elements are kAlong apart.
  template <int kApart, int kAlong>
  MLAFUSE_DEVICE void normalise(Lines& lines, const Lines& across) {
#pragma unroll
    for (int line = 0; line < kStreams; ++line) {
      float divisor = epsilon * lines.divisor[line];
#pragma unroll
      for (int i = 0; i < kStreams; ++i) {
        divisor = fmaf(matrix[line * kApart + i * kAlong], across.inverse[i], divisor);
      }
      lines.divisor[line] = divisor, lines.inverse[line] = fast_reciprocal(divisor);
    }
  }
};

}  // namespace mlafuse::hyper
