#pragma once

#include <string_view>

#include "overlay/steps/node.h"

namespace graftfs {

// Runs `action`, and puts the tensor's name in front of an error that has no place yet.
auto about_tensor(std::string_view name, const auto& action) {
  try {
    return action();
  } catch (const RecipeError&) {
    throw;
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

}  // namespace graftfs
