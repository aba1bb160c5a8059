// Says how a model differs from its inventory, and what the likely cure is.

#include <fmt/format.h>

#include <algorithm>

#include "base/fold.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/stock.h"
#include "overlay/model/names.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr size_t kMostNamesShown = 3, kMostNamesFolded = 4096;

// A rename of the words in which two names differ.
struct RenameCure {
  std::string from, to;
  ptrdiff_t shared_words = 0;

  std::string text() const { return Json{{from, to}}.dump(); }
};

RenameCure renaming_between(std::string_view name, std::string_view wanted) {
  const std::vector<std::string_view> from = split_at(name, "."), to = split_at(wanted, ".");
  const ptrdiff_t last =
      std::mismatch(from.rbegin(), from.rend(), to.rbegin(), to.rend()).first - from.rbegin();
  const ptrdiff_t first =
      std::mismatch(from.begin(), from.end() - last, to.begin(), to.end() - last).first -
      from.begin();
  const auto pattern = [&](const std::vector<std::string_view>& words) {
    std::vector<std::string_view> own(words.begin() + first, words.end() - last);
    if (std::ranges::any_of(own, [](auto word) { return parse_unsigned(word).has_value(); }))
      return std::string();
    if (first > 0) own.insert(own.begin(), "*");
    if (last > 0) own.emplace_back("*");
    return fmt::format("{}", fmt::join(own, "."));
  };
  RenameCure renaming{pattern(from), pattern(to), first + last};
  // Where a word must be put in, the pattern cannot tell at which dot.
  if (renaming.from.empty() || renaming.to.empty() || renaming.from == "*.*") return {};
  return renaming;
}

// Finds the stranger that is most like a missing tensor, in its name and its shape.
void advise_rename(Diagnostic& diagnostic, const Stock& stock, const Shortage& shortage) {
  const std::string wanted = shortage.name();
  RenameCure best;
  std::string_view example;
  for (const auto* entry : stock.strangers) {
    const auto& [name, tensor] = *entry;
    if (leaf_of(name) != leaf_of(wanted) ||
        (!tensor.is_absent() && !fits(tensor.shape(), *shortage.implied)))
      continue;
    if (RenameCure renaming = renaming_between(name, wanted);
        renaming.shared_words > std::max<ptrdiff_t>(best.shared_words, 1)) {
      best = std::move(renaming);
      example = name;
    }
  }
  if (example.empty()) {
    diagnostic.text += "; `graft` them from a whole model, or correct the config";
    return;
  }
  diagnostic.text += fmt::format("; it has names such as {:.200}, which `rename: {}` would mend",
                                 example, best.text());
  diagnostic.mended_by(further_step("rename", best.text()));
}

void report_missing(const Stock& stock, const Inventory& inventory, bool is_for_text,
                    Diagnostics& diagnostics) {
  Names names;
  uint64_t count = 0;
  const Shortage* example = nullptr;
  for (const Shortage& shortage : stock.missing) {
    if (shortage.implied->is_for_text != is_for_text) continue;
    count += shortage.count;
    if (names.size() < kMostNamesFolded) names.push_back(shortage.name());
    // A layer's name is the longest, so it is the least likely to be mistaken for another.
    if (example == nullptr || example->implied->lengths.empty()) example = &shortage;
  }
  if (example == nullptr) return;
  Diagnostic& diagnostic =
      diagnostics.report(code::kMissingWeights, "{} {} of {:.100} that the view lacks: {}",
                         is_for_text ? "config.json implies" : "will look for",
                         count_of(count, "tensor"), inventory.model_class, some_names(names));
  if (!is_for_text) diagnostic.concerning({Loader::Transformers, Loader::Vllm, Loader::Sglang});
  advise_rename(diagnostic, stock, *example);
}

// Lightning puts a model under the name of its backbone, which only transformers sees through.
void check_doubled_prefix(const Tensors& tensors, const ModelLayout& layout,
                          const Inventory& inventory, Diagnostics& diagnostics) {
  const std::string lead = layout.family().prefix + ".", doubled = lead + lead;
  const auto first = tensors.lower_bound(doubled);
  if (first == tensors.end() || !first->first.starts_with(doubled) ||
      std::ranges::any_of(inventory.tensors,
                          [&](auto& each) { return each.name.starts_with(doubled); }))
    return;
  const RenameCure cure{lead + "*", "*"};
  diagnostics
      .report(code::kMissingWeights,
              "will not find weights under names such as {:.200}; `rename: {}` mends them",
              first->first, cure.text())
      .concerning({Loader::Vllm, Loader::Sglang, Loader::MlxLm})
      .mended_by(further_step("rename", cure.text()));
}

std::string_view cause_of(const Shape& shape, const std::vector<Side>& wanted) {
  if (std::ranges::count(shape, 0) > 0)
    return "ZeRO-3 and FSDP leave weights empty unless they are gathered before saving";
  if (shape.size() == 1 && wanted.size() > 1)
    return "FSDP leaves weights flat unless they are gathered before saving";
  const auto divides = [](uint64_t side, Side whole) { return !whole || *whole % side == 0; };
  return std::ranges::equal(shape, wanted, divides)
             ? "this may be one rank's part of a model, or another model's config"
             : "correct the config, or `resize` the weight";
}

void report_misshapen(const Stock& stock, Diagnostics& diagnostics) {
  if (stock.misshapen.empty()) return;
  const auto& [entry, implied] = stock.misshapen.front();
  Names sides;
  for (const Side& side : *implied->shape) sides.push_back(side ? std::to_string(*side) : "any");
  const size_t more = stock.misshapen.size() - 1;
  diagnostics.report(
      code::kWeightShape, "{:.200} has the shape {}, but config.json implies [{}]{}; {}",
      entry->first, shape_text(entry->second.shape()), fmt::join(sides, ", "),
      more == 0 ? "" : fmt::format(", and it contradicts {} more", count_of(more, "shape")),
      cause_of(entry->second.shape(), *implied->shape));
}

void report_unused(const Stock& stock, const Inventory& inventory, Diagnostics& diagnostics) {
  // Beside missing weights, these are likely to be the same ones under other names.
  if (stock.unused.empty() || !stock.missing.empty()) return;
  Names names;
  for (const auto* entry : stock.unused)
    if (names.size() < kMostNamesFolded) names.push_back(entry->first);
  diagnostics.report(code::kUnusedWeights,
                     "with this config.json, {:.100} has no place for {}, so it answers without "
                     "them; correct the config, or `strip` them",
                     inventory.model_class, some_names(names));
}

// What a trainer leaves behind can be told in any family. Returns whether the names are wrapped.
bool check_wrappers(const Tensors& tensors, const ModelLayout& layout, Diagnostics& diagnostics) {
  for (const auto& [name, tensor] : tensors) {
    if (!name.starts_with('_') && !name.starts_with("module.") && !contains(name, "._")) continue;
    for (const std::string& wrapper : layout.family().wrappers) {
      const bool is_first = name.starts_with(wrapper + ".");
      if (!is_first && !(wrapper.starts_with('_') && contains(name, "." + wrapper + "."))) continue;
      const RenameCure cure =
          is_first ? RenameCure{wrapper + ".*", "*"} : RenameCure{"*." + wrapper + ".*", "*.*"};
      diagnostics
          .report(code::kMissingWeights,
                  "names such as {:.200} still have a trainer's `{}`, so loaders will not find "
                  "those weights; `rename: {}` strips it",
                  name, wrapper, cure.text())
          .mended_by(further_step("rename", cure.text()));
      return true;
    }
  }
  return false;
}

// Returns whether the tensor is flat or empty, as its name alone shows.
bool check_ungathered(const Tensors::value_type& entry, const ModelLayout& layout,
                      Diagnostics& diagnostics) {
  const auto& [name, tensor] = entry;
  if (tensor.is_absent() || tensor.shape().size() != 1 || !is_plain_float(tensor.dtype()))
    return false;
  if (!name.ends_with("_flat_param") && !layout.is(name, Mark::InputEmbedding) &&
      !(name.ends_with(".weight") && (tensor.shape()[0] == 0 || name.ends_with("_proj.weight"))))
    return false;
  diagnostics.report(code::kWeightShape, "{:.200} has the shape {}; {}", name,
                     shape_text(tensor.shape()), cause_of(tensor.shape(), {Side(), Side()}));
  return true;
}

}  // namespace

std::string some_names(const Names& names) {
  std::vector<FoldItem> items(std::min(names.size(), kMostNamesFolded));
  for (size_t at = 0; at < items.size(); ++at) items[at].name = names[at];
  const std::vector<Fold> folds = fold_names(items);
  std::string text;
  for (size_t at = 0; at < std::min(folds.size(), kMostNamesShown); ++at)
    text += fmt::format("{}{:.200}", at == 0 ? "" : ", ", folds[at].text);
  return text + (folds.size() > kMostNamesShown ? " and others" : "");
}

void check_whole_model(const Checkpoint& model, const ModelLayout& layout, bool is_of_mlx,
                       Diagnostics& diagnostics) {
  const bool has_own_names = is_of_mlx && (!layout.loader() || layout.loader() == Loader::MlxLm ||
                                           layout.loader() == Loader::LlamaCpp);
  // sentence-transformers loads the backbone, whatever class the config names.
  const auto inventory = find_inventory(layout, !model.files.contains(kSentenceModulesFile));
  const Json& config = layout.config();
  const auto is_declared = [&](const char* key) { return find_setting(config, key) != nullptr; };
  const Leeway leeway{
      .has_own_names = has_own_names || config.contains("auto_map"),
      .is_packed = std::ranges::any_of(
                       std::array{"quantization_config", "quantization", "compression_config"},
                       is_declared) ||
                   std::ranges::any_of(model.files, [](const auto& file) {
                     return contains(file.first, "quant") && file.first.ends_with("config.json");
                   })};
  if ((!inventory || leeway.has_own_names) && !layout.model_type().empty() &&
      check_wrappers(model.tensors, layout, diagnostics))
    return;
  if (!inventory) {
    for (const auto& entry : model.tensors)
      if (check_ungathered(entry, layout, diagnostics)) break;
    return;
  }
  const Stock stock = take_stock(model.tensors, layout, *inventory, leeway);
  report_misshapen(stock, diagnostics);
  bool is_misshapen = !stock.misshapen.empty();
  for (const auto* unchecked : {&stock.strangers, &stock.unmeasured})
    for (const auto* entry : *unchecked)
      is_misshapen = is_misshapen || check_ungathered(*entry, layout, diagnostics);
  report_missing(stock, *inventory, true, diagnostics);
  // These two loaders read only the language model.
  if (!has_own_names && layout.loader() != Loader::LlamaCpp)
    report_missing(stock, *inventory, false, diagnostics);
  if (stock.missing.empty() && layout.loader() != Loader::LlamaCpp)
    check_doubled_prefix(model.tensors, layout, *inventory, diagnostics);
  report_unused(stock, *inventory, diagnostics);
}

}  // namespace graftfs
