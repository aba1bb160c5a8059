#pragma once

// Loaders match a compressed-tensors config against their own names for a module, which may not be
// the stored one.

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// The linear layers that transformers makes of the tensor, if they have other names.
std::vector<std::string> transformers_aliases(const Architecture& architecture,
                                              std::string_view name, const Tensor& tensor);
// What SGLang asks about in its place.
std::vector<std::string> sglang_aliases(const Architecture& architecture, std::string_view name,
                                        const Tensor& tensor);
// Those that a config should list: SGLang's only in a view that is for it.
std::vector<std::string> aliases_of(const Architecture& architecture, std::string_view name,
                                    const Tensor& tensor);

}  // namespace graftfs
