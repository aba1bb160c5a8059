#include "overlay/model/layout/model_layout.h"
#include <fmt/core.h>
#include <algorithm>
#include "overlay/model/quant/declaration.h"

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

constexpr std::string_view kExpertsWord = ".experts.";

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

bool is_head(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::OutputHead) || architecture.is(name, Mark::TaskHead) ||
         (architecture.is(name, Mark::OtherHead) &&
          architecture.is(architecture.memory_names(name).front(), Mark::OutputHead));
}

bool is_matrix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 2 && name.ends_with(".weight");
}

bool is_linear(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::SparedLinear) ||
         !(architecture.is_embedding(name) || architecture.is(name, Mark::Router) ||
           architecture.is(name, Mark::Norm) || architecture.is(name, Mark::Bare));
}

bool is_stacked_experts(const Architecture& architecture, std::string_view name,
                        const Tensor& tensor) {
  return tensor.shape().size() == 3 && !contains_any(name, {"conv", "lora"}) &&
         architecture.is(name, Mark::StackedExperts);
}

bool is_routed_expert(std::string_view name) { return contains(name, kExpertsWord); }

std::vector<std::string> projections_in(const Architecture& architecture, std::string_view name) {
  const std::string_view leaf = leaf_of(module_of(name));
  if (const Json* parts = find_path(architecture.fact("expert_parts"), leaf))
    return texts_in(*parts);
  if (leaf == "gate_up_proj") return {"gate_proj", "up_proj"};
  return {std::string(leaf)};
}

std::optional<std::string> fused_matrix_of(const Architecture& architecture,
                                           std::string_view name) {
  if (!name.ends_with(".weight")) return std::nullopt;
  const std::string_view module = module_of(name), whole = architecture.fused_leaf(module);
  if (whole.empty()) return std::nullopt;
  return std::string(module.substr(0, module.size() - leaf_of(module).size())).append(whole);
}

std::optional<std::string> fused_layer_of(const Architecture& architecture, std::string_view name,
                                          const Tensor& tensor) {
  if (!is_matrix(name, tensor) && !is_stacked_experts(architecture, name, tensor))
    return std::nullopt;
  const size_t experts = name.find(kExpertsWord);
  if (experts == std::string_view::npos || architecture.is(name, Mark::Norm))
    return fused_matrix_of(architecture, name);
  return std::string(name.substr(0, experts + kExpertsWord.size()));
}

bool spans_vocabulary(const Architecture& architecture, const Tensors::value_type& entry) {
  const auto& [name, tensor] = entry;
  if (tensor.is_absent() || tensor.shape().size() != 2) return false;
  const Json* size = find_setting(architecture.config(), "vocab_size");
  return size != nullptr && *size == tensor.shape()[0] &&
         (architecture.is(name, Mark::InputEmbedding) || architecture.is_output_head(name));
}

std::vector<std::string> set_vocabulary_size(Checkpoint& model, uint64_t size) {
  std::vector<std::string> warnings;
  const auto set_in = [&](Json& settings) {
    if (settings.contains("vocab_size")) settings["vocab_size"] = size;
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      const auto ids = settings.find(key);
      const auto is_cut = [&](const Json& id) { return id.is_number_unsigned() && id >= size; };
      // Iterating over a number visits the number.
      if (ids != settings.end() && std::any_of(ids->begin(), ids->end(), is_cut))
        warnings.push_back(fmt::format("{} lies outside the vocabulary of {}", key, size));
    }
  };
  Json config = model.read_json();
  set_in(config);
  if (config.contains("text_config")) set_in(config["text_config"]);
  model.write_json(config);
  return warnings;
}

}  // namespace graftfs
