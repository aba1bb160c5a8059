// Recognizes the weights whose codes run along their rows, which are those that decode_codes reads.

#include "base/error.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

// Fills in a format for one weight. Any of its methods may throw the format's problem.
class FormatReader {
 public:
  FormatReader(QuantFormat& format, const Quantized& weight)
      : format_(format),
        encoding_(format.encoding),
        settings_(format.settings->json),
        weight_(weight),
        codes_(weight.parts.front().tensor) {}

  // `kRead` reads the fields of one form. Returns the shape that the weight decodes to.
  template <void (FormatReader::*kRead)()>
  static Shape recognize(QuantFormat& format, const Quantized& weight) {
    FormatReader reader(format, weight);
    reader.read_common();
    (reader.*kRead)();
    return format.transposed ? reader.transposed_shape() : reader.checked_shape();
  }

  void read_common() {
    if (codes_.shape().size() < 2) fail("its quantized values are not a matrix");
    for (const QuantizedPart& part : weight_.parts)
      if (part.suffix == ".pre_quant_scale" || part.suffix == ".global_scale")
        fail("graftfs does not decode weights that have a {}", part.suffix.substr(1));
    encoding_.scale_dtype = scales().dtype() == Dtype::U8 ? Dtype::F8_E8M0 : scales().dtype();
    encoding_.rounding = Dtype::F32;
  }
  const Tensor& part(PartRole role, std::string_view what) const {
    return needed_part(weight_, role, what);
  }
  const Tensor& scales() const { return part(PartRole::Scales, "scales"); }

  static void expect(const Tensor& tensor, bool fits, std::string_view what) {
    if (!fits)
      fail("its {} are {} {}, which does not fit the config", what, dtype_name(tensor.dtype()),
           shape_text(tensor.shape()));
  }

  uint64_t count_at(std::string_view path) const {
    const uint64_t count = count_in(value_at(settings_, path));
    if (count == 0) fail("the config gives it no valid {}", path);
    return count;
  }

  void set_codes(std::string name, CodeKind kind, uint64_t bits, uint64_t group_size) {
    if (bits < 2 || bits > 8) fail("graftfs does not decode {}-bit codes", bits);
    format_.name = std::move(name);
    encoding_.kind = kind;
    encoding_.bits = static_cast<unsigned>(bits);
    encoding_.group_size = group_size;
  }

  void set_blocks(const Json& sides) {
    if (!sides.is_array() || sides.size() != 2 || count_in(sides[0]) * count_in(sides[1]) == 0)
      fail("the config gives it no valid block size");
    format_.name += "-block";
    format_.block_rows = count_in(sides[0]);
    encoding_.group_size = count_in(sides[1]);
  }

  void set_global_scale(GlobalScale use) {
    const Tensor& global = part(PartRole::GlobalScale, "global scale");
    expect(global, global.dtype() == Dtype::F32 && element_count(global.shape()) == 1,
           "global scales");
    encoding_.global = use;
  }

  void read_mlx() {
    const std::string mode = text_at(settings_, "mode");
    expect(codes_, codes_.dtype() == Dtype::U32, "codes");
    if (mode == "affine") {
      set_codes(fmt::format("mlx-q{}", count_at("bits")), CodeKind::MlxAffine, count_at("bits"),
                count_at("group_size"));
      expect(scales(), is_plain_float(scales().dtype()), "scales");
      encoding_.rounding = scales().dtype();
      format_.offsets = QuantFormat::Offsets::LikeScales;
      return;
    }
    if (mode != "mxfp4" && mode != "nvfp4" && mode != "mxfp8")
      fail("graftfs does not decode MLX's mode '{}'", mode);
    set_codes("mlx-" + mode, mode == "mxfp8" ? CodeKind::E4M3 : CodeKind::E2M1,
              mode == "mxfp8" ? 8 : 4, mode == "nvfp4" ? 16 : 32);
    expect(scales(), scales().dtype() == Dtype::U8, "scales");
    if (mode == "nvfp4") encoding_.scale_dtype = Dtype::F8_E4M3;
    encoding_.rounding = Dtype::BF16;
  }

  void read_compressed_tensors() {
    if (settings_.is_null()) fail("no config group targets it");
    if (!value_at(format_.declaration->config, "transform_config").empty())
      fail("graftfs does not undo the rotations of a transform_config");
    read_compressed_codes();
    const std::string strategy = text_at(settings_, "weights.strategy");
    if (strategy == "block")
      set_blocks(value_at(settings_, "weights.block_structure"));
    else if (strategy == "group" || strategy == "tensor_group")
      encoding_.group_size = count_at("weights.group_size");
    else if (strategy == "tensor")
      format_.block_rows = 0;
    else if (strategy != "channel")
      fail("graftfs does not decode the strategy '{}'", strategy);
    if (strategy == "tensor_group") set_global_scale(GlobalScale::Divides);
    encoding_.rounding = is_plain_float(scales().dtype()) ? scales().dtype() : Dtype::BF16;
    if (value_at(settings_, "weights.symmetric") != false) return;
    if (encoding_.kind != CodeKind::Offset && encoding_.kind != CodeKind::Signed)
      fail("graftfs does not decode floating-point codes with zero points");
    const bool packed = part(PartRole::Offsets, "zero points").dtype() == Dtype::I32;
    format_.offsets =
        packed ? QuantFormat::Offsets::PackedAlongRows : QuantFormat::Offsets::SignedBytes;
  }

  void read_compressed_codes() {
    const uint64_t bits = count_at("weights.num_bits");
    const bool micro = encoding_.scale_dtype == Dtype::F8_E8M0;
    if (text_at(settings_, "format") == "marlin-24") fail("graftfs does not decode marlin-24");
    if (text_at(settings_, "weights.type") == "float") {
      expect(codes_, codes_.dtype() == (bits == 4 ? Dtype::U8 : Dtype::F8_E4M3), "codes");
      if (bits == 4) return set_codes(micro ? "mxfp4" : "nvfp4", CodeKind::E2M1, 4, 0);
      return set_codes(micro ? "mxfp8" : "fp8", CodeKind::E4M3, 8, 0);
    }
    const uint64_t input_bits = count_in(value_at(settings_, "input_activations.num_bits"));
    std::string name = fmt::format("w{}a{}", bits, input_bits != 0 ? input_bits : 16);
    expect(scales(), is_plain_float(scales().dtype()), "scales");
    if (codes_.dtype() == Dtype::I8) return set_codes(std::move(name), CodeKind::Signed, 8, 0);
    expect(codes_, codes_.dtype() == Dtype::I32, "codes");
    set_codes(std::move(name), CodeKind::Offset, bits, 0);
  }

  void read_fp8() {
    if (codes_.dtype() == Dtype::I8 || codes_.dtype() == Dtype::U8) {
      expect(scales(), encoding_.scale_dtype == Dtype::F8_E8M0, "scales");
      return set_codes("mxfp4", CodeKind::E2M1, 4, 32);
    }
    expect(codes_, codes_.dtype() == Dtype::F8_E4M3, "codes");
    set_codes("fp8", CodeKind::E4M3, 8, 0);
    if (const Json& sides = value_at(settings_, "weight_block_size"); !sides.is_null())
      set_blocks(sides);
    else if (element_count(scales().shape()) == 1)
      format_.block_rows = 0;
  }

  void read_modelopt() {
    const std::string algorithm = text_at(settings_, "quant_algo");
    if (algorithm == "FP8" && codes_.dtype() == Dtype::F8_E4M3) return read_fp8();
    if (!algorithm.ends_with("NVFP4"))
      fail("graftfs does not decode ModelOpt's algorithm '{}'", algorithm);
    expect(codes_, codes_.dtype() == Dtype::U8, "codes");
    expect(scales(), scales().dtype() == Dtype::F8_E4M3, "scales");
    const Json& group_size = value_at(modelopt_settings(*format_.declaration), "group_size");
    set_codes("nvfp4", CodeKind::E2M1, 4, count_in(group_size) != 0 ? count_in(group_size) : 16);
    set_global_scale(GlobalScale::Multiplies);
  }

  // Codes [.., N, K/32, 16] and scales [.., N, K/32] stand for a weight [.., K, N].
  void read_blocks() {
    Shape shape = codes_.shape();
    expect(codes_, codes_.dtype() == Dtype::U8 && shape.size() >= 3 && shape.back() == 16, "codes");
    shape.pop_back();
    expect(scales(), encoding_.scale_dtype == Dtype::F8_E8M0 && scales().shape() == shape,
           "scales");
    set_codes("mxfp4", CodeKind::E2M1, 4, 32);
    format_.transposed = true;
  }

 private:
  Shape transposed_shape() const {
    Shape shape = scales().shape();
    shape.back() *= 32;
    std::swap(shape.back(), shape[shape.size() - 2]);
    return shape;
  }

  Shape checked_shape() const {
    Shape shape = codes_.shape();
    const uint64_t row_bits = shape.back() * dtype_bits(codes_.dtype());
    expect(codes_, row_bits % encoding_.bits == 0, "codes");
    shape.back() = row_bits / encoding_.bits;

    Shape grid = shape;
    uint64_t& grid_rows = grid[grid.size() - 2];
    grid_rows = format_.block_rows != 0 ? ceil_div(grid_rows, format_.block_rows) : 1;
    grid.back() = encoding_.group_size != 0 ? ceil_div(grid.back(), encoding_.group_size) : 1;
    const Dtype dtype = encoding_.scale_dtype;
    const bool readable = is_plain_float(dtype) || dtype == Dtype::F8_E8M0 ||
                          (dtype == Dtype::F8_E4M3 && encoding_.kind == CodeKind::E2M1);
    const bool laid_out = format_.block_rows == 0
                              ? element_count(scales().shape()) == element_count(grid)
                              : scales().shape() == grid;
    if (!readable || !laid_out)
      fail("its scales are {} {}, but the config asks for {} on a weight of {}",
           dtype_name(scales().dtype()), shape_text(scales().shape()), shape_text(grid),
           shape_text(shape));
    check_offsets();
    if (const Tensor* index = find_part(weight_, PartRole::GroupIndex)) {
      if (format_.block_rows != 1 || encoding_.kind == CodeKind::MlxAffine)
        fail("graftfs does not decode {} with a g_idx", format_.name);
      expect_part(*index, "g_idx", Dtype::I32, {shape.back()});
    }
    return shape;
  }

  void check_offsets() const {
    if (format_.offsets == QuantFormat::Offsets::None) return;
    const Tensor& offsets = part(PartRole::Offsets, "biases");
    Shape shape = scales().shape();
    Dtype dtype =
        format_.offsets == QuantFormat::Offsets::LikeScales ? scales().dtype() : Dtype::I8;
    if (format_.offsets == QuantFormat::Offsets::PackedAlongRows && shape.size() == 2) {
      shape[0] = ceil_div(shape[0] * encoding_.bits, 32);
      dtype = Dtype::I32;
    }
    expect(offsets, offsets.dtype() == dtype && offsets.shape() == shape, "offsets");
  }

  QuantFormat& format_;
  Encoding& encoding_;
  const Json& settings_;
  const Quantized& weight_;
  const Tensor& codes_;
};

}  // namespace

Shape recognize_compressed_tensors(QuantFormat& format, const Quantized& weight) {
  return FormatReader::recognize<&FormatReader::read_compressed_tensors>(format, weight);
}

Shape recognize_mlx(QuantFormat& format, const Quantized& weight) {
  return FormatReader::recognize<&FormatReader::read_mlx>(format, weight);
}

Shape recognize_fp8(QuantFormat& format, const Quantized& weight) {
  return FormatReader::recognize<&FormatReader::read_fp8>(format, weight);
}

Shape recognize_blocks(QuantFormat& format, const Quantized& weight) {
  return FormatReader::recognize<&FormatReader::read_blocks>(format, weight);
}

Shape recognize_modelopt(QuantFormat& format, const Quantized& weight) {
  return FormatReader::recognize<&FormatReader::read_modelopt>(format, weight);
}

const Tensor& needed_part(const Quantized& weight, PartRole role, std::string_view what) {
  const Tensor* found = find_part(weight, role);
  if (found == nullptr) fail("it has no {}", what);
  return *found;
}

void expect_part(const Tensor& part, std::string_view what, Dtype dtype, const Shape& shape) {
  if (part.dtype() != dtype || part.shape() != shape)
    fail("its {} is {} {}, where its other parts ask for {} {}", what, dtype_name(part.dtype()),
         shape_text(part.shape()), dtype_name(dtype), shape_text(shape));
}

}  // namespace graftfs
