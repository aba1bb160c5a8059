#include "overlay/plan/card_text.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/plan/provenance.h"

namespace graftfs {
namespace {

// Writes the `marks` as printable() writes control characters, which is also how YAML escapes them.
std::string with_marks_escaped(std::string_view text, std::string_view marks) {
  static const RE2 no_character(R"([\x{feff}\x{fffe}\x{ffff}])");
  std::string escaped;
  for (const char letter : printable(text)) {
    if (marks.find(letter) == std::string_view::npos)
      escaped += letter;
    else
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned>(letter));
  }
  RE2::GlobalReplace(&escaped, no_character, "\\\\ufffd");
  return escaped;
}

// A path's last part names what it leads to, and the others tell of the computer.
std::string last_part_of(const std::string& text) {
  const size_t mark = std::min(text.find("#/"), text.size());
  const Path path = (Path(text.substr(0, mark)) / "").lexically_normal().parent_path();
  const std::string name = path.filename();
  const bool tells = is_home_folder(path) || is_one_of(name, {"", ".", ".."});
  return "./" + (tells ? "source" : name) + text.substr(mark);
}

// Writes views as YAML, with each value on one line.
class RecipeWriter {
 public:
  explicit RecipeWriter(const Resolutions& resolutions) : resolutions_(resolutions) {}

  std::string view(const ViewRecipe& recipe, std::string_view indent) {
    words_.clear();
    if (const auto found = resolutions_.by_view.find(recipe.name);
        found != resolutions_.by_view.end())
      words_ = found->second.words;
    std::string text;
    const Node body = body_with_flags(recipe);
    for (const auto& [key, value] : body.entries()) {
      text += fmt::format("{}{}:", indent, key.text());
      if (key.text() != "steps" || !value.is_list() || value.items().empty()) {
        text += ' ' + flow(value) + '\n';
        continue;
      }
      text += '\n';
      for (const Node& step : value.items()) text += fmt::format("{}  - {}\n", indent, flow(step));
    }
    // As steps they would also reach the views that are built on this one.
    if (!recipe.flag_steps.is_null())
      text += fmt::format("{}# then, by flags: {}\n", indent, flow(recipe.flag_steps));
    return text;
  }

 private:
  std::string flow(const Node& node) {
    if (node.is_null()) return "null";
    if (node.is_scalar())
      return node.json().is_string() ? yaml_string(scalar(node.text())) : node.text();
    std::vector<std::string> parts;
    if (node.is_list()) {
      for (const Node& item : node.items()) parts.push_back(flow(item));
      return fmt::format("[{}]", fmt::join(parts, ", "));
    }
    for (const auto& [key, value] : node.entries()) {
      const std::string name = flow(key);
      parts.push_back(name + ": " + flow(value));
    }
    return fmt::format("{{{}}}", fmt::join(parts, ", "));
  }

  bool is_source(const std::string& text) const {
    return words_.contains({RecipeWord::Kind::Source, text});
  }

  std::string scalar(const std::string& text) {
    static const RE2 like_a_path(R"((~|\.\.?|\$\{\w+\})?/[^/\n][^\n]*)", RE2::Latin1);
    const std::string bare = is_url(text) ? without_secrets(text) : text;
    const std::string file = bare.substr(0, bare.rfind('#'));
    std::string location;
    bool is_place = RE2::FullMatch(text, like_a_path);
    for (const RecipeWord& word : words_) {
      if (word.kind == RecipeWord::Kind::Source && word.text == bare && contains(bare, "/"))
        location = resolutions_.meanings.at(word).text();
      is_place |= contains(file, "/") && (word.text == bare || word.text.ends_with(file));
    }
    // mergekit's MODEL+ADAPTER names two places.
    if (const size_t plus = text.find('+');
        plus != std::string::npos && is_source(text.substr(0, plus)))
      return scalar(text.substr(0, plus)) + '+' + scalar(text.substr(plus + 1));
    if (!is_place) return publishable(text);
    std::string shown = published_place(text, location);
    // Two paths may end alike.
    for (size_t number = 2; !is_url(shown); ++number) {
      if (paths_.try_emplace(shown, Path(text).lexically_normal()).first->second ==
          Path(text).lexically_normal())
        break;
      shown = fmt::format("./{}{}", number, published_place(text, location).substr(1));
    }
    return shown;
  }

  const Resolutions& resolutions_;
  std::set<RecipeWord> words_;
  std::map<std::string, Path> paths_;  // By what is shown for them.
};

}  // namespace

std::string publishable(std::string text) {
  static const RE2 credentials(R"(://[^\s/]*@)", RE2::Latin1);
  static const RE2 query(R"((://[^\s?"'<>]*)\?[^\s"'<>]*)", RE2::Latin1);
  static const RE2 token(
      R"(\b(hf_|api_org_|gh[pousr]_|github_pat_|sk-)[A-Za-z0-9_]{0,200}?[A-Za-z0-9]{16,})",
      RE2::Latin1);
  static const RE2 path(
      R"((^|[\s=:,;("'])(?:file://)?(?:~/|/(?:home|Users)/[^\s/"']+|/[\w.@-]+/)(?:[^\s"']*/)?([^\s/"']*))",
      RE2::Latin1);
  RE2::GlobalReplace(&text, credentials, "://");
  RE2::GlobalReplace(&text, query, "\\1");
  RE2::GlobalReplace(&text, token, "REDACTED");
  RE2::GlobalReplace(&text, path, "\\1./\\2");
  return text;
}

std::string published_place(const std::string& word, const std::string& location) {
  if (const auto hub = hub_location_of(location)) return hub->text();
  return publishable(is_url(word) ? without_secrets(word) : last_part_of(word));
}

std::string code_span(std::string_view text) {
  return '`' + with_marks_escaped(text, "`|<>[]") + '`';
}

std::string yaml_string(std::string_view text) {
  static const RE2 plain(R"(([A-Za-z]|\./)[\w./@+-]*|\d+[KMGT]i?B)");
  static const RE2 keyword(R"((?i)y|n|yes|no|on|off|true|false|null)");
  static const RE2 escaped(R"([\\"])", RE2::Latin1);
  std::string quoted(text);
  if (RE2::FullMatch(quoted, plain) && !RE2::FullMatch(quoted, keyword)) return quoted;
  RE2::GlobalReplace(&quoted, escaped, "\\\\\\0");
  return '"' + with_marks_escaped(quoted, "`<") + '"';
}

std::string yaml_key(std::string_view key, const std::vector<std::string>& values) {
  if (values.empty()) return "";
  if (values.size() == 1 && key != "tags")
    return fmt::format("{}: {}\n", key, yaml_string(values.front()));
  std::string text = fmt::format("{}:\n", key);
  for (const std::string& value : values) text += fmt::format("- {}\n", yaml_string(value));
  return text;
}

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (!item.empty()) append_new(list, item);
}

std::string published_recipe(const PlanBasis& basis, const std::vector<View*>& views) {
  std::set<std::string> names;
  for (const View* view : views)
    for (std::string& name : basis.resolutions->views_behind(view->name))
      names.insert(std::move(name));
  RecipeWriter writer(*basis.resolutions);
  std::string text = "views:\n";
  for (const ViewRecipe& view : basis.recipe->views) {
    if (!names.contains(view.name)) continue;
    if (names.size() == 1 && view.name == ".") return writer.view(view, "");
    text += fmt::format("  {}:\n", yaml_string(view.name)) + writer.view(view, "    ");
  }
  return text;
}

}  // namespace graftfs
