#include <algorithm>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "codec/npy.h"
#include "overlay/container/container.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

DataPtr widened_to_f32(const Tensor& tensor) {
  const auto kernel = [dtype = tensor.dtype()](const Pass& pass) {
    std::vector<float> values(pass.count);
    widen(dtype, pass.in[0], values);
    std::ranges::copy(std::as_bytes(std::span(values)), pass.out[0].begin());
    return true;
  };
  const uint64_t count = element_count(tensor.shape());
  return make_job({"widen",
                   fmt::format("1 {}", dtype_name(tensor.dtype())),
                   count,
                   {{tensor.data(), dtype_width(tensor.dtype())}},
                   {{count * sizeof(float), sizeof(float)}},
                   kernel})
      .front();
}

WeightLayout lay_out_npy(std::vector<SharedTensor> tensors, const Checkpoint& /*checkpoint*/,
                         const OutputOptions& /*output*/, TensorPool& /*pool*/) {
  WeightLayout layout;
  for (; !tensors.empty(); tensors.pop_back())
    layout.files.push_back(npy_file(npy_name(tensors.back()->name), *tensors.back()));
  return layout;
}

}  // namespace

const Container kNpy{"npy", "safetensors", lay_out_npy};

ViewFilePtr npy_file(std::string path, const NamedTensor& named) {
  const Tensor& tensor = named.tensor;
  const std::optional<Dtype> dtype = npy_dtype(tensor.dtype());
  if (!dtype) fail("tensor '{}': .npy has no dtype for {}", named.name, dtype_name(tensor.dtype()));
  const Tensor shown =
      dtype == tensor.dtype() ? tensor : Tensor(*dtype, tensor.shape(), widened_to_f32(tensor));
  return tensor_file(std::move(path),
                     packed_contents(npy_header(*dtype, tensor.shape()), {named.name, shown}));
}

}  // namespace graftfs
