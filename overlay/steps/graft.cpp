#include "overlay/model/layout/model_layout.h"
#include "overlay/model/norm_convention.h"
#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

std::optional<uint64_t> hidden_size_of(const Checkpoint& checkpoint) {
  if (checkpoint.gguf) return checkpoint.gguf->count("embedding_length");
  const Json config = checkpoint.read_json();
  for (const std::string_view key : {"hidden_size", "n_embd", "d_model", "dim"}) {
    const Json* size = find_setting(config, key);
    if (size != nullptr && size->is_number_unsigned()) return size->get<uint64_t>();
  }
  const Architecture architecture(checkpoint);
  for (const auto& [name, tensor] : checkpoint.tensors)
    if (architecture.is(name, Mark::InputEmbedding) && !tensor.is_absent() &&
        tensor.shape().size() == 2)
      return tensor.shape()[1];
  return std::nullopt;
}

void check_donor(const Checkpoint& model, const Checkpoint& donor) {
  if (model.gguf.has_value() != donor.gguf.has_value())
    fail(
        "only the {} is GGUF; make a view of the other with `quantize: gguf-...`, and use "
        "`view:NAME`",
        model.gguf ? "target" : "donor");
  if (model.gguf && model.gguf->architecture() != donor.gguf->architecture())
    fail("the donor's architecture is {:.100}, but the target's is {:.100}",
         donor.gguf->architecture(), model.gguf->architecture());
  const auto own = hidden_size_of(model), other = hidden_size_of(donor);
  if (own && other && *own != *other) {
    fail(
        "{} has hidden size {}, but the target has {}; the donor must come from the same base "
        "model",
        donor.stored ? donor.stored->folder->label() : "the donor", *other, *own);
  }
}

// A later step may shift them, so the warning waits for the finished view.
void doubt_norms(Checkpoint& model, std::optional<bool> donor_is_mlx, const Tensors& grafted) {
  const Architecture architecture(model);
  if (!architecture.has("mlx_shifts_norms") || !donor_is_mlx ||
      has_mlx_norms(model) != !*donor_is_mlx)
    return;
  for (const auto& [name, tensor] : grafted) {
    if (!name.ends_with("input_layernorm.weight") || tensor.is_absent() ||
        tensor.quantized() != nullptr || tensor.data()->traits().computed)
      continue;
    model.doubts.push_back(
        {tensor,
         {fmt::format(
             "MLX stores this family's norms as 1 + w and the Hub as w, but {} comes from a "
             "donor of the other kind; `add` {} to the grafted norms",
             name, *donor_is_mlx ? -1 : 1)}});
    return;
  }
}

bool has_text_config(const Json& config) {
  return config.contains("text_config") && config.at("text_config").is_object();
}

void fill_config_from(const Checkpoint& donor, const Node& keys, Checkpoint& model,
                      StepContext& context) {
  const Json given = donor.read_json();
  Json config = model.read_json();
  for (const Node& item : keys.items()) {
    const std::string& key = item.text();
    if (find_setting(config, key) != nullptr) continue;
    const Json* value = find_setting(given, key);
    if (value == nullptr) {
      context.note(fmt::format("neither config has {}", key));
      continue;
    }
    make_path(config, key) = *value;
    if (has_text_config(config) && has_text_config(given))
      make_path(config["text_config"], key) = *value;
    context.note(fmt::format("filled {} from the donor's config", key));
  }
  if (!config.empty()) model.write_json(config);
}

void fill_keys_from(const Checkpoint& donor, const Node& keys, Checkpoint& model,
                    StepContext& context) {
  for (const Node& item : keys.items()) {
    const auto given = donor.gguf->keys.find(item.text());
    if (given == donor.gguf->keys.end())
      context.note(fmt::format("the donor has no key {}", item.text()));
    else if (model.gguf->keys.insert(*given).second)
      context.note(fmt::format("filled {} from the donor's keys", item.text()));
  }
}

Checkpoint apply_graft(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& patterns = arguments.at("tensors");
  const bool replace = arguments.at("replace").boolean();
  LoadRequest request = wanting(patterns);
  request.may_be_gguf = true;
  Checkpoint donor = context.load(arguments.at("from"), request);
  check_donor(model, donor);
  const std::optional<bool> donor_is_mlx = has_mlx_norms(donor);
  Tensors grafted;
  for (const std::string& name : select_tensors(donor.tensors, patterns, context))
    grafted.insert(grafted.end(), donor.tensors.extract(name));
  if (const Node* mapping = arguments.find("rename"))
    rename_tensors(grafted, map_names(grafted, *mapping, context));
  doubt_norms(model, donor_is_mlx, grafted);

  for (auto& [name, tensor] : grafted) {
    if (model.tensors.erase(name) > 0 && !replace)
      fail("the target already has '{}'; strip it first, or say `replace: true`", name);
    add_tensor(model.tensors, name, std::move(tensor));
  }
  if (const Node* keys = arguments.find("config"))
    (model.gguf ? fill_keys_from : fill_config_from)(donor, *keys, model, context);
  return model;
}

}  // namespace

Step graft_step() {
  return {
      "graft",
      "Adds tensors from another model",
      R"({from: ./base, tensors: "mtp.*"})",
      Step::Form::Keys,
      {{"from", Takes::Source, kRequired, "the donor"},
       {"tensors", Takes::Patterns, "*", "the tensors to add, by their names in the donor"},
       {"rename", Takes::Renames, kOptional, "new names for them"},
       {"replace", Takes::Boolean, "false", "whether they may replace tensors of the same name"},
       {"config", Takes::Texts, kOptional,
        "config keys to copy from the donor if the model lacks them"}},
      apply_graft,
      Step::Gguf::Works};
}

}  // namespace graftfs
