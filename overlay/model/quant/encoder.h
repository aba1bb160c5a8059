#pragma once

#include <map>
#include <memory>
#include <vector>

#include "codec/scheme.h"
#include "overlay/model/quant/recognize.h"
#include "overlay/tensor/job.h"

namespace graftfs {

// Turns plain weights into quantized ones, computed when read.
class Encoder {
 public:
  explicit Encoder(std::shared_ptr<const Scheme> scheme);

  // `magnitude` is the shared_magnitude of the weight's fused set, for a scheme that needs one.
  Tensor encode(const Tensor& weight, const ReductionPtr& magnitude);

 private:
  // What all weights of one dtype and shape have in common.
  struct Layout {
    std::shared_ptr<const Job::Method> method;
    uint64_t unit_bytes;  // Of the input.
    std::vector<SchemePart> parts;
    std::shared_ptr<const QuantFormat> format;
    Dtype decoded_dtype;
  };

  Layout& layout_of(Dtype dtype, const Shape& shape);

  std::shared_ptr<const Scheme> scheme_;
  Recognizer recognizer_;
  // A large model has many weights of few shapes.
  std::map<std::pair<Dtype, Shape>, Layout> layouts_;
};

// The largest magnitude in some weights of one dtype.
ReductionPtr shared_magnitude(Dtype dtype, const std::vector<DataPtr>& weights);

}  // namespace graftfs
