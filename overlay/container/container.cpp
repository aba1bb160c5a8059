#include "overlay/container/container.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/source/file_names.h"

namespace graftfs {

const Container& container_named(std::string_view name) {
  return **std::ranges::find(kContainers, name, &Container::name);
}

const Container* container_of_file(std::string_view path) {
  for (const Container* container : kContainers)
    if (!container->ending.empty() && lower_case(path).ends_with(container->ending))
      return container;
  return nullptr;
}

ViewFiles lay_out(Checkpoint& checkpoint, const OutputOptions& output, TensorPool& pool) {
  const std::string stem = output.stem.value_or(checkpoint.stem);
  const bool has_tensors = !checkpoint.tensors.empty();
  const std::string_view usual = checkpoint.dialect->container();
  const Container& container =
      output.container != nullptr ? *output.container : container_named(usual);
  if (container.holds != usual)
    fail("the model is {}, and graftfs cannot show it as {}", usual, container.name);
  WeightLayout weights = container.lay_out(pool.as_stored(std::exchange(checkpoint.tensors, {})),
                                           checkpoint, output, pool);
  ViewFiles layout{std::move(weights.files), {}};
  std::string adapter;  // The weights of one that lies beside the model's, and still fits.
  for (const OwnAdapter& own : own_adapters(checkpoint))
    if (own.folder.empty() && !checkpoint.adapters.unfit.contains(own.folder))
      adapter = own.weights;
  for (const auto& [name, file] : checkpoint.files) {
    const bool belongs = file.content || name == adapter ||
                         (name == kAdapterConfigFile &&
                          (stem == kAdapterStem || !has_tensors || !adapter.empty())) ||
                         (weights.as_stored && file.folder == checkpoint.stored->folder);
    if (belongs || !stands_for_weights(name)) {
      layout.files.push_back(plain_file(name, file.open(name)));
    } else {
      layout.hidden.push_back(name);
    }
  }
  std::ranges::sort(
      layout.files, {}, [](const ViewFilePtr& file) -> auto& { return file->path; });
  return layout;
}

}  // namespace graftfs
