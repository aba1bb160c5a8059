#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace graftfs {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr uint64_t kKiB = uint64_t{1} << 10;
inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;
// No tensor or file may be larger, so sums and products with small factors cannot overflow.
inline constexpr uint64_t kMaxBytes = uint64_t{1} << 50;

inline ConstBytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr uint64_t ceil_div(uint64_t value, uint64_t divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

constexpr uint64_t round_up(uint64_t value, uint64_t step) { return ceil_div(value, step) * step; }

}  // namespace graftfs
