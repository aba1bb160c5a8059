#include "overlay/model/layout/model_layout.h"

#include <algorithm>
#include <span>
#include <utility>

#include "overlay/model/names.h"

namespace graftfs {
namespace {

constexpr size_t kMaxRememberedKinds = 4096;

std::string first_text(const Json& config, std::string_view path) {
  const Json* value = find_path(config, path);
  if (value != nullptr && value->is_array() && !value->empty()) value = &value->front();
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

// Cuts a result of without_numbers() at its numbers, and leaves them out.
std::vector<std::string_view> around_numbers(std::string_view kind) {
  std::vector<std::string_view> pieces;
  size_t start = 0;
  for (size_t at = 0; at < kind.size(); ++at) {
    if (kind[at] != '0' || (at > 0 && kind[at - 1] != '.') ||
        (at + 1 < kind.size() && kind[at + 1] != '.'))
      continue;
    pieces.push_back(kind.substr(start, at - start));
    start = at + 1;
  }
  pieces.push_back(kind.substr(start));
  return pieces;
}

// A model of several parts has a dtype in the config of each.
void set_config_dtype(Json& config, const Names& keys, std::string_view dtype) {
  if (!config.is_object()) return;
  for (auto& [key, value] : config.get_ref<Json::object_t&>()) {
    if (value.is_string() && std::ranges::count(keys, key) > 0)
      value = dtype;
    else if (key.ends_with("_config") && key != "quantization_config")
      set_config_dtype(value, keys, dtype);
  }
}

}  // namespace

std::string Declared::path_in(std::string_view section, std::string_view key) {
  return fmt::format("{}{}{}", section, section.empty() ? "" : ".", key);
}

Names language_sections(const Json& config) {
  Names sections{""};
  for (const char* key : {"text_config", "language_config", "llm_config"})
    if (const Json* section = find_path(config, key); section != nullptr && section->is_object())
      sections.emplace_back(key);
  return sections;
}

Json& section_at(Json& config, const std::string& section) {
  return section.empty() ? config : make_path(config, section);
}

const Json& section_at(const Json& config, const std::string& section) {
  return section.empty() ? config : value_at(config, section);
}

std::string declared_class(const Json& config) { return first_text(config, "architectures"); }

const Json* find_setting(const Json& config, std::string_view key) {
  for (const std::string& section : language_sections(config))
    if (const Json& value = value_at(section_at(config, section), key); !value.is_null())
      return &value;
  return nullptr;
}

ModelLayout::ModelLayout(const Checkpoint& model)
    : config_(model.try_read_json()),
      loader_(model.loader),
      model_type_(first_text(config_, "model_type")),
      overrides_(model.overrides) {
  if (overrides_ && !overrides_->like.empty()) model_type_ = overrides_->like;
  known_ = is_known_family(model_type_);
  // An unknown wrapper takes the family of the language model inside it.
  const std::string inner = known_ ? "" : first_text(config_, "text_config.model_type");
  family_ = &find_family(is_known_family(inner) ? inner : model_type_, model_class());
  is_encoder_decoder_ = value_at(config_, keys(Setting::EncoderDecoder).front()) == true;
  // In an encoder-decoder the usual keys count the encoder's layers, which may be the fewer.
  if (!count(Setting::DecoderLayers)) layer_count_ = count(Setting::Layers).value_or(0);
}

void ModelLayout::report_guess(std::string_view what, Diagnostics& diagnostics) const {
  if (!is_guessed()) return;
  diagnostics
      .report(code::kUnknownFamily,
              "graftfs does not know the model_type '{:.100}', and guessed that {}; say what is so "
              "with `architecture`, as in `architecture: {{like: llama}}`",
              model_type_, what)
      .mended_by(view_key("architecture"));
}

std::vector<Declared> ModelLayout::declared(Setting setting) const {
  std::vector<Declared> found;
  const Names sections = language_sections(config_);
  for (const std::string& key : keys(setting))
    for (const std::string& section : sections)
      if (const Json& given = value_at(section_at(config_, section), key); !given.is_null())
        found.push_back({section, key, &given});
  return found;
}

std::vector<Declared> ModelLayout::innermost(Setting setting) const {
  std::vector<Declared> found = declared(setting);
  const auto is_at_top = [](const Declared& each) { return each.section.empty(); };
  if (!std::ranges::all_of(found, is_at_top)) std::erase_if(found, is_at_top);
  return found;
}

const Json& ModelLayout::value(Setting setting) const {
  static const Json none;
  const std::vector<Declared> found = declared(setting);
  return found.empty() ? none : *found.front().value;
}

std::optional<uint64_t> ModelLayout::count(Setting setting) const {
  for (const Declared& each : declared(setting))
    if (each.value->is_number_unsigned()) return each.value->get<uint64_t>();
  return std::nullopt;
}

bool ModelLayout::KindAnswers::includes(std::string_view name) const {
  for (const std::string_view piece : std::span(pieces).first(pieces.size() - 1)) {
    if (!name.starts_with(piece)) return false;
    size_t end = piece.size();
    while (end < name.size() && is_digit(name[end])) ++end;
    if (end == piece.size()) return false;
    name.remove_prefix(end);
  }
  return name == pieces.back();
}

ModelLayout::KindAnswers& ModelLayout::find_kind(std::string_view name) const {
  if (last_kind_ != nullptr && name == last_name_) return *last_kind_;
  KindAnswers* const last = std::exchange(last_kind_, nullptr);
  last_name_ = name;
  // A pass over the tensors meets the kinds in the same order in each layer and each expert.
  if (last != nullptr && last->next != nullptr && last->next->includes(name))
    return *(last_kind_ = last->next);

  const bool is_full = kinds_.size() == kMaxRememberedKinds;
  if (is_full) kinds_.clear();
  auto& [text, kind] = *kinds_.try_emplace(without_numbers(name)).first;
  if (kind.pieces.empty()) {
    kind.text = &text;
    kind.pieces = around_numbers(text);
  }
  if (last != nullptr && !is_full) last->next = &kind;
  return *(last_kind_ = &kind);
}

bool ModelLayout::table_says(std::string_view name, Mark mark) const {
  KindAnswers& kind = find_kind(name);
  const auto bit = static_cast<size_t>(mark);
  if (!kind.known[bit]) {
    kind.known[bit] = true;
    kind.values[bit] = family_->marks(name, mark);
  }
  return kind.values[bit];
}

bool ModelLayout::is(std::string_view name, Mark mark) const {
  if (overrides_) {
    if (overrides_->marks(name, mark)) return true;
    if (mark <= Mark::Transposed && overrides_->marks(name, Mark::Linear)) return false;
  }
  return table_says(name, mark);
}

bool ModelLayout::is_embedding(std::string_view name) const {
  if (overrides_ && overrides_->marks(name, Mark::Embedding)) return true;
  return (is(name, Mark::Embedding) || is(name, Mark::InputEmbedding)) &&
         !is(name, Mark::Projection);
}

bool ModelLayout::is_output_head(std::string_view name) const {
  return is(name, Mark::OutputHead) || is(name, Mark::OtherHead);
}

bool ModelLayout::is_head(std::string_view name) const {
  return is(name, Mark::OutputHead) || is(name, Mark::TaskHead) ||
         (is(name, Mark::OtherHead) && is(names().in_memory(name).front(), Mark::OutputHead));
}

bool ModelLayout::is_linear(std::string_view name) const {
  return is(name, Mark::KnownLinear) || !(is_embedding(name) || is(name, Mark::Router) ||
                                          is(name, Mark::Norm) || is(name, Mark::Bare));
}

bool ModelLayout::is_mtp(std::string_view name) const {
  if (is(name, Mark::Mtp)) return true;
  const auto layer =
      cut_at_number(name, [](std::string_view prefix) { return leaf_of(prefix) == "layers"; });
  if (layer_count_ == 0 || !layer || layer->number < layer_count_) return false;
  // Some decoders call their layers an encoder, but not in a model of several parts.
  const Part part = part_of(name);
  return part == Part::Decoder || part == Part::Mtp ||
         (part == Part::Encoder && language_sections(config_).size() == 1);
}

Part ModelLayout::part_of(std::string_view name) const {
  constexpr std::pair<Mark, Part> kParts[] = {
      {Mark::Mtp, Part::Mtp},          {Mark::InMtp, Part::Mtp},
      {Mark::InVision, Part::Vision},  {Mark::InAudio, Part::Audio},
      {Mark::Tower, Part::OtherTower}, {Mark::InEncoder, Part::Encoder}};
  for (const auto& [mark, part] : kParts)
    if (is(name, mark))
      return part == Part::OtherTower && is_encoder_decoder_ && is(name, Mark::InEncoder)
                 ? Part::Encoder
                 : part;
  return Part::Decoder;
}

Part ModelLayout::part_of_stack(std::string_view prefix) const {
  return part_of(fmt::format("{}.0.", prefix));
}

std::string ModelLayout::tower_of(std::string_view name) const {
  if (!is(name, Mark::Tower)) return {};
  for (const Pattern& pattern : family_->patterns(Mark::Tower))
    if (const auto captures = pattern.match(name)) return captures->groups.at(0);
  return {};
}

std::optional<bool> ModelLayout::predicts_tokens() const {
  const std::string name = model_class();
  if (name.empty() || name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") ||
      name.ends_with("ForConditionalGeneration"))
    return true;
  if (contains_any(name, {"Classification", "QuestionAnswering", "MultipleChoice", "Reward"}) ||
      (name.ends_with("Model") && !contains_any(name, {"LM", "MT", "M4T", "Head", "Decoder"})))
    return false;
  return std::nullopt;
}

bool ModelLayout::spans_vocabulary(const Tensors::value_type& entry) const {
  const auto& [name, tensor] = entry;
  return !tensor.is_absent() && tensor.shape().size() == 2 &&
         (is(name, Mark::InputEmbedding) || is_output_head(name)) &&
         count(Setting::VocabularySize) == tensor.shape()[0];
}

bool is_matrix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 2 && name.ends_with(".weight");
}

// Models with Conv1D modules use these names, but so do a few with Linear ones. The first weight of
// a block has more outputs than inputs, which tells them apart.
std::optional<bool> is_conv1d(const Tensors& tensors, std::string_view name) {
  const std::string_view module = module_of(name);
  const std::string parent(module.substr(0, module.rfind('.') + 1));
  for (const char* first : {"c_attn.weight", "c_fc.weight"}) {
    const auto found = tensors.find(parent + first);
    if (found == tensors.end() || found->second.is_absent()) continue;
    const Shape& shape = found->second.shape();
    if (shape.size() == 2 && shape[0] != shape[1]) return shape[0] < shape[1];
  }
  return std::nullopt;
}

void set_vocabulary_size(Checkpoint& model, uint64_t size, Diagnostics& diagnostics) {
  model.has_new_tokens = true;
  Json config = model.read_json();
  const ModelLayout layout(model);
  for (const Declared& each : layout.declared(Setting::VocabularySize)) {
    make_path(config, each.path()) = size;
    diagnostics.report(code::kStepNote, "{} is now {}", each.key, size);
  }
  const auto is_cut = [&](const Json& id) { return id.is_number_unsigned() && id >= size; };
  for (const Declared& ids : layout.declared(Setting::SpecialTokens))
    // Iterating over a number visits the number.
    if (std::any_of(ids.value->begin(), ids.value->end(), is_cut))
      diagnostics.report(code::kSpecialToken, "{} lies outside the vocabulary of {}", ids.key,
                         size);
  model.write_json(config);
}

void take_special_tokens(const ModelLayout& source, Checkpoint& model) {
  Json config = model.read_json();
  const Names sections = language_sections(config);
  for (const std::string& key : source.keys(Setting::SpecialTokens)) {
    const Json* ids = find_setting(source.config(), key);
    for (const std::string& path : sections)
      if (Json& section = section_at(config, path);
          section.contains(key) || (ids != nullptr && path == sections.back()))
        section[key] = ids != nullptr ? *ids : Json();
  }
  model.write_json(config);
}

void declare_dtype(Checkpoint& model, std::string_view dtype, bool even_if_absent) {
  Json config = model.read_json();
  const ModelLayout layout(model);
  const Names& keys = layout.keys(Setting::Dtype);
  set_config_dtype(config, keys, dtype);
  if (even_if_absent && config.contains("model_type") && layout.value(Setting::Dtype).is_null())
    config[keys.front()] = dtype;
  model.write_json(config);
}

}  // namespace graftfs
