#pragma once

// Each scheme, written out one element at a time.

#include <string>

#include "codec/scheme.h"
#include "tests/codec/search_model.h"

namespace graftfs::numbers {

class SchemeModel {
 public:
  SchemeModel(const Scheme& scheme, Dtype dtype) : facts_(scheme.facts()), dtype_(dtype) {}

  // The bytes of each part of a weight of rank 2.
  std::vector<Blob> encode(const Values& weight, const Shape& shape,
                           const Values& importances = {}) && {
    const std::string& name = facts_.name;
    const uint64_t height = name == "fp8-block" ? 128 : 1;
    const uint64_t width = name == "fp8-block" ? 128 : name == "fp8" ? shape[1] : facts_.group_size;
    if (name == "nvfp4") global_ = global_scale(peak_of(weight));

    std::vector<uint64_t> codes(weight.size());
    for (uint64_t top = 0; top < shape[0]; top += height) {
      for (uint64_t left = 0; left < shape[1]; left += width) {
        std::vector<size_t> places;
        for (uint64_t row = top; row < std::min(top + height, shape[0]); ++row)
          for (uint64_t column = left; column < std::min(left + width, shape[1]); ++column)
            places.push_back(row * shape[1] + column);
        Values group(places.size());
        for (size_t i = 0; i < places.size(); ++i) group[i] = weight[places[i]];
        choose_scale(group);
        for (const size_t place : places) codes[place] = code(weight[place]);
        if (!importances.empty())
          search(group, std::span(importances).subspan(left, width), &codes[places[0]]);
      }
    }

    std::vector<Blob> parts{packed(codes, facts_.bits),
                            scales_.empty() ? packed(scale_bytes_, 8) : stored(dtype_, scales_)};
    if (name.starts_with("mlx-q")) parts.push_back(stored(dtype_, biases_));
    if (name.ends_with("a16")) parts.push_back(packed(shape, 64));
    if (name == "nvfp4") parts.push_back(stored(Dtype::F32, {global_}));
    return parts;
  }

  static float peak_of(const Values& values) {
    return std::max(std::ranges::max(values), -std::ranges::min(values)) + 0.0F;
  }

 private:
  float as_dtype(float value) const { return rounded(dtype_, value); }
  float top_code() const { return static_cast<float>((1 << facts_.bits) - 1); }

  float global_scale(float peak) const {
    const float smallest_normal = std::ldexp(1.0F, 1 - format_of(dtype_).bias);
    const float scale = as_dtype(as_dtype(1 / std::max(peak, smallest_normal)) * 2688);
    return std::isinf(scale) ? 1 : scale;
  }

  void choose_scale(const Values& group) {
    const std::string& name = facts_.name;
    const float peak = peak_of(group);
    if (name.starts_with("mlx-q")) {
      choose_affine(std::ranges::min(group), std::ranges::max(group));
    } else if (name.ends_with("nvfp4")) {
      uint64_t byte = code_of(kE4m3, global_ * as_dtype(peak / 6));
      if (byte == 0 && name == "nvfp4") byte = code_of(kE4m3, 0.125);
      scale_ = static_cast<float>(value_of(kE4m3, byte)) / global_;
      scale_bytes_.push_back(byte);
    } else if (name.starts_with("mlx-mx")) {
      const float exact = as_dtype(peak / (facts_.bits == 4 ? 6.0F : 448.0F));
      const int exponent = exact == 0 ? 0 : static_cast<int>(std::ceil(std::log2(double{exact})));
      scale_ = std::ldexp(1.0F, exponent);
      scale_bytes_.push_back(exact == 0 ? 0 : (exponent + 127 + 256) % 256);
    } else if (name == "mxfp4") {
      const int exponent = mxfp4_exponent(peak);
      scale_ = std::ldexp(1.0F, exponent);
      scale_bytes_.push_back(exponent + 127);
    } else {
      scale_ = as_dtype(peak / (name.starts_with("fp8") ? 448 : top_code() / 2));
      if (scale_ == 0) scale_ = std::ldexp(1.0F, -format_of(dtype_).mantissa_bits);
      scales_.push_back(scale_);
    }
  }

  // Replaces the group's scale, bias and codes, if the search finds better ones.
  void search(const Values& group, std::span<const float> importances, uint64_t* codes) {
    const SearchModel model(facts_, dtype_, global_, group, importances);
    const bool is_e4m3 = facts_.name.ends_with("nvfp4");
    const float scale =
        is_e4m3           ? static_cast<float>(value_of(kE4m3, scale_bytes_.back())) * (1 / global_)
        : scales_.empty() ? scale_
                          : as_dtype(scale_);
    const auto found = model.improved({scale, biases_.empty() ? 0 : as_dtype(biases_.back())});
    if (!found) return;
    if (!biases_.empty()) biases_.back() = found->bias;
    if (!scales_.empty())
      scales_.back() = found->scale;
    else
      scale_bytes_.back() =
          is_e4m3 ? code_of(kE4m3, found->scale * global_) : std::ilogb(found->scale) + 127;
    for (const float value : group) *codes++ = model.code(value, *found);
  }

  int mxfp4_exponent(float peak) const {
    if (dtype_ == Dtype::F16 && peak < 0x1p-14F) return peak < 0.75F * 0x1p-14F ? 0 : -16;
    if (peak == 0) return -127;
    const int power = std::ilogb(peak);
    return std::max(power + (std::ldexp(peak, -power) >= 1.75F ? 1 : 0) - 2, -127);
  }

  void choose_affine(float low, float high) {
    const bool from_low = std::abs(low) > std::abs(high);
    const float edge = from_low ? low : high;
    scale_ = std::max((high - low) / top_code(), 1e-7F) * (from_low ? 1.0F : -1.0F);
    const float steps = std::rint(edge / scale_);
    if (steps != 0) scale_ = edge / steps;
    scales_.push_back(scale_);
    biases_.push_back(steps != 0 ? edge : 0);
  }

  uint64_t code(float value) const {
    const std::string& name = facts_.name;
    if (scale_ == 0) return 0;
    if (name.starts_with("mlx-q")) {
      const float steps = std::rint((value - biases_.back()) / scale_);
      return static_cast<uint64_t>(std::clamp(steps, 0.0F, top_code()));
    }
    const float quotient = name == "nvfp4" ? value / scale_ : as_dtype(value / scale_);
    if (name.ends_with("fp4")) return code_of(kE2m1, std::abs(quotient)) + (quotient < 0 ? 8 : 0);
    if (!name.ends_with("a16")) return code_of(kE4m3, quotient);
    const float half = (top_code() + 1) / 2;
    return static_cast<uint64_t>(std::rint(std::clamp(quotient, -half, half - 1)) + half);
  }

  Scheme::Facts facts_;
  Dtype dtype_;
  float global_ = 1;
  float scale_ = 0;  // Of the current group.
  Values scales_, biases_;
  std::vector<uint64_t> scale_bytes_;
};

}  // namespace graftfs::numbers
