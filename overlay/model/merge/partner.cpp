#include "overlay/model/merge/partner.h"

#include <algorithm>

#include "overlay/model/merge/trained_settings.h"
#include "overlay/model/sentence_model.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

Names pooling_of(const Checkpoint& model) {
  for (const SentenceModule& module : read_sentence_model(model).modules)
    if (module.kind == "Pooling") return pooling_modes(module);
  return {};
}

const Tensor* first_stored(const Ties::Group& group, const Tensors& tensors) {
  for (const std::string& name : group)
    if (const auto found = tensors.find(name); found != tensors.end()) return &found->second;
  return nullptr;
}

}  // namespace

Partner::Partner(std::string name, Checkpoint loaded)
    : label(std::move(name)),
      model(std::move(loaded)),
      layout(model),
      ties_(model.tensors, layout) {}

std::string_view Partner::own_name(std::string_view name) const {
  if (model.tensors.contains(name) || ties_.group_of(name) != nullptr) return name;
  const NameMap names = layout.names();
  if (by_canonical_name_.empty()) {
    // Experts that are stacked on load share a name, which then stands for none of them.
    for (const auto& [own, tensor] : model.tensors)
      if (const auto [place, is_new] = by_canonical_name_.emplace(names.canonical(own), own);
          !is_new)
        place->second = {};
    for (const Ties::Group& group : ties_.groups())
      for (const std::string& own : group) by_canonical_name_.emplace(names.canonical(own), own);
  }
  const auto found = by_canonical_name_.find(names.canonical(name));
  return found != by_canonical_name_.end() ? found->second : name;
}

bool Partner::ties(std::string_view name) const {
  return ties_.are_on() && ties_.group_of(own_name(name)) != nullptr;
}

const Tensor* Partner::find(std::string_view name) const {
  const std::string_view own = own_name(name);
  if (const auto found = model.tensors.find(own); found != model.tensors.end())
    return &found->second;
  return ties(name) ? first_stored(*ties_.group_of(own), model.tensors) : nullptr;
}

bool Partner::has_other_type(const ModelLayout& lead) const {
  const Json &own = value_at(layout.config(), "model_type"),
             &other = value_at(lead.config(), "model_type");
  return !own.is_null() && !other.is_null() && own != other;
}

void Partner::compare_config(const ModelLayout& lead, std::string_view lead_label,
                             const std::string& place, Diagnostics& diagnostics) const {
  for (const auto& [key, own, kept] : differing_settings(layout, lead))
    diagnostics
        .report(code::kConfigsDiffer,
                "{} has another {} than {}, whose config the merge takes: {:.60}, not {:.60}",
                label, key, lead_label, own.dump(), kept.dump())
        .at(place);
}

void Partner::report_other_weights(const Checkpoint& lead, const std::string& place,
                                   Diagnostics& diagnostics) const {
  if (pooling_of(model) != pooling_of(lead))
    diagnostics
        .report(code::kConfigsDiffer,
                "{} has another pooling than the result takes: [{}], not [{}]", label,
                fmt::join(pooling_of(model), ", "), fmt::join(pooling_of(lead), ", "))
        .at(place);
  for (const auto& [name, file] : model.files) {
    const auto kept = lead.files.find(name);
    if (!holds_weights_of_a_part(name) || kept == lead.files.end() ||
        kept->second.folder == file.folder)
      continue;
    diagnostics
        .report(code::kUnmergedWeights,
                "{} holds weights too, and stays that of the first model; merge the "
                "subfolders in a view of their own",
                name)
        .at(place);
    return;
  }
}

MergedTies::MergedTies(Checkpoint& model, const ModelLayout& layout,
                       const std::function<bool(const std::string&)>& needs_own)
    : ties(model.tensors, layout), layout_(layout) {
  if (ties.are_on())
    std::ranges::copy_if(ties.unstored(model.tensors), std::back_inserter(added_), needs_own);
  for (const std::string& name : added_)
    model.tensors.emplace(name, *first_stored(*ties.group_of(name), model.tensors));
}

void MergedTies::settle(Checkpoint& model,
                        const std::function<bool(const Ties::Group&)>& stays_tied,
                        Diagnostics& diagnostics) const {
  if (!ties.are_on()) return;
  if (!std::ranges::all_of(ties.groups(), stays_tied)) {
    // The members that are still missing follow the embedding, not one that was merged apart.
    for (const Ties::Group& group : ties.groups()) {
      Ties::Group own = group;
      std::erase_if(own, [&](const std::string& name) { return was_added(name); });
      std::stable_partition(own.begin(), own.end(),
                            [&](const std::string& name) { return !layout_.is_output_head(name); });
      const Tensor shared = *first_stored(own, model.tensors);
      for (const std::string& name : group) model.tensors.emplace(name, shared);
    }
    untie(model, ties, layout_, diagnostics);
    diagnostics.report(code::kStepNote,
                       "untied the output head, since it is merged unlike the embedding");
    return;
  }
  const auto digest_of = [&](const std::string& name) {
    return model.tensors.at(name).data()->traits().digest;
  };
  for (const std::string& name : added_) {
    const auto is_its_twin = [&](const std::string& other) {
      return !was_added(other) && model.tensors.contains(other) &&
             digest_of(other) == digest_of(name);
    };
    if (std::ranges::any_of(*ties.group_of(name), is_its_twin)) model.tensors.erase(name);
  }
}

}  // namespace graftfs
