// RoPE. A lane rotates a "unit" of eight pairs, which is two vectors in NeoX or interleaved style.
#pragma once

#include "vector.cuh"

namespace mlafuse {

constexpr int kRotaryUnit = 2 * kVector;

struct Rotary {
  Indices positions;
  View table;  // [rows, width]: cosines, then sines; absent when nothing is rotated
  int32_t rows, width, neox, float_table;

  // Clamps the position, since a padding token may hold any value.
  MLAFUSE_DEVICE int64_t row_start(int64_t token) const {
    const int64_t position = positions[token];
    return (position < 0 ? 0 : position < rows ? position : rows - 1) * table.outer;
  }

  MLAFUSE_DEVICE int first_column(int unit) const { return unit * (neox ? kVector : kRotaryUnit); }
  MLAFUSE_DEVICE int second_column(int unit) const {
    return first_column(unit) + (neox ? width / 2 : kVector);
  }
};

// One lane's share of one head.
struct RotaryUnit {
  uint4 first{}, second{};
  RawVector cosines, sines;

  MLAFUSE_DEVICE void read(const Rotary& rotary, const uint16_t* head, int64_t token, int unit) {
    first = load(head + rotary.first_column(unit));
    second = load(head + rotary.second_column(unit));
    read_table(rotary, token, unit);
  }

  MLAFUSE_DEVICE void read_table(const Rotary& rotary, int64_t token, int unit) {
    if (!rotary.table.data) return;
    const int64_t start = rotary.row_start(token) + unit * kVector;
    cosines.read(rotary.table.data, start, rotary.float_table);
    sines.read(rotary.table.data, start + rotary.width / 2, rotary.float_table);
  }

  template <class T>
  MLAFUSE_DEVICE void rotate(const Rotary& rotary) {
    if (!rotary.table.data) return;
    if (!rotary.neox) separate();
    const Floats a = widen<T>(first), b = widen<T>(second);
    const Floats cos = cosines.floats<T>(rotary.float_table);
    const Floats sin = sines.floats<T>(rotary.float_table);
    Floats real, imaginary;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      real[i] = a[i] * cos[i] - b[i] * sin[i];
      imaginary[i] = b[i] * cos[i] + a[i] * sin[i];
    }
    first = narrow<T>(real);
    second = narrow<T>(imaginary);
    if (!rotary.neox) interleave();
  }

  MLAFUSE_DEVICE void write(const Rotary& rotary, uint16_t* head, int unit) const {
    store(head + rotary.first_column(unit), first);
    store(head + rotary.second_column(unit), second);
  }

 private:
  // Even values to `first`, odd ones to `second`.
  MLAFUSE_DEVICE void separate() {
    const uint4 a = first, b = second;
    first = {lows(a.x, a.y), lows(a.z, a.w), lows(b.x, b.y), lows(b.z, b.w)};
    second = {highs(a.x, a.y), highs(a.z, a.w), highs(b.x, b.y), highs(b.z, b.w)};
  }

  MLAFUSE_DEVICE void interleave() {
    const uint4 a = first, b = second;
    first = {lows(a.x, b.x), highs(a.x, b.x), lows(a.y, b.y), highs(a.y, b.y)};
    second = {lows(a.z, b.z), highs(a.z, b.z), lows(a.w, b.w), highs(a.w, b.w)};
  }
};

}  // namespace mlafuse
