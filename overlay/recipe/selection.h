#pragma once

// Selects tensors by pattern, with the diagnostics that all steps share. Matching nothing is an
// error that shows the closest names. An unused pattern in a list, or one that names only parts of
// a quantized weight, is a warning. `optional` silences both.

#include <string>
#include <vector>

#include "overlay/model/pattern.h"
#include "overlay/recipe/context.h"

namespace graftfs {

// Compiles one pattern, or a list of them; errors name the place.
std::vector<Pattern> patterns_of(const Node& patterns);
Template template_of(const Node& text);
bool matches_any(const std::vector<Pattern>& patterns, std::string_view name);

struct Match {
  std::string name;
  size_t pattern;  // The first of the list that matches.
  Captures captures;
};

// Says what may have been meant by a pattern that matches nothing, or returns "".
using PatternHint = std::function<std::string(const std::string& pattern)>;

// These return the matches in name order.
std::vector<Match> match_tensors(const Tensors& tensors, const Node& patterns, StepContext& context,
                                 const PatternHint& hint = {});
std::vector<std::string> select_tensors(const Tensors& tensors, const Node& patterns,
                                        StepContext& context);

// Removes the names that `skip` matches. A pattern that matches no tensor at all is a warning.
std::vector<std::string> skip_tensors(std::vector<std::string> names, const Tensors& tensors,
                                      const Node& skip, StepContext& context);

// Returns the matching files among the ones beside the weights.
std::vector<std::string> select_files(const Checkpoint& checkpoint, const Node& patterns,
                                      StepContext& context);

// Makes a request that wants only the matching tensors of a model.
LoadRequest wanting(const Node& patterns);

// Returns the keys of a `{PATTERN: TEMPLATE}` map as a list of patterns.
Node pattern_keys(const Node& mapping);

struct Renaming {
  std::string from, to;
};

// Applies a `{PATTERN: TEMPLATE}` map, in which the first match wins. The result is in name order.
std::vector<Renaming> map_names(const Tensors& tensors, const Node& mapping, StepContext& context);

// Renames all at once, so that swaps work. Throws if two tensors would end with one name.
void rename_tensors(Tensors& tensors, const std::vector<Renaming>& renamings);

}  // namespace graftfs
