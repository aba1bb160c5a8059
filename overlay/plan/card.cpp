#include "overlay/plan/card.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "overlay/plan/card_credits.h"
#include "overlay/plan/card_text.h"
#include "overlay/plan/provenance.h"
#include "overlay/plan/source_card.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

constexpr std::string_view kSensitiveTag = "not-for-all-audiences";

// In the order of how far a model is from its base. The card of several tells the furthest.
enum class Kinship : uint8_t { Same, Quantized, Adapter, Finetune, Merge };
constexpr std::array<std::string_view, 5> kRelationNames{"", "quantized", "adapter", "finetune",
                                                         "merge"};

// An imatrix, or a model that is only compared with, gives the view none of its content.
bool gives_content(const ModelOrigin& origin) {
  return !is_one_of(origin.step, {"quantize", "repack", "expect"});
}

bool keeps_the_model(std::string_view step) {
  return is_one_of(step, {"cast", "config", "dequantize", "expect", "files", "keep", "quantize",
                          "rename", "repack", "strip"});
}

bool has_file(const View& view, std::string_view path) {
  return std::ranges::count(view.files, path, &ViewFile::path) > 0;
}

// Returns the type that holds most of its bytes.
std::string main_dtype_of(const ViewFile& file) {
  std::map<std::string_view, uint64_t> bytes;
  for (const PlacedTensor& entry : file.tensors)
    bytes[dtype_name(entry.tensor().dtype())] += entry.end() - entry.offset;
  return std::string(
      std::ranges::max_element(bytes, {}, [](const auto& each) { return each.second; })->first);
}

// Each source's card is read once, however many folders have a card.
using SourceCards = std::map<std::string, SourceCard>;

class FolderCard {
 public:
  FolderCard(const PlanBasis& basis, std::vector<View*> views, SourceCards& cards)
      : basis_(basis), views_(std::move(views)), cards_(cards) {
    for (View* view : views_) {
      std::erase_if(view->files, [](const ViewFilePtr& file) { return file->path == kCardFile; });
      for (const ViewFilePtr& file : view->files) files_.emplace(file->path, file);
      study(*view);
    }
    for (CreditedSource& source : sources_) find_licence_files(source, files_);
  }

  // Returns the card and the licence files.
  std::vector<ViewFilePtr> files() const {
    std::vector<ViewFilePtr> made;
    mode_t mode = 0444;
    for (const auto& [path, file] : files_) mode &= file->mode;
    for (const CreditedSource& source : sources_) {
      mode &= source.card->mode();
      made.insert(made.end(), source.licence_files.begin(), source.licence_files.end());
    }
    const std::string text = fmt::format(
        "---\n{}---\n\n# {}\n\n{}\n## Files\n\n{}\n## Recipe\n\n"
        "graftfs made the files with this recipe. Local paths are shortened.\n\n```yaml\n{}```\n",
        front_matter(), title(), credits_table(sources_), file_table(),
        published_recipe(basis_, views_));
    made.push_back(plain_file(std::string(kCardFile), inline_data(text, mode)));
    return made;
  }

  void report(Diagnostics& diagnostics) const {
    for (const CreditedSource& source : sources_)
      if (!source.card->fault().empty() && source.card->texts("license").empty())
        diagnostics.report(code::kUnreadFile,
                           "the card names no licence for {}, whose own card cannot be read: {}",
                           source.origin.folder.lock()->label(), source.card->fault());
  }

 private:
  const SourceCard& card_of(const ModelOrigin& origin) {
    return cards_.try_emplace(origin.location, *origin.folder.lock()).first->second;
  }

  const ViewRecipe& recipe_of(std::string_view name) const {
    return *std::ranges::find(basis_.recipe->views, name, &ViewRecipe::name);
  }

  void study(const View& view) {
    const std::vector<std::string> names = basis_.resolutions->views_behind(view.name);
    std::vector<ModelOrigin> origins;
    Kinship kinship = Kinship::Same;
    for (const std::string& name : names) {
      std::ranges::copy_if(basis_.resolutions->by_view[name].origins, std::back_inserter(origins),
                           gives_content);
      for (const StepCall& step : recipe_of(name).steps) {
        if (!keeps_the_model(step.name.text())) kinship = std::max(kinship, Kinship::Finetune);
        if (step.name.text() == "quantize" && step.arguments.find("imatrix") != nullptr)
          tags_.insert("imatrix");
      }
    }
    // The model that the view starts from comes first.
    std::ranges::stable_sort(origins, {},
                             [](const ModelOrigin& origin) { return !origin.step.empty(); });
    const std::vector<std::string> schemes = schemes_of(recipe_of(view.name));
    const std::string listed = fmt::format("{}", fmt::join(schemes, ", "));
    for (const ViewFilePtr& file : view.files) {
      if (file->tensors.empty()) continue;
      const bool is_gguf = file->path.ends_with(kGgufEnding);
      if (is_gguf) tags_.insert("gguf");
      if (is_gguf || !schemes.empty()) kinship = std::max(kinship, Kinship::Quantized);
      schemes_.emplace(file->path, schemes.empty() ? main_dtype_of(*file) : listed);
    }
    if (!schemes.empty() && schemes.back().starts_with("mlx-")) tags_.insert("mlx");
    credit(origins);
    kinship_ = std::max({kinship_, kinship, find_bases(view, origins)});
  }

  // Returns the schemes that its weights still have, those of the view that it starts from first.
  std::vector<std::string> schemes_of(const ViewRecipe& recipe) const {
    std::vector<std::string> schemes;
    if (recipe.from && recipe.from->is_scalar() && recipe.from->text().starts_with(kViewPrefix))
      schemes = schemes_of(recipe_of(recipe.from->text().substr(kViewPrefix.size())));
    for (const StepCall& call : recipe.steps) {
      const std::string& step = call.name.text();
      if (step == "dequantize" || step == "repack") schemes.clear();
      if (step != "quantize") continue;
      const Node bound = find_step(call.name).bind(call.arguments);
      const std::string scheme = lower_case(bound.at("scheme").text());
      // A mix of ggml's types covers every weight.
      if (scheme.starts_with("gguf-") || scheme.starts_with("mmproj-")) schemes.clear();
      if (scheme != "same") add_once(schemes, scheme);
    }
    return schemes;
  }

  void credit(const std::vector<ModelOrigin>& origins) {
    for (const ModelOrigin& origin : origins) {
      const SourceCard& card = card_of(origin);
      if (std::ranges::count(card.texts("tags"), kSensitiveTag) > 0) tags_.emplace(kSensitiveTag);
      const bool is_known = std::ranges::any_of(sources_, [&](const CreditedSource& source) {
        return source.origin.location == origin.location;
      });
      if (!is_known &&
          (origin.kind != LoadRequest::Kind::FilesOnly || !card.texts("license").empty()))
        sources_.push_back({origin, &card});
    }
  }

  // Adds the view's bases on the Hub, and returns how far its sources are from them.
  Kinship find_bases(const View& view, const std::vector<ModelOrigin>& origins) {
    std::vector<const ModelOrigin*> models;
    for (const ModelOrigin& origin : origins)
      if (origin.kind == LoadRequest::Kind::Model) models.push_back(&origin);
    const bool is_merge = std::ranges::any_of(models, [&](const ModelOrigin* model) {
      return !model->step.empty() && model->location != models.front()->location;
    });
    // A merge of one model has changed it too.
    Kinship kinship = is_merge                                           ? Kinship::Merge
                      : !models.empty() && !models.front()->step.empty() ? Kinship::Finetune
                                                                         : Kinship::Same;
    for (const ModelOrigin* model : models) {
      std::vector<std::string> ids;
      if (const auto hub = hub_location_of(model->location)) {
        ids.push_back(hub->repository);
      } else {
        const SourceCard& card = card_of(*model);
        for (const std::string& text : card.texts("base_model"))
          add_once(ids, stated_hub_id(text).value_or(""));
        // The source is not that base, but something made of it.
        const std::string relation = card.text("base_model_relation");
        kinship = std::max(kinship, relation == "merge" || ids.size() > 1 ? Kinship::Merge
                                    : has_file(view, kAdapterConfigFile)  ? Kinship::Adapter
                                    : relation == "quantized"             ? Kinship::Quantized
                                                                          : Kinship::Finetune);
      }
      for (const std::string& id : ids) add_once(bases_, id);
      if (!ids.empty() && !is_merge) break;
    }
    return kinship;
  }

  static std::vector<std::string> plain_words(const SourceCard& card, std::string_view key) {
    static const RE2 plain("[a-z][a-z-]{0,40}");
    std::vector<std::string> words = card.texts(key);
    std::erase_if(words, [](const std::string& word) { return !RE2::FullMatch(word, plain); });
    return words;
  }

  std::string front_matter() const {
    std::string text = yaml_key("base_model", bases_);
    if (!bases_.empty() && kinship_ != Kinship::Same)
      text += fmt::format("base_model_relation: {}\n",
                          kRelationNames.at(static_cast<size_t>(kinship_)));
    if (tags_.contains("mlx")) text += "library_name: mlx\n";
    if (!sources_.empty())
      for (const char* key : {"language", "pipeline_tag"})
        text += yaml_key(key, plain_words(*sources_.front().card, key));
    return text + licence_keys(sources_) + yaml_key("tags", {tags_.begin(), tags_.end()});
  }

  std::string title() const {
    static const RE2 plain(R"([\pL\pN]+([ ._+-][\pL\pN]+)*)");
    if (sources_.empty()) return "Model";
    const ModelOrigin& first = sources_.front().origin;
    const std::string name = publishable(name_of_origins({first}));
    // The name of a folder may be the value of a variable.
    const bool may_tell = contains(first.word, "${") && !contains(first.word, name) &&
                          contains(first.location, name.substr(0, name.find('-'))) &&
                          !hub_location_of(first.location);
    if (name.empty() || may_tell) return "Model";
    return RE2::FullMatch(name, plain) && !contains(name, "www.") ? name : code_span(name);
  }

  // The files of weights come first, in the order of their views.
  std::string file_table() const {
    std::vector<std::string> paths;
    for (const View* view : views_)
      for (const ViewFilePtr& file : view->files)
        if (schemes_.contains(file->path)) paths.push_back(file->path);
    for (const auto& [path, file] : files_) paths.push_back(path);
    std::string text = "| File | Scheme | Size | Bytes |\n|---|---|--:|--:|\n";
    std::set<std::string_view> listed;
    for (const std::string& path : paths) {
      if (!listed.insert(path).second) continue;
      const auto scheme = schemes_.find(path);
      const uint64_t size = files_.at(path)->size;
      text += fmt::format("| {} | {} | {} | {} |\n", code_span(path),
                          scheme == schemes_.end() ? "" : code_span(scheme->second),
                          human_size(size), size);
    }
    return text;
  }

  const PlanBasis& basis_;
  const std::vector<View*> views_;
  SourceCards& cards_;
  FilesByPath files_;
  std::map<std::string, std::string> schemes_;  // By the path of a file of weights.
  std::vector<CreditedSource> sources_;
  std::vector<std::string> bases_;
  Kinship kinship_ = Kinship::Same;
  std::set<std::string> tags_{"graftfs"};
};

}  // namespace

void add_cards(Plan& plan, bool strict) {
  std::map<std::string, std::vector<View*>> by_folder;
  for (View& view : plan.views) by_folder[view.folder].push_back(&view);
  SourceCards cards;
  for (const auto& [folder, views] : by_folder) {
    const auto first = std::ranges::find_if(views, [](View* view) { return view->output.card; });
    if (first == views.end()) continue;
    const FolderCard card(plan.basis, views, cards);
    Diagnostics found;
    card.report(found);
    if (const auto refusal = Policy{.strict = strict}.apply(found)) throw Error(*refusal);
    (*first)->diagnostics.add(found);
    const std::vector<ViewFilePtr> files = card.files();
    for (View* view : views) {
      if (!view->output.card) continue;
      for (const ViewFilePtr& file : files)
        if (!has_file(*view, file->path)) view->files.push_back(file);
      std::ranges::sort(view->files, {}, &ViewFile::path);
    }
  }
}

}  // namespace graftfs
