#include "overlay/recipe/selection.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace graftfs {
namespace {

template <typename Compiled>
Compiled compiled_at(const Node& node) {
  const std::string& text = node.text();
  return with_place(node.place(), [&] { return Compiled(text); });
}

// Finds a quantized weight with a stored part, such as a scale, that the pattern matches.
const std::string* weight_of_companion(const Tensors& tensors, const Pattern& pattern) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.quantized() == nullptr) continue;
    for (const QuantizedPart& part : tensor.quantized()->parts)
      if (pattern.matches(std::string(module_of(name)) + part.suffix)) return &name;
  }
  return nullptr;
}

std::string no_match_message(const Pattern& pattern, std::string_view noun, const auto& named,
                             const PatternHint& hint) {
  const std::string start = fmt::format("no {} matches '{}'", noun, pattern.text());
  if (named.empty()) return start + ", as there are none";
  if (const std::string meant = hint ? hint(pattern.text()) : ""; !meant.empty())
    return start + "; " + meant;
  return fmt::format("{}; the closest are '{}'", start,
                     fmt::join(closest_keys(pattern.text(), named, 3), "', '"));
}

// `named` is a map whose keys are the names of tensors or of files.
std::vector<Match> match_names(const auto& named, std::string_view noun, const Node& list,
                               bool must_match, StepContext& context,
                               const PatternHint& hint = {}) {
  std::vector<Pattern> patterns = patterns_of(list);
  for (Pattern& pattern : patterns) pattern.prefer_literal(named);
  std::vector<bool> used(patterns.size());
  std::vector<Match> matches;
  for (const auto& entry : named) {
    bool matched = false;
    for (size_t i = 0; i < patterns.size(); ++i) {
      // A pattern counts as used even if an earlier one shadows it.
      if (matched && used[i]) continue;
      auto captures = patterns[i].match(entry.first);
      if (!captures) continue;
      used[i] = true;
      if (!std::exchange(matched, true)) matches.push_back({entry.first, i, std::move(*captures)});
    }
  }
  if (context.optional) return matches;

  constexpr size_t kMostWarnings = 20;
  const std::vector<Node> items = list.items();
  for (size_t i = 0, warned = 0; i < patterns.size() && warned < kMostWarnings; ++i) {
    if (used[i]) continue;
    ++warned;
    if constexpr (std::is_same_v<decltype(named), const Tensors&>) {
      if (const std::string* weight = weight_of_companion(named, patterns[i])) {
        context
            .report(code::kUnmatchedPattern,
                    "'{}' names only part of a quantized weight, which moves as one under a name "
                    "such as '{}'",
                    patterns[i].text(), *weight)
            .at(items[i].place());
        continue;
      }
    }
    const std::string message = no_match_message(patterns[i], noun, named, hint);
    if (must_match && matches.empty()) throw Error(message);
    context.add({code::kUnmatchedPattern, message, items[i].place()});
  }
  return matches;
}

std::vector<std::string> names_of_matches(std::vector<Match> matches) {
  std::vector<std::string> names;
  names.reserve(matches.size());
  for (Match& match : matches) names.push_back(std::move(match.name));
  return names;
}

}  // namespace

std::vector<Pattern> patterns_of(const Node& patterns) {
  constexpr size_t kMaxPatterns = 10'000;
  const std::vector<Node> items = patterns.items();
  if (items.size() > kMaxPatterns)
    patterns.refuse("more than {}", count_of(kMaxPatterns, "pattern"));
  std::vector<Pattern> compiled;
  std::ranges::transform(items, std::back_inserter(compiled), compiled_at<Pattern>);
  return compiled;
}

Template template_of(const Node& text) { return compiled_at<Template>(text); }

bool matches_any(const std::vector<Pattern>& patterns, std::string_view name) {
  return std::ranges::any_of(patterns,
                             [&](const Pattern& pattern) { return pattern.matches(name); });
}

std::vector<Match> match_tensors(const Tensors& tensors, const Node& patterns, StepContext& context,
                                 const PatternHint& hint) {
  if (patterns.items().empty() && !context.optional)
    patterns.refuse("the list of patterns is empty");
  return match_names(tensors, "tensor", patterns, true, context, hint);
}

std::vector<std::string> select_tensors(const Tensors& tensors, const Node& patterns,
                                        StepContext& context) {
  return names_of_matches(match_tensors(tensors, patterns, context));
}

std::vector<std::string> skip_tensors(std::vector<std::string> names, const Tensors& tensors,
                                      const Node& skip, StepContext& context) {
  const auto skipped = names_of_matches(match_names(tensors, "tensor", skip, false, context));
  std::erase_if(names, [&](const auto& name) { return std::ranges::binary_search(skipped, name); });
  return names;
}

std::vector<std::string> select_files(const Checkpoint& checkpoint, const Node& patterns,
                                      StepContext& context) {
  return names_of_matches(match_names(checkpoint.files, "file", patterns, true, context));
}

LoadRequest wanting(const Node& patterns) {
  return {.wanted = [compiled = patterns_of(patterns)](std::string_view name) {
    return matches_any(compiled, name);
  }};
}

Node pattern_keys(const Node& mapping) {
  std::vector<Node> keys;
  for (const auto& entry : mapping.entries()) keys.push_back(entry.first);
  return Node::of_list(std::move(keys), mapping.place());
}

std::vector<Renaming> map_names(const Tensors& tensors, const Node& mapping, StepContext& context) {
  std::vector<Template> templates;
  for (const auto& entry : mapping.entries()) templates.push_back(template_of(entry.second));
  std::vector<Renaming> renamings;
  for (Match& match : match_tensors(tensors, pattern_keys(mapping), context))
    renamings.push_back({std::move(match.name), templates[match.pattern].expand(match.captures)});
  return renamings;
}

void rename_tensors(Tensors& tensors, const std::vector<Renaming>& renamings) {
  std::vector<Tensor> moved;
  moved.reserve(renamings.size());
  for (const Renaming& renaming : renamings)
    moved.push_back(std::move(tensors.extract(renaming.from).mapped()));
  for (size_t i = 0; i < renamings.size(); ++i) {
    const auto& [from, to] = renamings[i];
    if (tensors.contains(to)) {
      const auto first = std::ranges::find(renamings, to, &Renaming::to);
      fail("two tensors would be called '{}': '{}' and '{}'", to,
           first->from == from ? to : first->from, from);
    }
    add_tensor(tensors, to, std::move(moved[i]));
  }
}

}  // namespace graftfs
