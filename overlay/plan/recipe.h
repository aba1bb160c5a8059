#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "codec/safetensors.h"
#include "overlay/container/container.h"
#include "overlay/steps/keys.h"

namespace graftfs {

// A step as typed on the command line: {"--strip", "mtp.*"}.
struct StepFlag {
  std::string flag, value;
};

// What a command works on: a recipe file, or a model with step flags.
struct Target {
  std::string name;
  std::vector<StepFlag> flags;
  Path working_folder;                // Where relative paths of the command line start.
  std::optional<std::string> loader;  // --for, which overrules the views' own.
};

struct StepCall {
  Node name, arguments;
  bool optional = false;
};

struct ViewRecipe {
  std::string name;  // "." for the root.
  Node body;
  std::optional<Node> from;
  std::vector<StepCall> steps;
  OutputOptions output;
  std::optional<Loader> loader;
  std::optional<Node> architecture;
};

struct Recipe {
  Node document;
  std::optional<Path> file;
  Path base;  // Where its relative paths start.
  std::vector<ViewRecipe> views;
};

struct DocumentKeys {
  RecipeKeys view, output, source, architecture;
};

const DocumentKeys& document_keys();
std::vector<std::string_view> loader_names();

Recipe read_recipe(const Target& target);
// Checks the keys of a parsed document, and the names of its views and steps.
std::vector<ViewRecipe> parse_views(const Node& document);

}  // namespace graftfs
