#include "overlay/tensor/memo.h"

#include <algorithm>

namespace graftfs {

DataPtr checked_by(DataPtr data, DataPtr witness, std::string claim,
                   std::function<void(const Data& witness)> check) {
  const uint64_t size = data->size();
  const auto kernel = [check = std::move(check), passed = Memo<bool>()](const Pass& pass) {
    std::ranges::copy(pass.in[0], pass.out[0].begin());
    return passed.get([&] {
      check(*pass.job.inputs()[1].data);
      return true;
    });
  };
  return make_job({.label = "check",
                   .definition = std::move(claim),
                   .units = size,
                   .inputs = {{std::move(data), 1}, {std::move(witness), 0}},
                   .outputs = {{size, 1}},
                   .kernel = kernel})
      .front();
}

}  // namespace graftfs
