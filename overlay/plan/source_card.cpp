#include "overlay/plan/source_card.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/format/format.h"

namespace graftfs {
namespace {

constexpr uint64_t kMaxFrontMatterBytes = 4 * kMiB;

// Cuts YAML before each line that starts a key of its top level.
std::vector<std::string> top_level_blocks(std::string_view yaml) {
  static const RE2 key(R"(["']?\w[\w-]*["']? *:.*)", RE2::Latin1);
  std::vector<std::string> blocks(1);
  for (const std::string_view line : split_at(yaml, "\n")) {
    if (RE2::FullMatch({line.data(), line.size()}, key)) blocks.emplace_back();
    blocks.back().append(line).push_back('\n');
  }
  return blocks;
}

}  // namespace

SourceCard::SourceCard(Folder& folder) {
  const auto name = std::ranges::find(folder.names(), lower_case(kCardFile), lower_case);
  try {
    if (name != folder.names().end()) read(*folder.open(*name));
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    fault_ = error.what();
  }
}

void SourceCard::read(const SourceFile& file) {
  static const RE2 opening(R"(^(?:\xef\xbb\xbf)?\s*---[ \t]*[\r\n])", RE2::Latin1);
  static const RE2 body(R"((?s)(|.*?[\r\n])(?:---|\.\.\.)[ \t]*(?:[\r\n]|$))", RE2::Latin1);
  const std::string& label = file.facts().label;
  const std::string start = first_bytes(file, kMaxFrontMatterBytes);
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"))
    fail("{}: it is UTF-16; save it as UTF-8", label);
  re2::StringPiece rest(start);
  std::string yaml;
  if (!RE2::Consume(&rest, opening)) return;
  if (!RE2::Consume(&rest, body, &yaml))
    fail("{}: no line of --- ends its front matter within {} MiB", label,
         kMaxFrontMatterBytes / kMiB);
  mode_ = file.facts().mode;
  RE2::GlobalReplace(&yaml, RE2("\r\n?", RE2::Latin1), "\n");
  const auto add_keys = [&](const std::string& text) {
    try {
      if (const Node map = Node::parse(text, label); !map.is_null())
        for (const auto& [key, value] : map.entries()) keys_.insert_or_assign(key.text(), value);
      return true;
    } catch (const Error& error) {
      if (fault_.empty()) fault_ = error.what();
      return false;
    }
  };
  // A slip in one key must not lose the licence.
  if (!add_keys('\n' + yaml)) std::ranges::for_each(top_level_blocks(yaml), add_keys);
}

std::vector<std::string> SourceCard::texts(std::string_view key) const {
  std::vector<std::string> found;
  if (const auto value = keys_.find(key); value != keys_.end())
    for (const Node& item : value->second.items())
      if (item.is_scalar() && !item.text().empty()) found.push_back(item.text());
  return found;
}

std::string SourceCard::text(std::string_view key) const {
  const std::vector<std::string> all = texts(key);
  return all.empty() ? "" : all.front();
}

std::string SourceCard::model_name() const {
  const auto results = keys_.find("model-index");
  if (keys_.contains("model_name") || results == keys_.end()) return text("model_name");
  for (const Node& model : results->second.items())
    if (const Node* name = model.find("name"); name != nullptr && name->is_scalar())
      return name->text();
  return "";
}

bool is_licence_file(std::string_view path) {
  static const RE2 form(R"((?i)([\w-]+[-_])?(licen[cs]es?|notices?|copying|use_policy))"
                        R"(([-_][\w-]+|[-_][\w.-]*\d)?(\.(md|txt|rst|pdf|apache|mit|model))?)");
  return RE2::FullMatch({path.data(), path.size()}, form);
}

}  // namespace graftfs
