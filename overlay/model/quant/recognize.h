#pragma once

#include <memory>
#include <vector>

#include "overlay/model/quant/settings.h"

namespace graftfs {

// Works out the format of quantized weights from a declaration and their parts' dtypes and shapes.
class Recognizer {
 public:
  explicit Recognizer(Declaration declaration);

  QuantMethod method() const { return declaration_->method; }
  // The parts as one weight. If they do not fit the declaration, its format has a `problem`.
  Tensor join(std::string_view module, std::vector<QuantizedPart> parts);

 private:
  std::shared_ptr<const QuantFormat> shared(QuantFormat format);

  std::shared_ptr<const Declaration> declaration_;
  SettingsIndex settings_;
  std::vector<std::shared_ptr<const QuantFormat>> formats_;
};

}  // namespace graftfs
