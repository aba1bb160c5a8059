#pragma once

#include <functional>
#include <string>
#include <vector>

#include "overlay/recipe/context.h"
#include "overlay/recipe/keys.h"

namespace graftfs {

struct Step {
  std::string_view name, summary, example;
  // With a short form, a value that is not a map goes to the first key, as in `cast: f16`.
  enum class Form : uint8_t { Keys, KeysOrShort, Renames } form;
  RecipeKeys keys;
  // Gets the arguments as bind() returns them. It sees headers and configs, never tensor data. An
  // Error that it throws gets the step's place and name put in front.
  Checkpoint (*change)(Checkpoint model, const Node& arguments, StepContext& context);

  // Runs `change`, once the model's own adapter is merged if the step needs that.
  Checkpoint apply(Checkpoint model, const Node& arguments, StepContext& context) const;

  // Returns the arguments in long form, checked against `keys` and with their defaults.
  Node bind(const Node& arguments) const;
  std::string with_right_form(std::string_view complaint) const {
    return fmt::format("{0}{1} this step as in `{2}: {3}`, or see `graftfs help {2}`", complaint,
                       complaint.ends_with('?') ? " Write" : "; write", name, example);
  }
};

const std::vector<Step>& all_steps();

// Throws for an unknown name, suggesting the nearest.
const Step& find_step(const Node& name);

// Runs a step on behalf of other code, such as a merge. `arguments` must not be empty.
Checkpoint apply_step(const std::string& name,
                      const std::vector<std::pair<std::string, Node>>& arguments, Checkpoint model,
                      StepContext& context);

}  // namespace graftfs
