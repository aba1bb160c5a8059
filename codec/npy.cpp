#include "codec/npy.h"

#include <fmt/format.h>

namespace graftfs {
namespace {

char npy_kind(Dtype dtype) {
  if (dtype == Dtype::BOOL) return 'b';
  // I, U, F and C are numpy's own letters.
  return static_cast<char>(dtype_name(dtype).front() - 'A' + 'a');
}

}  // namespace

std::optional<Dtype> npy_dtype(Dtype dtype) {
  if (dtype_bits(dtype) < 8) return std::nullopt;
  if (dtype == Dtype::BF16 || dtype_name(dtype).starts_with("F8")) return Dtype::F32;
  return dtype;
}

std::string npy_header(Dtype dtype, const Shape& shape) {
  const unsigned width = dtype_width(dtype);
  std::string text = fmt::format("{{'descr': '{}{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 width == 1 ? '|' : '<', npy_kind(dtype), width,
                                 fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  // numpy leaves room for the first axis to grow, then aligns the data to 64 bytes.
  if (!shape.empty()) text.append(21 - fmt::formatted_size("{}", shape.front()), ' ');
  text.append(64 - (11 + text.size()) % 64, ' ');
  text += '\n';
  std::string start("\x93NUMPY\x01\x00", 8);
  start += static_cast<char>(text.size() & 0xff);
  start += static_cast<char>(text.size() >> 8);
  return start + text;
}

}  // namespace graftfs
