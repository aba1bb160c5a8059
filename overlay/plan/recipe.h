#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/container/container.h"
#include "overlay/plan/resolutions.h"
#include "overlay/plan/watch.h"
#include "overlay/recipe/keys.h"
#include "overlay/recipe/variables.h"
#include "overlay/source/journal.h"

namespace graftfs {

// A source that starts like this is another view of the recipe.
inline constexpr std::string_view kViewPrefix = "view:";

// The place of what was typed.
inline constexpr std::string_view kCommandLine = "command line";

// A step as typed on the command line: {"--strip", "mtp.*"}.
struct StepFlag {
  std::string flag, value;
};

// What a command works on: a recipe file, a model or a mergekit config, with step flags.
struct Target {
  std::string name;
  std::vector<StepFlag> flags;
  Path working_folder;                           // Where relative paths of the command line start.
  std::optional<std::string> loader;             // --for, which overrules the views' own.
  std::vector<std::string> assignments = {};     // From --set.
  std::optional<std::string> shard_size = {};    // It overrules the views' own too.
  std::vector<std::string> allowed = {};         // From --allow, for every view.
  std::optional<std::string> piped_recipe = {};  // Kept, since a pipe can be read only once.
};

struct StepCall {
  Node name, arguments;
  bool optional = false;
  bool follows_recipe = false;  // It is a flag after one, so its paths start at the working folder.
};

struct ViewRecipe {
  std::string name;  // "." for the root.
  Node body;
  std::optional<Node> from;
  std::vector<StepCall> steps;
  // The last of those that are flags after the recipe, or null. A view that is built on this one
  // does not get them from here, since it has them too.
  Node flag_steps;
  OutputOptions output;  // Without the metadata, whose meaning depends on the container.
  std::optional<Node> metadata;
  std::optional<Loader> loader;
  std::vector<std::string> allowed;
  std::optional<Node> architecture;
  Variables variables;                // They expand in the mergekit configs that it names too.
  bool is_of_folders = false;         // One of a sweep over `folders`.
  bool is_container_implied = false;  // Only the name of an export's file asks for it.
  bool may_be_refused = false;        // It is only a trial, and is left out if it fails.

  void each_scalar(const std::function<void(const Node&)>& visit) const {
    body.each_scalar(visit);
    flag_steps.each_scalar(visit);
  }

  // Returns where its files appear, which is "" for the root.
  std::string folder() const { return output.folder.value_or(name == "." ? "" : name); }
};

struct Recipe {
  Node document;
  Node flag_steps;  // The list of steps that flags add to each view, or null.
  std::optional<Path> file;
  bool is_of_flags = false;
  bool needs_names = false;  // Whether a view may be GGUF. Finding a model's name reads its card.
  Path base;                 // Where its relative paths start.
  Path working_folder;
  Variables settings;  // From --set.
  std::set<std::string> unused_settings;
  Watched watched;
  std::vector<ViewRecipe> views;  // None if its `folders` match nothing.
  // The record of the thin folder that the target is, unless flags change its view.
  std::optional<Path> thin;
  // These two belong to the recipe in such a record.
  Meanings meanings;
  std::optional<Loader> checked_for;  // Unlike a view's loader, the steps do not see it.
};

struct DocumentKeys {
  RecipeKeys view, output, source, architecture;
};

const DocumentKeys& document_keys();
std::vector<std::string_view> loader_names();
// `name` must be one of those.
Loader loader_named(std::string_view name);

// Returns the view's body, in which the flags that overrule its keys have become those keys.
Node body_with_flags(const ViewRecipe& view);

bool has_recipe_ending(const Path& path);
Node read_yaml(const Path& path, const std::string& label, Journal& journal);

// Reads the recipe if the name is `-` or a descriptor's path, as a shell's <(...) gives.
std::optional<std::string> read_piped_recipe(const std::string& name);

// The recipe's `watched` is `watched` plus the files and folders that this reads.
Recipe read_recipe(const Target& target, Journal& journal, Watched watched = {});

// Fills in the views of a parsed document. Checks its keys, and the names of its views and steps.
void parse_views(Recipe& recipe, Journal& journal);

}  // namespace graftfs
