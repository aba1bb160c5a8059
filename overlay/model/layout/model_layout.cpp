#include "overlay/model/layout/model_layout.h"

#include <fmt/core.h>

#include <algorithm>

namespace graftfs {
namespace {

constexpr size_t kMaxRememberedKinds = 4096;

std::string first_text(const Json& config, std::string_view path) {
  const Json* value = find_path(config, path);
  if (value != nullptr && value->is_array() && !value->empty()) value = &value->front();
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

bool is_marked(const Family& family, std::string_view name, Mark mark) {
  return std::ranges::any_of(family.marks.at(static_cast<size_t>(mark)),
                             [&](const Pattern& pattern) { return pattern.matches(name); });
}

std::vector<std::string> renamed_by(const std::vector<NameRule>& rules, std::string_view name) {
  std::vector<std::string> names;
  for (const NameRule& rule : rules) {
    const auto captures = rule.from.match(name);
    if (!captures) continue;
    for (const Template& to : rule.to) names.push_back(to.expand(*captures));
    break;
  }
  return names;
}

}  // namespace

Architecture::Architecture(const Checkpoint& model)
    : config_(model.try_read_json()),
      loader_(model.loader),
      model_type_(first_text(config_, "model_type")),
      overrides_(model.architecture) {
  if (overrides_ && overrides_->facts.contains("like"))
    model_type_ = first_text(overrides_->facts, "like");
  known_ = is_known_family(model_type_);
  // Most of what holds for a language model holds inside a wrapper too.
  const std::string inner = known_ ? "" : first_text(config_, "text_config.model_type");
  family_ = find_family(is_known_family(inner) ? inner : model_type_,
                        first_text(config_, "architectures"));
  base_prefix_ = fact("prefix").get<std::string>() + ".";
  if (const Json* count = find_setting(config_, "num_hidden_layers");
      count != nullptr && count->is_number_unsigned())
    layer_count_ = count->get<uint64_t>();
}

std::optional<std::string> Architecture::guess(std::string_view what) const {
  if (is_described() || model_type_.empty()) return std::nullopt;
  return fmt::format(
      "graftfs does not know the model_type '{:.100}', and guessed that {}; say what is so with "
      "`architecture`, as in `architecture: {{like: llama}}`",
      model_type_, what);
}

const Json& Architecture::fact(std::string_view key) const {
  static const Json none;
  for (const Family* family : {overrides_.get(), family_.get()})
    if (const Json* value = family != nullptr ? find_path(family->facts, key) : nullptr)
      return *value;
  return none;
}

bool Architecture::table_says(std::string_view name, Mark mark) const {
  if (last_answers_ == nullptr || name != last_name_) {
    if (answers_.size() == kMaxRememberedKinds) answers_.clear();
    last_name_ = name;
    last_answers_ = &answers_[without_numbers(name)];
  }
  const auto bit = static_cast<size_t>(mark);
  if (!last_answers_->known[bit]) {
    last_answers_->known[bit] = true;
    last_answers_->values[bit] = is_marked(*family_, name, mark);
  }
  return last_answers_->values[bit];
}

bool Architecture::is(std::string_view name, Mark mark) const {
  if (overrides_) {
    if (is_marked(*overrides_, name, mark)) return true;
    if (mark <= Mark::Transposed && is_marked(*overrides_, name, Mark::Linear)) return false;
  }
  return table_says(name, mark);
}

bool Architecture::is_embedding(std::string_view name) const {
  if (overrides_ && is_marked(*overrides_, name, Mark::Embedding)) return true;
  return (is(name, Mark::Embedding) || is(name, Mark::InputEmbedding)) &&
         !is(name, Mark::Projection);
}

bool Architecture::is_output_head(std::string_view name) const {
  return is(name, Mark::OutputHead) || is(name, Mark::OtherHead);
}

bool Architecture::is_mtp(std::string_view name) const {
  if (is(name, Mark::Mtp)) return true;
  const auto layer =
      cut_at_number(name, [](std::string_view prefix) { return leaf_of(prefix) == "layers"; });
  return layer_count_ != 0 && layer && layer->number >= layer_count_;
}

std::string Architecture::tower_of(std::string_view name) const {
  if (!is(name, Mark::Tower)) return {};
  for (const Pattern& pattern : family_->marks.at(static_cast<size_t>(Mark::Tower)))
    if (const auto captures = pattern.match(name)) return captures->groups.at(0);
  return {};
}

std::string_view Architecture::fused_leaf(std::string_view module) const {
  const auto found = family_->fused_into.find(leaf_of(module));
  return found != family_->fused_into.end() ? std::string_view(found->second) : "";
}

std::vector<std::string> Architecture::memory_names(std::string_view name) const {
  for (const Family* family : {overrides_.get(), family_.get()}) {
    if (family == nullptr) continue;
    if (auto names = renamed_by(family->renames, name); !names.empty()) return names;
  }
  return {std::string(name)};
}

std::string Architecture::mlx_name(std::string_view name) const {
  std::vector<std::string> names = renamed_by(family_->mlx_renames, name);
  return names.empty() ? std::string(name) : std::move(names.front());
}

bool Architecture::predicts_tokens() const {
  const std::string name = first_text(config_, "architectures");
  if (contains_any(name, {"Classification", "QuestionAnswering", "MultipleChoice", "Reward"}))
    return false;
  return !name.ends_with("Model") || contains_any(name, {"LM", "MT", "M4T", "Head", "Decoder"});
}

}  // namespace graftfs
