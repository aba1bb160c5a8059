#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

enum class SchemeFamily : uint8_t { Mlx, CompressedTensors, Ggml };

// One of the tensors that a quantized weight is stored as.
struct SchemePart {
  std::string_view suffix;  // After the module's path, as ".weight" or ".weight_scale".
  Dtype dtype;
  Shape shape;
  // Units [a, b) fill bytes [a * unit_bytes, b * unit_bytes), cut at the part's size. A part
  // that describes the whole weight (its shape, its global scale) has its size here, so the
  // first unit fills it.
  uint64_t unit_bytes;
};

struct EncodeRun {
  Dtype dtype;             // BF16, F16 or F32.
  const Shape& shape;      // Of the whole weight.
  ConstBytes values;       // Whole units; the weight's last may be short.
  float shared_magnitude;  // The largest in the fused set, where the scheme needs it.
  // One for each column, or none. With them, `values` are whole rows and the scales are searched.
  std::span<const float> importances = {};
};

// A way to quantize. It cuts a weight into units that are encoded independently.
class Scheme {
 public:
  struct Facts {
    std::string name;  // As in a recipe.
    SchemeFamily family;
    unsigned bits;
    uint64_t group_size;  // Must divide the last axis. 1 for fp8 and fp8-block, which take any.
    bool needs_shared_magnitude;
  };

  explicit Scheme(Facts facts) : facts_(std::move(facts)) {}
  virtual ~Scheme() = default;

  const Facts& facts() const { return facts_; }

  // Elements in a unit: a group, a row or a band of rows.
  virtual uint64_t unit_elements(const Shape& shape) const = 0;
  // The codes come first.
  virtual std::vector<SchemePart> parts(Dtype dtype, const Shape& shape) const = 0;
  // Fills one span for each part, some of which may be empty. Returns false if a value, or a
  // scale derived from the values, is NaN or infinite.
  [[nodiscard]] virtual bool encode(const EncodeRun& run, std::span<const Bytes> out) const = 0;

 private:
  Facts facts_;
};

// A row of the registry of schemes, which are the values of `quantize`.
struct SchemeEntry {
  std::string_view name;
  SchemeFamily family;
  unsigned bits = 0;
  uint64_t group_size = 0;
  bool group_size_varies = false;
  std::shared_ptr<const Scheme> (*construct)(Scheme::Facts) = nullptr;
  bool needs_shared_magnitude = false;
  bool takes_importances = false;

  // A scheme of ggml is a mix of dtypes, and has these in place of all the above.
  Dtype main_dtype = Dtype::F32;
  uint32_t file_type = 0;
  bool is_projector = false;  // It converts a model's vision tower, and leaves out the rest.
};

std::vector<std::string_view> scheme_names();

// Throws for an unknown name.
const SchemeEntry& find_scheme(std::string_view name);

// Also throws for a mix, and for a group size that the scheme does not have.
std::shared_ptr<const Scheme> make_scheme(std::string_view name,
                                          std::optional<uint64_t> group_size = std::nullopt);

}  // namespace graftfs
