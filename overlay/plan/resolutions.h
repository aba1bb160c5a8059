#pragma once

// What the words of a recipe stood for when it was planned. With these, the same words mean the
// same in another folder, under other variables, and after a branch of the Hub has moved on.

#include <map>
#include <set>

#include "overlay/recipe/context.h"

namespace graftfs {

struct RecipeWord {
  enum class Kind : uint8_t {
    Source,     // Stands for an absolute path, or a place on the Hub at one commit.
    Merge,      // For {file, config}: a mergekit config, with the view's variables expanded.
    Pins,       // For {file, pins}, with the pins as {NAME: {sha256, size}}.
    OtherPath,  // For an absolute path.
    Exists,     // The word is an absolute path, and this is whether anything was there.
    Folders,    // For the list of folders that a mean took.
    Name        // The word is a view's name, and this is what its model is called.
  };

  Kind kind;
  std::string text;
  std::string config = {};  // The mergekit config that has the word, if not the recipe.
  std::string view = {};    // Only for a merge, since each view has its own variables.

  auto operator<=>(const RecipeWord&) const = default;
};

using Meanings = std::map<RecipeWord, Node>;

// A source that a view has loaded.
struct ModelOrigin {
  std::string word;      // As in the recipe.
  std::string location;  // Its canonical path, or its URL at one commit.
  // The plan's sources keep it while the plan is made.
  std::weak_ptr<Folder> folder;
  std::string step;  // Empty for `from` and its `base`.
  LoadRequest::Kind kind;
  bool is_pinned;
};

// What planning has found, and for which views.
struct Resolutions {
  struct OfView {
    std::set<RecipeWord> words;
    std::set<std::string> views;  // Those that it names.
    std::vector<ModelOrigin> origins;
  };

  Meanings meanings;
  std::map<std::string, OfView> by_view;

  // Returns the view, and then all those that it is built on.
  std::vector<std::string> views_behind(const std::string& view) const;
};

// The place in a recipe whose words are being resolved.
struct WordScope {
  const Meanings* given;  // Those of a thin folder.
  Resolutions* found;
  std::string view, config = {};

  // Null unless the word has a given meaning.
  const Node* recall(RecipeWord::Kind kind, const std::string& text) const;
  // Calls `make` unless the word has been recorded before.
  void record(RecipeWord::Kind kind, const std::string& text,
              const std::function<Node()>& make) const;
  // Returns the given meaning, or else the answer of `ask`, and records it.
  std::string resolve(RecipeWord::Kind kind, const std::string& text,
                      const std::function<std::string()>& ask) const;
  // Records that `step` has opened `source`, which is in short or long form.
  void add_origin(const Node& source, const std::string& location, const FolderPtr& folder,
                  const std::string& step, LoadRequest::Kind kind) const;
};

}  // namespace graftfs
