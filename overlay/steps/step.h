#pragma once

#include <functional>
#include <string>
#include <vector>

#include "overlay/format/checkpoint_reader.h"
#include "overlay/model/pattern.h"
#include "overlay/recipe/keys.h"

namespace graftfs {

struct LeftAlone {
  std::string tensor, reason;
};

// What `plan` says of one step.
struct StepReport {
  std::string step, place;
  // Names that appeared, names that went, and names whose tensor is now another.
  size_t added = 0, removed = 0, changed = 0;
  std::vector<std::string> notes;
  std::vector<LeftAlone> left_alone;
};

// A step's way to other sources and to the user.
class StepContext {
 public:
  virtual ~StepContext() = default;

  // Any source: a path, a Hub model, `view:NAME`, or the long form with pins.
  virtual Checkpoint load(const Node& source, const LoadRequest& request) = 0;
  // A path of the recipe with `~` and `${VAR}` expanded, made absolute.
  virtual Path resolve_path(const Node& where, std::string_view path) = 0;
  virtual bool exists(const Path& path) = 0;
  // Reads a small file that the recipe names.
  virtual std::string read_input(const Node& where, const Path& path) = 0;
  // A warning, which is an error under --strict.
  virtual void warn(const Node& where, std::string_view message) = 0;
  // A warning about a view that works, which --strict lets pass.
  virtual void advise(const Node& where, std::string_view message) = 0;

  void note(std::string text) { report.notes.push_back(std::move(text)); }
  void leave_alone(std::string tensor, std::string reason) {
    report.left_alone.push_back({std::move(tensor), std::move(reason)});
  }

  // The step had `optional: true`, which is gone from its arguments.
  bool optional = false;
  StepReport report;
};

struct Step {
  std::string_view name, summary, example;
  // With a short form, a value that is not a map goes to the first key, as in `cast: f16`.
  enum class Form : uint8_t { Keys, KeysOrShort, Renames } form;
  RecipeKeys keys;
  // Gets the arguments as bind() returns them. It sees headers and configs, never tensor data. An
  // Error that it throws gets the step's place and name put in front.
  Checkpoint (*apply)(Checkpoint model, const Node& arguments, StepContext& context);
  // Whether it takes a model that is GGUF already.
  enum class Gguf : uint8_t { Refused, Works } on_gguf = Gguf::Refused;

  // The arguments in long form, checked against `keys` and with their defaults.
  Node bind(const Node& arguments) const;
  std::string with_right_form(std::string_view complaint) const {
    return fmt::format("{0}{1} this step as in `{2}: {3}`, or see `graftfs help {2}`", complaint,
                       complaint.ends_with('?') ? " Write" : "; write", name, example);
  }
};

const std::vector<Step>& all_steps();
// Throws for an unknown name, suggesting the nearest.
const Step& find_step(const Node& name);
// Runs a step as a part of something else. There is at least one argument.
Checkpoint apply_step(const std::string& name,
                      const std::vector<std::pair<std::string, Node>>& arguments, Checkpoint model,
                      StepContext& context);

}  // namespace graftfs
