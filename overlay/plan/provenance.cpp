#include "overlay/plan/provenance.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include "base/text.h"
#include "overlay/plan/source_card.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Whether a folder of this name holds one save of a run, which the folder above it names.
bool names_a_save(const std::string& name) {
  static const RE2 form(
      R"((?i)(checkpoint|ckpt|(global[-_]?)?step|iter|epoch)?[-_=]?\d+([-_]\w+=\d+)*)"
      R"(|(final|best|last|latest|merged)([-_](model|checkpoint|ckpt|merged))*)");
  return RE2::FullMatch(name, form);
}

// Whether it is what people and tools call the folder or file of any model.
bool says_nothing(const std::string& name) {
  static const RE2 form(
      R"((?i)((pytorch|hf|saved)_)?models?|checkpoints?|ckpts?|weights|snapshots|blobs|outputs?|out)"
      R"(|results?|runs?|saves|exports?|hf|huggingface|actor|main|base|src|source|data|te?mp|mnt)"
      R"(|consolidated|adapter(_model)?|(sha256[-:])?[0-9a-f]{20,}|.*\d-of-\d+)");
  return RE2::FullMatch(name, form);
}

bool is_usable_name(const std::string& name) {
  static const RE2 form(R"([\pL\pN][\pL\pN\pM ._+()#:,'=-]*)");
  constexpr size_t kMaxBytes = 200;
  return name.size() <= kMaxBytes && RE2::FullMatch(name, form) && !says_nothing(name);
}

bool names_a_model(const std::string& name) { return is_usable_name(name) && !names_a_save(name); }

// A save is named after its run, as in "tuned-checkpoint-500". No other folder is named after those
// above it, so that it can be moved.
std::string name_of_path(Path path) {
  constexpr int kMaxLevels = 5;
  if (has_source_ending(path.native())) path.replace_extension();
  std::string save;
  for (int level = 0;
       level < kMaxLevels && path.parent_path().has_relative_path() && !is_home_folder(path);
       ++level, path = path.parent_path()) {
    const std::string name = path.filename();
    if (names_a_model(name))
      return level == 0 ? name : save.empty() ? "" : fmt::format("{}-{}", name, save);
    if (save.empty() && is_usable_name(name)) save = name;
  }
  return "";
}

std::string name_of_origin(const ModelOrigin& origin) {
  // Pins promise the same bytes wherever the files lie.
  const bool place_counts = !origin.is_pinned || is_url(origin.location);
  if (const auto hub = hub_location_of(origin.location); hub && place_counts) {
    const std::string name = Path(hub->repository).filename();
    const std::string part = Path(hub->subfolder).filename();
    return is_usable_name(part) && !has_source_ending(part) ? name + '-' + part : name;
  }
  const FolderPtr folder = origin.folder.lock();
  const auto name_of_id = [](const std::string& text) -> std::string {
    return Path(stated_hub_id(text).value_or("")).filename();
  };
  const std::string in_card = SourceCard(*folder).model_name();
  const Json config =
      Checkpoint{.files = {{std::string(kConfigFile), {folder, nullptr}}}}.try_read_json();
  for (const std::string& name :
       {in_card, name_of_id(in_card), name_of_id(text_at(config, "_name_or_path"))})
    if (names_a_model(name)) return name;
  return place_counts ? name_of_path(origin.location) : "";
}

}  // namespace

std::optional<HubLocation> hub_location_of(const std::string& location) {
  static const RE2 snapshot(R"(.*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?)",
                            RE2::Latin1);
  if (is_url(location)) return HubLocation::parse(location);
  std::string owner, name, commit, rest;
  if (!RE2::FullMatch(location, snapshot, &owner, &name, &commit, &rest)) return std::nullopt;
  return HubLocation::parse(fmt::format("hf://{}/{}@{}{}", owner, name, commit, rest));
}

std::optional<std::string> stated_hub_id(const std::string& text) {
  if (const auto place = hub_location_of(text)) return place->repository;
  const auto bare = is_url(text) ? std::nullopt : HubLocation::parse(text);
  if (!bare || says_nothing(Path(bare->repository).parent_path()) ||
      names_a_save(Path(bare->repository).filename()))
    return std::nullopt;
  return bare->repository;
}

bool is_home_folder(const std::string& path) {
  static const RE2 form(R"((~[^/]*|/root|.*/(home\d*|Users)/[^/]+)/*)", RE2::Latin1);
  return RE2::FullMatch(path, form) || path == first_variable({"HOME"});
}

std::string name_of_origins(const std::vector<ModelOrigin>& origins) {
  for (const ModelOrigin& origin : origins) {
    if (origin.kind != LoadRequest::Kind::Model) continue;
    // A GGUF's file is named after its types too, so its base has the better name.
    if (origin.location.ends_with(kGgufEnding) && &origin != &origins.back()) continue;
    if (const std::string name = name_of_origin(origin); !name.empty())
      return is_one_of(origin.step, {"merge", "mean"}) ? name + '-' + origin.step : name;
  }
  return "";
}

void name_model(Checkpoint& model, const Recipe& recipe, const WordScope& words) {
  if (!recipe.needs_names || !model.name.empty()) return;
  constexpr auto kName = RecipeWord::Kind::Name;
  if (const Node* recorded = words.recall(kName, words.view))
    model.name = recorded->text();
  else if (recipe.meanings.empty())
    model.name = name_of_origins(words.found->by_view[words.view].origins);
  if (!model.name.empty())
    words.record(kName, words.view, [&] { return Node::of_text(model.name, ""); });
}

}  // namespace graftfs
