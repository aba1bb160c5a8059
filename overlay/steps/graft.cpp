#include <set>

#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/family.h"
#include "overlay/steps/moves.h"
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

// Gives the tensors their new names, and returns the old and new name of each.
std::vector<Renaming> rename_grafted(Tensors& grafted, const Checkpoint& donor, const Node* mapping,
                                     StepContext& context) {
  std::vector<Renaming> moves;
  if (mapping != nullptr)
    moves = with_scales(donor, grafted, map_names(grafted, *mapping, context));
  std::set<std::string> unmoved;
  for (const auto& entry : grafted) unmoved.insert(unmoved.end(), entry.first);
  for (const Renaming& move : moves) unmoved.erase(move.from);
  rename_tensors(grafted, moves);
  for (const std::string& name : unmoved) moves.push_back({name, name});
  return moves;
}

// Returns the model's tensors that must go for the grafted ones, with their scales.
Tensors replaced_by(const Tensors& grafted, const Checkpoint& model) {
  Names names;
  for (const auto& entry : grafted) {
    if (model.tensors.contains(entry.first)) names.push_back(entry.first);
    for (std::string& rival : model.dialect->rivals_of(entry.first))
      if (model.tensors.contains(rival)) names.push_back(std::move(rival));
  }
  return with_scales(model, names);
}

Checkpoint apply_graft(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& patterns = arguments.at("tensors");
  const bool replace = arguments.at("replace").boolean();
  const Checkpoint donor = context.load(arguments.at("from"), wanting(patterns));
  check_donor(model, donor);
  Tensors grafted = with_scales(donor, select_tensors(donor.tensors, patterns, context));
  const auto moves = rename_grafted(grafted, donor, arguments.find("rename"), context);
  Names settings;
  if (const Node* keys = arguments.find("config"))
    for (const Node& key : keys->items()) settings.push_back(key.text());
  model.dialect->before_graft(model, donor, grafted, settings, context);
  model.dialect->before_moves(model, donor, moves, context);

  for (const auto& entry : replaced_by(grafted, model)) {
    if (!replace)
      fail(step_key("replace", "true"),
           "the target already has '{}'; strip it first, or say `replace: true`", entry.first);
    model.tensors.erase(entry.first);
  }
  for (auto& [name, tensor] : grafted) add_tensor(model.tensors, name, std::move(tensor));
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
