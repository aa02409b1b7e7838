// The CPU version of csrc/sm90/tensor_map.cuh. It refuses what the driver would.
#pragma once

namespace mlafuse {

class TensorMap {
 public:
  const char* encode(const PieceTensor& of) {
    tensor = of;
    uint64_t bytes = reinterpret_cast<uintptr_t>(of.data) | of.piece_bytes;
    for (const uint64_t stride : of.byte_strides) bytes |= stride;
    const bool fits = of.piece_bytes <= (of.swizzled ? 128 : 2048) && of.box[0] <= 256 &&
                      of.box[1] <= 256;
    return fits && bytes % 16 == 0 ? nullptr : "the driver refuses a tensor map of these strides";
  }

  void prefetch() const {}

  void stream(void* to, Mbarrier& barrier, int i, int j, int k) const {
    const auto& [data, piece_bytes, sizes, strides, box, is_swizzled] = tensor;
    uint8_t* next = static_cast<uint8_t*>(to);
    const bool inside = i + box[0] <= sizes[0] && j + box[1] <= sizes[1] && k < sizes[2];
    if (!inside || (next - shared_memory()) % 128) std::abort();
    for (uint32_t n = 0; n < box[0] * box[1]; ++n, next += piece_bytes) {
      const uint64_t offset = (i + n % box[0]) * strides[0] + (j + n / box[0]) * strides[1];
      const uint8_t* from = static_cast<uint8_t*>(data) + offset + k * strides[2];
      if (!is_swizzled) {
        barrier.tma_stream(next, from, piece_bytes);
        continue;
      }
      for (uint32_t part = 0; part < piece_bytes / 16; ++part) {
        const uint32_t line = shared_address(next) / 128;
        barrier.tma_stream(next + (part ^ line % (piece_bytes / 16)) * 16, from + part * 16, 16);
      }
    }
  }

 private:
  PieceTensor tensor;
};

}  // namespace mlafuse
