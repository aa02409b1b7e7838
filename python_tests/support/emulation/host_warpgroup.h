// CPU versions of csrc/sm90/warpgroup.cuh. A product reads its operands only when it is waited for,
// so that one which is overwritten too early shows.
#pragma once

namespace emulation {

inline std::vector<std::function<void()>> products[kMaxThreads];

inline float element(const mlafuse::Panel& panel, int row, int column) {
  const uint4* piece = const_cast<mlafuse::Panel&>(panel).piece(row, column / 8);
  return __uint_as_float(reinterpret_cast<const uint16_t*>(piece)[column % 8] << 16);
}

// `right(k, column)` is an element of the second operand.
template <int kCount, class Right>
void start_product(float (&sum)[kCount], const mlafuse::Panel& a, Right right, bool adds) {
  products[thread].push_back([&sum, &a, right, adds] {
    const int lane = threadIdx.x % 32, upper = threadIdx.x % 128 / 32 * 16 + lane / 4;
    if (!adds) std::fill_n(sum, kCount, 0.0f);
    for (int k = 0; k < mlafuse::Panel::kSize; ++k) {
      const float left[] = {element(a, upper, k), element(a, upper + 8, k)};
      for (int i = 0; i < kCount / 2; ++i) {
        const float value = right(k, i / 2 * 8 + lane % 4 * 2 + i % 2);
        sum[i / 2 * 4 + i % 2] += left[0] * value, sum[i / 2 * 4 + i % 2 + 2] += left[1] * value;
      }
    }
  });
}

}  // namespace emulation

namespace mlafuse {

inline void wgmma_by_rows(float (&sum)[32], const Panel& a, const Panel& b, bool adds) {
  const auto right = [&b](int k, int column) { return emulation::element(b, column, k); };
  emulation::start_product(sum, a, right, adds);
}

inline void wgmma_by_columns(float (&sum)[64], const Panel& a, const Panel* b) {
  const auto right = [b](int k, int column) {
    return emulation::element(b[column / Panel::kSize], k, column % Panel::kSize);
  };
  emulation::start_product(sum, a, right, true);
}

inline void wgmma_wait_all() {
  for (const auto& product : emulation::products[emulation::thread]) product();
  emulation::products[emulation::thread].clear();
  sync_warp();
}

template <int kCount>
void pin(float (&)[kCount]) {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int kRegisters, int kInitial>
void set_registers() {}

}  // namespace mlafuse
