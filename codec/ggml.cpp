#include "codec/ggml.h"

#include <algorithm>

namespace graftfs {
namespace {

// Where a block's scales start. One byte of each tells whether it is finite: the upper byte of an
// F16 holds its whole exponent.
struct BlockScales {
  Dtype dtype;
  uint8_t at, count, width = 2;
};

constexpr auto kBlockScales = std::to_array<BlockScales>({
    {Dtype::Q4_0, 0, 1},     {Dtype::Q4_1, 0, 2},     {Dtype::Q5_0, 0, 1},    {Dtype::Q5_1, 0, 2},
    {Dtype::Q8_0, 0, 1},     {Dtype::Q2_K, 80, 2},    {Dtype::Q3_K, 108, 1},  {Dtype::Q4_K, 0, 2},
    {Dtype::Q5_K, 0, 2},     {Dtype::Q6_K, 208, 1},   {Dtype::IQ2_XXS, 0, 1}, {Dtype::IQ2_XS, 0, 1},
    {Dtype::IQ3_XXS, 0, 1},  {Dtype::IQ1_S, 0, 1},    {Dtype::IQ4_NL, 0, 1},  {Dtype::IQ3_S, 0, 1},
    {Dtype::IQ2_S, 0, 1},    {Dtype::IQ4_XS, 0, 1},   {Dtype::TQ1_0, 52, 1},  {Dtype::TQ2_0, 64, 1},
    {Dtype::MXFP4, 0, 1, 1}, {Dtype::NVFP4, 0, 4, 1}, {Dtype::Q1_0, 0, 1},    {Dtype::Q2_0, 0, 1},
});

}  // namespace

std::optional<uint64_t> find_bad_scale(Dtype dtype, uint64_t offset, ConstBytes bytes) {
  const auto* scales = std::ranges::find(kBlockScales, dtype, &BlockScales::dtype);
  if (scales == kBlockScales.end()) return std::nullopt;
  const auto special = static_cast<std::byte>(scales->width == 2 ? 0x7C : 0xFF);
  const uint64_t width = dtype_width(dtype), end = offset + bytes.size();
  for (uint64_t start = offset - offset % width; start < end; start += width) {
    for (uint64_t scale = 1; scale <= scales->count; ++scale) {
      const uint64_t place = start + scales->at + scale * scales->width - 1;
      if (place >= offset && place < end && (bytes[place - offset] & special) == special)
        return start / width;
    }
  }
  return std::nullopt;
}

}  // namespace graftfs
