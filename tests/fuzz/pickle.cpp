// The input is the data.pkl of a PyTorch file. A tensor that is accepted must lie within its reach.

#include "codec/state_dict.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(pickle) {
  const Pickle pickle(input);
  const auto pointer = input.size() % 4 == 0 ? std::optional("/ema/0") : std::nullopt;
  for (const auto& [name, tensor] : find_state_dict(pickle.root(), pointer).tensors) {
    if (!tensor.problem.empty()) continue;
    require(tensor.shape.size() == tensor.strides.size() && tensor.shape.size() <= kMaxRank);
    const uint64_t elements = tensor.reach() / dtype_width(tensor.dtype);
    require((elements == 0) == (element_count(tensor.shape) == 0));
    for (size_t axis = 0; elements > 0 && axis < tensor.shape.size(); ++axis)
      require(tensor.offset + (tensor.shape[axis] - 1) * tensor.strides[axis] < elements);
  }
}
