#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/family.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

void check_donor(const Checkpoint& model, const Checkpoint& donor) {
  model.dialect->check_donor(model, donor);
  const auto own = model.dialect->hidden_size(model), other = donor.dialect->hidden_size(donor);
  if (own && other && *own != *other) {
    fail(
        "{} has hidden size {}, but the target has {}; the donor must come from the same base "
        "model",
        donor.stored ? donor.stored->label : "the donor", *other, *own);
  }
}

Checkpoint apply_graft(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& patterns = arguments.at("tensors");
  const bool replace = arguments.at("replace").boolean();
  const Checkpoint donor = context.load(arguments.at("from"), wanting(patterns));
  check_donor(model, donor);
  Tensors grafted;
  for (const std::string& name : select_tensors(donor.tensors, patterns, context))
    grafted.insert(grafted.end(), *donor.tensors.find(name));
  if (const Node* mapping = arguments.find("rename"))
    rename_tensors(grafted, map_names(grafted, *mapping, context));
  Names settings;
  if (const Node* keys = arguments.find("config"))
    for (const Node& key : keys->items()) settings.push_back(key.text());
  model.dialect->before_graft(model, donor, grafted, settings, context);

  for (auto& [name, tensor] : grafted) {
    if (model.tensors.erase(name) > 0 && !replace)
      fail(step_key("replace", "true"),
           "the target already has '{}'; strip it first, or say `replace: true`", name);
    add_tensor(model.tensors, name, std::move(tensor));
  }
  return model;
}

}  // namespace

Step graft_step() {
  return {
      "graft",
      "Adds tensors from another model",
      R"({from: ./base, tensors: "mtp.*"})",
      Step::Form::Keys,
      {{"from", Takes::Source, kRequired, "the donor"},
       {"tensors", Takes::Patterns, "*", "the tensors to add, by their names in the donor"},
       {"rename", Takes::Renames, kOptional, "new names for them"},
       {"replace", Takes::Boolean, "false", "whether they may replace tensors of the same name"},
       {"config", Takes::Texts, kOptional,
        "config keys to copy from the donor if the model lacks them"}},
      apply_graft};
}

}  // namespace graftfs
