#pragma once

// The oracle for ggml's block types. scripts/setup installs it, and nothing links against it.

#include <dlfcn.h>

#include <vector>

#include "codec/gguf.h"

namespace graftfs {

// The tests of the program compare newer types with llama.cpp's Python package.
inline constexpr uint32_t kLastTypeOfLibggml = 41;

class Libggml {
 public:
  bool is_there() const { return library_ != nullptr; }

  // Without importances, the values are one row.
  std::vector<std::byte> quantize(Dtype dtype, std::span<const float> values,
                                  std::span<const float> importances = {}) const {
    const int64_t columns = std::ssize(importances.empty() ? values : importances);
    std::vector<std::byte> out(byte_size(dtype, {values.size()}));
    find<size_t(uint32_t, const float*, void*, int64_t, int64_t, int64_t, const float*)>(
        "ggml_quantize_chunk")(ggml_type_of(dtype), values.data(), out.data(), 0,
                               std::ssize(values) / columns, columns,
                               importances.empty() ? nullptr : importances.data());
    return out;
  }

  void dequantize(Dtype dtype, ConstBytes blocks, std::span<float> out) const {
    const std::string name = find<const char*(uint32_t)>("ggml_type_name")(ggml_type_of(dtype));
    find<void(const void*, float*, int64_t)>("dequantize_row_" + name)(blocks.data(), out.data(),
                                                                       std::ssize(out));
  }

  template <typename Function>
  Function* find(const std::string& name) const {
    return reinterpret_cast<Function*>(::dlsym(library_, name.c_str()));
  }

 private:
  void* library_ = ::dlopen(GRAFTFS_LIBGGML, RTLD_NOW | RTLD_NODELETE);
};

}  // namespace graftfs
