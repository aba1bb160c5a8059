#include "codec/scheme.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "codec/quantize.h"

namespace graftfs {
namespace {

constexpr uint64_t kFp8BlockSide = 128;

Shape with_last_axis(Shape shape, uint64_t size) {
  shape.back() = size;
  return shape;
}

// A part that describes the whole weight is asked for with the first unit only.
void fill_whole_part(Bytes out, const void* value) {
  if (!out.empty()) std::memcpy(out.data(), value, out.size());
}

// The kernels trust their spans, so a caller's slip must stop here.
void check_part_sizes(const Scheme& scheme, const EncodeRun& run, std::span<const Bytes> out) {
  const std::vector<SchemePart> parts = scheme.parts(run.dtype, run.shape);
  const uint64_t count = run.values.size() / dtype_width(run.dtype);
  const uint64_t units = ceil_div(count, scheme.unit_elements(run.shape));
  if (out.size() != parts.size() || out[0].size() < count * scheme.facts().bits / 8 ||
      out[1].size() < units * parts[1].unit_bytes)
    fail("internal error: the output of {} does not fit its buffers", scheme.facts().name);
  if (!run.importances.empty() &&
      (run.importances.size() != run.shape.back() || count % run.shape.back() != 0 ||
       !find_scheme(scheme.facts().name).takes_importances))
    fail("internal error: the importances do not fit this run of {}", scheme.facts().name);
}

// A scheme whose unit is one group.
class GroupScheme : public Scheme {
 public:
  using Scheme::Scheme;

  uint64_t unit_elements(const Shape&) const override { return facts().group_size; }

 protected:
  SchemePart packed_part(std::string_view suffix, Dtype word, const Shape& shape) const {
    return {suffix, word, with_last_axis(shape, shape.back() * facts().bits / dtype_bits(word)),
            facts().group_size * facts().bits / 8};
  }

  SchemePart group_part(std::string_view suffix, Dtype dtype, const Shape& shape) const {
    return {suffix, dtype, with_last_axis(shape, shape.back() / facts().group_size),
            dtype_width(dtype)};
  }

  GroupRun group_run(const EncodeRun& run, std::span<const Bytes> out) const {
    check_part_sizes(*this, run, out);
    return {run.dtype, run.values, facts().group_size, facts().bits, out[0], out[1]};
  }

  // Ends an `encode` whose groups have their plain scales.
  static bool searched(const GroupRun& groups, const ScaleSearch& search) {
    if (!search.importances.empty()) search_scales(groups, search);
    return true;
  }
};

class MlxAffineScheme final : public GroupScheme {
 public:
  using GroupScheme::GroupScheme;

  std::vector<SchemePart> parts(Dtype dtype, const Shape& shape) const override {
    return {packed_part(".weight", Dtype::U32, shape), group_part(".scales", dtype, shape),
            group_part(".biases", dtype, shape)};
  }

  bool encode(const EncodeRun& run, std::span<const Bytes> out) const override {
    const GroupRun groups = group_run(run, out);
    return quantize_mlx_affine(groups, out[2]) &&
           searched(groups, {run.importances, run.dtype, 1, out[2]});
  }
};

// The schemes whose only other part is a byte of scale for each group.
template <SymmetricFormat kFormat>
class MicroscaleScheme final : public GroupScheme {
 public:
  using GroupScheme::GroupScheme;

  std::vector<SchemePart> parts(Dtype, const Shape& shape) const override {
    if (facts().family == SchemeFamily::Mlx)
      return {packed_part(".weight", Dtype::U32, shape), group_part(".scales", Dtype::U8, shape)};
    return {packed_part(".weight_packed", Dtype::U8, shape),
            group_part(".weight_scale", Dtype::U8, shape)};
  }

  bool encode(const EncodeRun& run, std::span<const Bytes> out) const override {
    const GroupRun groups = group_run(run, out);
    const Dtype scales = kFormat == SymmetricFormat::MlxNvfp4 ? Dtype::F8_E4M3 : Dtype::F8_E8M0;
    return quantize_symmetric(groups, kFormat, 1) && searched(groups, {run.importances, scales});
  }
};

class PackedIntegerScheme final : public GroupScheme {
 public:
  using GroupScheme::GroupScheme;

  std::vector<SchemePart> parts(Dtype dtype, const Shape& shape) const override {
    return {packed_part(".weight_packed", Dtype::I32, shape),
            group_part(".weight_scale", dtype, shape),
            {".weight_shape", Dtype::I64, {shape.size()}, shape.size() * sizeof(uint64_t)}};
  }

  bool encode(const EncodeRun& run, std::span<const Bytes> out) const override {
    const GroupRun groups = group_run(run, out);
    fill_whole_part(out[2], run.shape.data());
    return quantize_symmetric(groups, SymmetricFormat::Integer, 1) &&
           searched(groups, {run.importances, run.dtype});
  }
};

class Nvfp4Scheme final : public GroupScheme {
 public:
  using GroupScheme::GroupScheme;

  std::vector<SchemePart> parts(Dtype, const Shape& shape) const override {
    return {packed_part(".weight_packed", Dtype::U8, shape),
            group_part(".weight_scale", Dtype::F8_E4M3, shape),
            {".weight_global_scale", Dtype::F32, {1}, sizeof(float)}};
  }

  bool encode(const EncodeRun& run, std::span<const Bytes> out) const override {
    if (!std::isfinite(run.shared_magnitude)) return false;
    const GroupRun groups = group_run(run, out);
    const float global_scale = nvfp4_global_scale(run.dtype, run.shared_magnitude);
    fill_whole_part(out[2], &global_scale);
    return quantize_symmetric(groups, SymmetricFormat::Nvfp4, global_scale) &&
           searched(groups, {run.importances, Dtype::F8_E4M3, global_scale});
  }
};

// A scale for each square block, or with kBlocks false for each row.
template <bool kBlocks>
class Fp8Scheme final : public Scheme {
 public:
  using Scheme::Scheme;

  uint64_t unit_elements(const Shape& shape) const override {
    return kBlockRows * std::max<uint64_t>(shape.back(), 1);
  }

  std::vector<SchemePart> parts(Dtype dtype, const Shape& shape) const override {
    Shape scales = with_last_axis(shape, ceil_div(shape.back(), block_columns(shape)));
    if (shape.size() >= 2) {
      uint64_t& rows = scales[shape.size() - 2];
      if (shape.size() > 2 && rows % kBlockRows != 0)
        fail("the matrices stacked in {} do not have a multiple of {} rows; unstack them first",
             shape_text(shape), kBlockRows);
      rows = ceil_div(rows, kBlockRows);
    }
    return {{".weight", Dtype::F8_E4M3, shape, unit_elements(shape)},
            {".weight_scale", dtype, scales, scales.back() * dtype_width(dtype)}};
  }

  bool encode(const EncodeRun& run, std::span<const Bytes> out) const override {
    check_part_sizes(*this, run, out);
    return run.values.empty() || quantize_fp8({run.dtype, run.values, run.shape.back(), kBlockRows,
                                               block_columns(run.shape), out[0], out[1]});
  }

 private:
  static constexpr uint64_t kBlockRows = kBlocks ? kFp8BlockSide : 1;

  static uint64_t block_columns(const Shape& shape) {
    return kBlocks ? kFp8BlockSide : std::max<uint64_t>(shape.back(), 1);
  }
};

template <typename Kind>
std::shared_ptr<const Scheme> construct_scheme(Scheme::Facts facts) {
  return std::make_shared<Kind>(std::move(facts));
}

constexpr SchemeEntry ggml_mix(std::string_view name, Dtype dtype, uint32_t file_type) {
  const bool is_projector = name.starts_with("mmproj-");
  return {.name = name,
          .family = SchemeFamily::Ggml,
          .takes_importances = !is_projector,
          .main_dtype = dtype,
          .file_type = file_type,
          .is_projector = is_projector};
}

constexpr std::array<uint64_t, 3> kVariableGroupSizes{32, 64, 128};

constexpr auto kSchemeTable = [] {
  using enum SchemeFamily;
  using enum SymmetricFormat;
  return std::to_array<SchemeEntry>({
      {"fp8", CompressedTensors, 8, 1, false, construct_scheme<Fp8Scheme<false>>},
      {"fp8-block", CompressedTensors, 8, 1, false, construct_scheme<Fp8Scheme<true>>},
      {"w8a16", CompressedTensors, 8, 128, true, construct_scheme<PackedIntegerScheme>, false,
       true},
      {"w4a16", CompressedTensors, 4, 128, true, construct_scheme<PackedIntegerScheme>, false,
       true},
      {"nvfp4", CompressedTensors, 4, 16, false, construct_scheme<Nvfp4Scheme>, true, true},
      {"mxfp4", CompressedTensors, 4, 32, false, construct_scheme<MicroscaleScheme<Mxfp4>>, false,
       true},
      {"mlx-q2", Mlx, 2, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-q3", Mlx, 3, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-q4", Mlx, 4, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-q5", Mlx, 5, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-q6", Mlx, 6, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-q8", Mlx, 8, 64, true, construct_scheme<MlxAffineScheme>, false, true},
      {"mlx-mxfp4", Mlx, 4, 32, false, construct_scheme<MicroscaleScheme<MlxMxfp4>>, false, true},
      {"mlx-nvfp4", Mlx, 4, 16, false, construct_scheme<MicroscaleScheme<MlxNvfp4>>, false, true},
      {"mlx-mxfp8", Mlx, 8, 32, false, construct_scheme<MicroscaleScheme<MlxMxfp8>>},
      ggml_mix("gguf-bf16", Dtype::BF16, 32),
      ggml_mix("gguf-f16", Dtype::F16, 1),
      ggml_mix("gguf-q8_0", Dtype::Q8_0, 7),
      ggml_mix("gguf-q6_k", Dtype::Q6_K, 18),
      ggml_mix("gguf-q5_k_m", Dtype::Q5_K, 17),
      ggml_mix("gguf-q5_k_s", Dtype::Q5_K, 16),
      ggml_mix("gguf-q5_1", Dtype::Q5_1, 9),
      ggml_mix("gguf-q5_0", Dtype::Q5_0, 8),
      ggml_mix("gguf-q4_k_m", Dtype::Q4_K, 15),
      ggml_mix("gguf-q4_k_s", Dtype::Q4_K, 14),
      ggml_mix("gguf-q4_1", Dtype::Q4_1, 3),
      ggml_mix("gguf-q4_0", Dtype::Q4_0, 2),
      ggml_mix("gguf-iq4_nl", Dtype::IQ4_NL, 25),
      ggml_mix("gguf-iq4_xs", Dtype::IQ4_XS, 30),
      ggml_mix("gguf-q3_k_l", Dtype::Q3_K, 13),
      ggml_mix("gguf-q3_k_m", Dtype::Q3_K, 12),
      ggml_mix("gguf-q3_k_s", Dtype::Q3_K, 11),
      ggml_mix("gguf-q2_k", Dtype::Q2_K, 10),
      ggml_mix("mmproj-bf16", Dtype::BF16, 32),
      ggml_mix("mmproj-f16", Dtype::F16, 1),
      ggml_mix("mmproj-q8_0", Dtype::Q8_0, 7),
  });
}();

void check_group_size(const SchemeEntry& entry, uint64_t size) {
  if (entry.group_size_varies) {
    if (std::ranges::count(kVariableGroupSizes, size) == 0)
      fail("{} has no group size {}; use one of {}", entry.name, size,
           fmt::join(kVariableGroupSizes, ", "));
  } else if (size != entry.group_size) {
    fail("{} has no group size {}; its groups are fixed, so leave the size out", entry.name, size);
  }
}

}  // namespace

std::vector<std::string_view> scheme_names() {
  std::vector<std::string_view> names(kSchemeTable.size());
  std::ranges::transform(kSchemeTable, names.begin(), &SchemeEntry::name);
  return names;
}

const SchemeEntry& find_scheme(std::string_view name) {
  const auto* entry = std::ranges::find(kSchemeTable, name, &SchemeEntry::name);
  if (entry == kSchemeTable.end())
    fail("unknown scheme '{}'; use one of {}", name, fmt::join(scheme_names(), ", "));
  return *entry;
}

std::shared_ptr<const Scheme> make_scheme(std::string_view name,
                                          std::optional<uint64_t> group_size) {
  const SchemeEntry& entry = find_scheme(name);
  if (entry.construct == nullptr) fail("{} is a mix of dtypes, and has no single encoder", name);
  if (group_size) check_group_size(entry, *group_size);
  return entry.construct({std::string(name), entry.family, entry.bits,
                          group_size.value_or(entry.group_size), entry.needs_shared_magnitude});
}

}  // namespace graftfs
