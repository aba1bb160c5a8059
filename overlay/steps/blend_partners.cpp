#include "overlay/steps/blend_partners.h"

#include <algorithm>

#include "overlay/model/layout/ties.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Unties `model` if it ties a wanted tensor to another, and `partner` has one of its own.
bool untie_to_match(Checkpoint& model, const Checkpoint& partner,
                    const std::vector<Pattern>& wanted) {
  const Architecture architecture(model);
  const Ties ties(model.tensors, architecture);
  const auto is_own_in_partner = [&](const std::string& name) {
    // PyTorch's files store a tied head too.
    return (!model.tensors.contains(name) || architecture.is_output_head(name)) &&
           partner.tensors.contains(name) && matches_any(wanted, name);
  };
  if (!ties.are_on() || std::ranges::none_of(ties.groups(), [&](const Ties::Group& group) {
        return group.size() > 1 && std::ranges::any_of(group, is_own_in_partner);
      }))
    return false;
  untie(model, ties, architecture);
  return true;
}

}  // namespace

void match_ties(Checkpoint& model, Checkpoint& partner, const std::vector<Pattern>& wanted,
                StepContext& context) {
  const Architecture architecture(partner);
  if (const Ties ties(partner.tensors, architecture); ties.are_on())
    store_tied(partner.tensors, ties);
  else if (untie_to_match(model, partner, wanted))
    context.note("untied the output head, since a partner has one of its own");
}

void warn_of_unblended(const Checkpoint& model, const Checkpoint& partner,
                       const std::vector<Pattern>& wanted, const Node& source,
                       StepContext& context) {
  const Architecture architecture(partner);
  const Ties ties(partner.tensors, architecture);
  std::vector<std::string_view> extra;
  for (const auto& [name, tensor] : partner.tensors)
    if (!model.tensors.contains(name) && matches_any(wanted, name) &&
        !(ties.are_on() && ties.group_of(name) != nullptr))
      extra.push_back(name);
  if (!extra.empty())
    context.advise(source,
                   fmt::format("{} has {} that this model lacks, such as {}; they are left out",
                               source.text(), count_of(extra.size(), "tensor"), extra[0]));

  // A blend of some tensors is not meant to take in the rest of the folder.
  if (std::ranges::count(wanted, "*", &Pattern::text) == 0) return;
  for (const auto& [name, file] : partner.files) {
    if (!holds_weights_of_a_part(name) || !model.files.contains(name)) continue;
    return context.advise(source, fmt::format("{} holds weights too, and is not blended; blend the "
                                              "subfolders in a view of their own",
                                              name));
  }
}

}  // namespace graftfs
