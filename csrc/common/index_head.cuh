// One head of sparse attention's indexer, from its projection to what the scoring reads.
#pragma once

#include "fp8.cuh"
#include "rotary.cuh"
#include "shapes.cuh"

namespace mlafuse {

struct Indexer {
  View query, key, weights;     // [tokens, heads, kWidth], [tokens, kWidth], [tokens, heads]
  View query_out, weights_out;  // FP8 and float32
  View pages;                   // bytes: a page's keys, then their scales; may be absent
  View selection;               // int32 [tokens, selected]; may be absent
  const float *norm_weight, *norm_bias;
  Indices slots;
  Rotary rotary;
  Quantiser quantiser;
  float epsilon, softmax_scale, head_scale;
  int32_t tokens, heads, selected, capacity, block_size;
  int32_t key_ue8m0, float_weights, hadamard, fp16;
};

// A lane's quarter of one head: a rotary unit of the first half, and the same columns of the
// second, which is not rotated. All methods but `read` and `write` need the whole warp.
template <class T>
struct IndexHead {
  static constexpr int kWidth = kIndexWidth, kLanes = 4, kVectors = kWidth / kLanes / kVector;

  const Indexer& p;
  const int lane;
  RotaryUnit unit;
  Floats x[kVectors];

  MLAFUSE_DEVICE explicit IndexHead(const Indexer& p) : p(p), lane(threadIdx.x % kLanes) {}

  MLAFUSE_DEVICE int column(int v) const {
    const int start = v % 2 ? p.rotary.second_column(lane) : p.rotary.first_column(lane);
    return start + v / 2 * (kWidth / 2);
  }

  MLAFUSE_DEVICE void read(const uint16_t* head, int64_t token) {
    const uint4 third = load(head + column(2)), fourth = load(head + column(3));
    unit.read(p.rotary, head, token, lane);
    x[0] = widen<T>(unit.first), x[1] = widen<T>(unit.second);
    x[2] = widen<T>(third), x[3] = widen<T>(fourth);
  }

  MLAFUSE_DEVICE void layer_norm() {
    RawVector weight[kVectors], bias[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      weight[v].read(p.norm_weight, column(v), true);
      bias[v].read(p.norm_bias, column(v), true);
    }
    float sum = 0, squares = 0;
    for_each([&](float& value, int, int) { sum += value; });
    const float mean = reduce_lanes<kLanes>(sum, Sum{}) / kWidth;
    for_each([&](float& value, int, int) { value -= mean, squares = fmaf(value, value, squares); });
    const float inverse = rsqrtf(reduce_lanes<kLanes>(squares, Sum{}) / kWidth + p.epsilon);
    for_each([&](float& value, int v, int i) {
      value = value * inverse * weight[v].floats<T>(true)[i] + bias[v].floats<T>(true)[i];
    });
  }

  MLAFUSE_DEVICE void rotate() {
    const Floats cos = unit.cosines.floats<T>(p.rotary.float_table);
    const Floats sin = unit.sines.floats<T>(p.rotary.float_table);
    const auto rope = [&](float& a, float& b, int pair) {
      const float real = a * cos[pair] - b * sin[pair];
      b = b * cos[pair] + a * sin[pair];
      a = real;
    };
    if (p.rotary.neox) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) rope(x[0][i], x[1][i], i);
    } else {
#pragma unroll
      for (int i = 0; i < kVector; ++i) rope(x[i / 4][i % 4 * 2], x[i / 4][i % 4 * 2 + 1], i);
    }
  }

  // One butterfly for each bit of the column, in any order: five in registers, two across lanes.
  MLAFUSE_DEVICE void hadamard() {
#pragma unroll
    for (int bit = 1; bit < kVectors * kVector; bit *= 2) {
      for_each([&](float& low, int v, int i) {
        const int index = v * kVector + i;
        if (index & bit) return;
        float& high = x[(index | bit) / kVector][(index | bit) % kVector];
        const float sum = low + high;
        high = low - high, low = sum;
      });
    }
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      for_each([&](float& value, int, int) {
        value = shuffle_xor(value, bit) + (lane & bit ? -value : value);
      });
    }
    for_each([](float& value, int, int) { value *= 0.08838834764831845f; });  // 1 / sqrt(kWidth)
  }

  MLAFUSE_DEVICE void round() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) x[v] = widen<T>(narrow<T>(x[v]));
  }

  MLAFUSE_DEVICE Scale scale(bool is_key) const {
    float largest = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) largest = fmaxf(largest, largest_magnitude(x[v]));
    Quantiser quantiser = p.quantiser;
    if (is_key) quantiser.power_of_two = p.key_ue8m0;
    return quantiser.scale_for(reduce_lanes<kLanes>(largest, Max{}));
  }

  MLAFUSE_DEVICE void write(uint8_t* head, Scale scale) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store(head + column(v), p.quantiser.encode(x[v], scale));
  }

 private:
  template <class Visit>
  MLAFUSE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) {
      visit(x[i / kVector][i % kVector], i / kVector, i % kVector);
    }
  }
};

// Keys and queries share one body, so that a decode step fetches its instructions once.
// Lanes that are not `inside` repeat some head, to take part in shuffles, and write nothing.
template <class T>
MLAFUSE_DEVICE void index_head(const Indexer& p, const uint16_t* source, uint32_t token,
                               uint32_t index, bool is_key, bool inside, bool hadamard) {
  using Head = IndexHead<T>;
  int64_t slot = -1;
  float weight = 0;
  if (is_key) {
    if (token < uint32_t(p.slots.length)) slot = p.slots[token];
  } else if (p.float_weights) {
    weight = p.weights.at<float>(token)[index];
  } else {
    weight = unpack(T{}, p.weights.at<uint16_t>(token)[index]).x;
  }
  Head head(p);
  head.read(source, token);
  if (is_key) head.layer_norm();
  if (hadamard) head.round();
  head.rotate();
  if (hadamard) head.round(), head.hadamard(), head.round();
  const Scale scale = head.scale(is_key);
  if (!inside) return;

  uint8_t* values;
  float *factor, value = scale.value;
  if (is_key) {
    if (slot < 0 || slot >= p.capacity) return;
    const uint32_t block = uint32_t(slot) / p.block_size;
    const uint32_t row = uint32_t(slot) - block * p.block_size;
    uint8_t* page = p.pages.at<uint8_t>(block);
    values = page + int64_t(row) * Head::kWidth;
    factor = reinterpret_cast<float*>(page + int64_t(p.block_size) * Head::kWidth) + row;
  } else {
    values = p.query_out.at<uint8_t>(token, index);
    factor = p.weights_out.at<float>(token) + index;
    value = weight * value * p.softmax_scale * p.head_scale;
  }
  head.write(values, scale);
  if (head.lane == 0) *factor = value;
}

// The whole block calls this.
MLAFUSE_DEVICE void clear_selection(const Indexer& p, int token) {
  constexpr int kAtOnce = sizeof(uint4) / sizeof(int32_t);
  int32_t* row = p.selection.at<int32_t>(token);
  for (int i = threadIdx.x * kAtOnce; i < p.selected; i += blockDim.x * kAtOnce) {
    store(row + i, uint4{~0u, ~0u, ~0u, ~0u});
  }
}

}  // namespace mlafuse
