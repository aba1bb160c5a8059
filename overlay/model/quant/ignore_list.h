#pragma once

#include <string>
#include <vector>

#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/module_rules.h"

namespace graftfs {

// The lists, in a declaration, of modules that are not quantized. Loaders differ in which they
// read.
std::vector<Json*> ignore_lists(Declaration& declaration);
ModuleRules ignore_rules(const Json& list, QuantMethod method);

// The names under which loaders would expect this tensor to be quantized unless they are listed.
// Empty for a tensor that the method never quantizes.
std::vector<std::string> names_to_ignore(const Architecture& architecture, std::string_view name,
                                         const Tensor& tensor, QuantMethod method);

void update_ignore_lists(Declaration& declaration, const QuantChanges& changes);

}  // namespace graftfs
