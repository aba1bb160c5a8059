#include "overlay/mergekit/config.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/recipe/keys.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

constexpr size_t kMaxMergedModels = 1000;
constexpr std::string_view kMergeKeys[] = {
    "merge_method",  "models", "slices",    "modules",   "base_model",
    "parameters",    "dtype",  "out_dtype", "tokenizer", "tokenizer_source",
    "chat_template", "seed",   "name"};

const MergeMethod& method_named(const Node& name) {
  std::vector<std::string_view> names;
  for (const MergeMethod& method : merge_methods()) {
    if (method.name == name.text()) return method;
    names.push_back(method.name);
  }
  if (is_one_of(name.text(), {"sce", "arcee_fusion", "ram", "ramplus_tl"}))
    name.refuse("graftfs does not have the merge_method '{}'; run mergekit for it", name.text());
  name.refuse("unknown merge_method '{}'{}", name.text(), suggestion(name.text(), names));
}

std::optional<Dtype> dtype_in(const Node& document, std::string_view key) {
  const Node* given = find_given(document, key);
  if (given == nullptr) return std::nullopt;
  const std::string_view name = given->text();
  if (const auto dtype = float_dtype_named(name.substr(name.starts_with("torch.") ? 6 : 0)))
    return dtype;
  given->refuse("{} '{}' is not one of bfloat16, float16 and float32", key, name);
}

class ConfigParser {
 public:
  ConfigParser(const Node& document, StepContext& context) : context_(context), config_{document} {}

  MergeConfig parse() && {
    const Node& document = config_.document;
    for (const char* key : {"steps", "views", "from"})
      if (const Node* found = document.find(key))
        found->refuse("`{}` belongs in a recipe, which names this config in its `from`", key);
    pass_over_other_keys(document, {std::begin(kMergeKeys), std::end(kMergeKeys)}, context_);
    config_.method = &method_named(document.at("merge_method"));
    if (const Node* base = find_given(document, "base_model")) base_ = model_named(*base);
    config_.settings = settings_in(document, false);
    parse_modules();
    config_.dtype = dtype_in(document, "dtype");
    config_.out_dtype = dtype_in(document, "out_dtype");
    parse_tokenizer();
    if (const Node* text = find_given(document, "chat_template")) config_.chat_template = *text;
    if (const Node* seed = find_given(document, "seed")) config_.seed = seed->integer();
    return std::move(config_);
  }

 private:
  MergeSettings settings_in(const Node& holder, bool of_model) {
    MergeSettings settings(find_given(holder, "parameters"), *config_.method, of_model, context_);
    std::ranges::copy(settings.filters(), std::back_inserter(config_.filters));
    return settings;
  }

  // {path: P, revision: R} is mergekit's long form of P@R.
  static Node plain_source(const Node& source) {
    if (source.find("path") == nullptr) return source;
    const Node* revision = find_given(source, "revision");
    const Node& path = source.at("path");
    Node whole = revision != nullptr ? path.with_text(path.text() + "@" + revision->text()) : path;
    Node rest = source.without("revision").without("path");
    if (rest.entries().empty()) return whole;
    rest.add("path", whole);
    return rest;
  }

  static std::string label_of(const Node& source) {
    return source.is_scalar() ? source.text() : source.json().dump();
  }

  ModelReference reference_of(const Node& given) {
    ModelReference reference{.source = plain_source(given)};
    if (const Node* model = given.find("model")) {
      pass_over_other_keys(given, {"model", "lora", "override_architecture"}, context_);
      reference.source = plain_source(*model);
      if (const Node* lora = find_given(given, "lora")) reference.adapter = plain_source(*lora);
      if (const Node* name = find_given(given, "override_architecture"))
        reference.architecture = name->text();
    } else if (!given.is_map() && contains(given.text(), "+") && !is_path(given)) {
      const size_t plus = given.text().find('+');
      reference.source = given.with_text(given.text().substr(0, plus));
      reference.adapter = given.with_text(given.text().substr(plus + 1));
    }
    reference.label = label_of(reference.source);
    if (reference.adapter) reference.label += "+" + label_of(*reference.adapter);
    if (reference.architecture) reference.label += " as " + *reference.architecture;
    return reference;
  }

  bool is_path(const Node& text) {
    return !is_url(text.text()) && context_.exists(context_.resolve_path(text, text.text()));
  }

  size_t model_named(const Node& given) {
    ModelReference reference = reference_of(given);
    std::vector<ModelReference>& models = config_.models;
    const size_t place =
        std::ranges::find(models, reference.label, &ModelReference::label) - models.begin();
    if (place == kMaxMergedModels) given.refuse("a merge may name at most {} models", place);
    if (place == models.size()) models.push_back(std::move(reference));
    return place;
  }

  SliceSource parse_source(const Node& entry, bool has_layers) {
    if (entry.is_scalar()) entry.refuse("write this as `- model: {}`", entry.text());
    std::vector<std::string_view> keys{"model", "parameters"};
    if (has_layers) keys.emplace_back("layer_range");
    pass_over_other_keys(entry, keys, context_);
    return {entry, model_named(entry.at("model")), 0, settings_in(entry, true)};
  }

  // Finds the base among the sources, and checks that the method takes this many models.
  void settle_base(MergeSlice& slice, std::optional<size_t> base) const {
    const MergeMethod& method = *config_.method;
    if (method.base == MergeMethod::Base::Required && !base)
      slice.place.refuse("{} needs a `base_model`", method.name);
    if (method.base != MergeMethod::Base::Ignored && base) {
      if (std::ranges::count(slice.sources, *base, &SliceSource::model) != 1)
        slice.place.refuse("the base_model {} must be among these models once, spelled the same",
                           config_.models[*base].label);
      slice.base =
          std::ranges::find(slice.sources, *base, &SliceSource::model) - slice.sources.begin();
    }
    const size_t count = slice.sources.size() - (slice.base ? 1 : 0);
    if (count >= method.least_models && count <= method.most_models) return;
    slice.place.refuse(
        "{} takes {} {}{}, but here are {}", method.name,
        method.least_models == method.most_models ? "exactly"
        : count < method.least_models             ? "at least"
                                                  : "at most",
        count_of(std::clamp(count, method.least_models, method.most_models), "model"),
        slice.base ? " beside the base (as base_model spells it)" : "", count);
  }

  MergeSlice parse_models(const Node& models) {
    MergeSlice slice{models};
    for (const Node& entry : models.items()) slice.sources.push_back(parse_source(entry, false));
    if (base_ && std::ranges::count(slice.sources, *base_, &SliceSource::model) == 0)
      slice.sources.push_back({config_.document.at("base_model"), *base_});
    settle_base(slice, base_);
    return slice;
  }

  MergeSlice parse_slice(const Node& given) {
    pass_over_other_keys(given, {"sources", "base_model", "parameters"}, context_);
    MergeSlice slice{.place = given, .settings = settings_in(given, false)};
    for (const Node& entry : given.at("sources").items()) {
      SliceSource& source = slice.sources.emplace_back(parse_source(entry, true));
      const Node& range = entry.at("layer_range");
      const std::vector<Node> ends = range.items();
      if (ends.size() != 2 || side_of(ends[0]) > side_of(ends[1]))
        range.refuse("layer_range is [first, last + 1], as [0, 32] is for 32 layers");
      source.first_layer = side_of(ends[0]);
      const uint64_t layers = side_of(ends[1]) - source.first_layer;
      if (slice.sources.size() > 1 && layers != slice.layers)
        range.refuse("this source has {} and the first has {}; those of a slice must agree",
                     count_of(layers, "layer"), slice.layers);
      slice.layers = layers;
    }
    if (slice.sources.empty()) given.refuse("this slice has no sources");
    const Node* own_base = find_given(given, "base_model");
    settle_base(slice, own_base != nullptr ? model_named(*own_base) : base_);
    return slice;
  }

  static const Node* find_filled(const Node& holder, std::string_view key) {
    const Node* value = find_given(holder, key);
    return value != nullptr && !value->json().empty() ? value : nullptr;
  }

  void add_module(const Node& name, const Node& body, MergeSettings settings) {
    MergeModule module{.name = name, .settings = std::move(settings)};
    const Node *models = find_filled(body, "models"), *slices = find_filled(body, "slices");
    if ((models != nullptr) == (slices != nullptr))
      body.refuse("a merge needs either `models` or `slices`, or `modules` that have one each");
    if (models != nullptr) module.slices.push_back(parse_models(*models));
    module.is_sliced = slices != nullptr;
    if (slices != nullptr)
      for (const Node& slice : slices->items()) module.slices.push_back(parse_slice(slice));
    config_.modules.push_back(std::move(module));
  }

  void parse_modules() {
    const Node& document = config_.document;
    const Node* modules = find_filled(document, "modules");
    if (modules == nullptr)
      return add_module(document.at("merge_method").with_text(std::string(kDefaultModule)),
                        document, {});
    if (find_filled(document, "models") != nullptr || find_filled(document, "slices") != nullptr)
      modules->refuse("beside `modules`, `models` and `slices` belong inside them");
    for (const auto& [name, body] : modules->entries()) {
      pass_over_other_keys(body, {"models", "slices", "parameters"}, context_);
      add_module(name, body, settings_in(body, false));
    }
  }

  TokenSource parse_token(const Node& token, const Node& given) {
    pass_over_other_keys(given, {"source", "force"}, context_);
    const Node* force = find_given(given, "force");
    TokenSource entry{.token = token, .force = force != nullptr && force->boolean()};
    const Node& source = given.at("source");
    const Node* kind = source.find("kind");
    if (kind == nullptr) entry.model = model_named(source);
    if (kind == nullptr || kind->text() == "zero") return entry;
    if (kind->text() != "model_token")
      kind->refuse("unknown kind '{}'; use zero or model_token", kind->text());
    entry.model = model_named(source.at("model"));
    if (const Node* own = find_given(source, "token")) entry.own_token = *own;
    if (const Node* own = find_given(source, "token_id")) entry.own_id = *own;
    if (entry.own_token.has_value() == entry.own_id.has_value())
      source.refuse("a model_token has either `token` or `token_id`");
    return entry;
  }

  void parse_tokenizer() {
    const Node* source = find_given(config_.document, "tokenizer_source");
    const Node* long_form = find_given(config_.document, "tokenizer");
    if (source == nullptr && long_form == nullptr) return;
    if (source != nullptr && long_form != nullptr)
      source->refuse("give either `tokenizer` or `tokenizer_source`");
    TokenizerChoice choice{source != nullptr ? *source : *long_form};
    if (long_form != nullptr) {
      pass_over_other_keys(*long_form, {"source", "tokens", "pad_to_multiple_of"}, context_);
      source = find_given(*long_form, "source");
      if (const Node* tokens = find_given(*long_form, "tokens"))
        for (const auto& [token, given] : tokens->entries())
          choice.tokens.push_back(parse_token(token, given));
      if (const Node* multiple = find_given(*long_form, "pad_to_multiple_of"))
        choice.pad_to_multiple_of = std::max<uint64_t>(1, side_of(*multiple));
    }
    choice.is_union = source == nullptr || source->json() == "union";
    if (!choice.is_union && source->json() != "base") choice.source = reference_of(*source);
    choice.has_base = base_.has_value();
    config_.tokenizer = std::move(choice);
  }

  StepContext& context_;
  MergeConfig config_;
  std::optional<size_t> base_;
};

}  // namespace

Node without_ignored_keys(const Node& config) {
  Node known = config;
  for (const auto& [key, value] : config.entries())
    if (std::ranges::count(kMergeKeys, key.text()) == 0) known = known.without(key.text());
  return known;
}

MergeConfig parse_merge_config(const Node& document, StepContext& context) {
  return ConfigParser(document, context).parse();
}

}  // namespace graftfs
