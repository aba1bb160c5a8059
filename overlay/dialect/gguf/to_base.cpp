// Makes a GGUF model one of transformers again, with the names and files of its base.

#include <algorithm>

#include "codec/safetensors.h"
#include "overlay/dialect/gguf/source_weights.h"
#include "overlay/dialect/rotations.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/stock.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/sentence_model.h"
#include "overlay/recipe/keys.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// An earlier step may have decoded the weights, which the result should remember.
Tensors as_last_stored(const Checkpoint& model) {
  Tensors tensors = model.tensors;
  for (auto& [name, tensor] : tensors)
    if (const Tensor* stored = find_stored_form(model, name)) tensor = *stored;
  return tensors;
}

// A family may store a stack either way round.
Tensor turned_to_fit(const Tensor& tensor, const ImpliedTensor& implied, const ModelLayout& layout,
                     Dtype dtype) {
  if (fits(tensor.shape(), implied) || tensor.shape().size() != 3) return tensor;
  const auto targets = layout.names().in_gguf(implied.name);
  const bool may_be_turned =
      targets && !targets->empty() &&
      std::ranges::any_of(targets->front().transforms,
                          [](std::string_view word) { return word.starts_with("hidden_"); });
  return may_be_turned ? permute(cast_tensor(decode(tensor, dtype), dtype), {0, 2, 1}) : tensor;
}

class ReverseConverter {
 public:
  ReverseConverter(const Checkpoint& model, const Checkpoint& base, const ModelLayout& layout,
                   std::optional<Dtype> dtype, Diagnostics& diagnostics)
      : model_(model),
        base_(base),
        layout_(layout),
        dtype_(dtype),
        diagnostics_(diagnostics),
        weights_(as_last_stored(model), gguf_of(model), layout),
        result_(base) {
    result_.tensors.clear();
    result_.files.erase(std::string(kRotationsFile));
  }

  Checkpoint run() && {
    for (const auto& [name, tensor] : base_.tensors) add_stored(name, tensor);
    add_implied();
    settle_ties();
    if (!missing_.empty())
      fail("it lacks {} of the base: {}; name the model that it was made of",
           count_of(missing_.size(), "tensor"), some_names(missing_));
    if (!taken_.empty())
      diagnostics_.report(code::kStepNote, "took {} from the base, which the source lacks: {}",
                          count_of(taken_.size(), "tensor"), some_names(taken_));
    settle_base_tokens(model_, result_, diagnostics_);
    if (rows_ > vocabulary()) set_vocabulary_size(result_, rows_, diagnostics_);
    settle_mtp_count();
    report_left_out(add_dense_modules());
    return std::move(result_);
  }

 private:
  uint64_t vocabulary() const {
    return ModelSettings(layout_.config(), gguf_entry_for(layout_)).count("vocab_size");
  }

  const Tensor* in_base(const std::string& name) const {
    const auto found = base_.tensors.find(name);
    return found != base_.tensors.end() && !found->second.is_absent() ? &found->second : nullptr;
  }

  Dtype dtype_for(const std::string& name) const {
    if (dtype_) return *dtype_;
    if (const Tensor* own = in_base(name); own != nullptr && is_plain_float(own->dtype()))
      return own->dtype();
    // Loaders keep these two in F32.
    if (is_one_of(leaf_of(name), {"A_log", "e_score_correction_bias"})) return Dtype::F32;
    const Json& declared = layout_.value(Setting::Dtype);
    return float_dtype_named(declared.is_string() ? declared.get<std::string>() : "")
        .value_or(Dtype::BF16);
  }

  // Converters may cut off the rows that stand for no token.
  Tensor padded(const std::string& name, const Tensor& table, Dtype dtype) {
    const uint64_t rows = table.shape()[0], count = vocabulary();
    if (rows_ != 0 && rows_ != rows) fail("its embedding and its head differ in their rows");
    rows_ = rows;
    if (rows >= count) return table;
    const Shape rest{count - rows, table.shape()[1]};
    if (is_block_type(table.dtype())) return concatenate({table, zeros(table.dtype(), rest)}, 0);
    const Tensor* own = in_base(name);
    const bool has_rows = own != nullptr && own->shape() == Shape{count, rest[1]};
    return concatenate(
        {cast_tensor(decode(table, dtype), dtype),
         has_rows ? cast_tensor(cut(*own, 0, rows, rest[0]), dtype) : zeros(dtype, rest)},
        0);
  }

  // `wanted` is null if no shape is known.
  void add(const std::string& name, const std::optional<std::vector<Side>>& wanted) {
    const Dtype dtype = dtype_for(name);
    ImpliedTensor implied{.name = name, .shape = wanted};
    Tensor tensor = weights_.take(name, wanted ? wanted->size() : 0, dtype);
    if (has_token_rows(layout_, name) && tensor.shape().size() == 2) {
      tensor = padded(name, tensor, dtype);
      if (wanted && !wanted->empty()) implied.shape->front().reset();
    }
    tensor = turned_to_fit(tensor, implied, layout_, dtype);
    if (!fits(tensor.shape(), implied))
      fail("{} gives {} the shape {}, which is not the base's; name the model that it was made of",
           weights_.holders(name).front(), name, shape_text(tensor.shape()));
    result_.decoded.erase(name);
    if (is_encoded(tensor))
      decode_weight(result_, name, tensor, dtype);
    else
      result_.tensors.emplace(name, cast_tensor(tensor, dtype));
  }

  void add_stored(const std::string& name, const Tensor& tensor) {
    if (!weights_.holders(name).empty()) {
      if (tensor.is_absent()) return add(name, std::nullopt);
      return add(name, std::vector<Side>(tensor.shape().begin(), tensor.shape().end()));
    }
    if (layout_.is(name, Mark::Buffer) || layout_.is(name, Mark::Spare)) return;
    const auto targets = layout_.names().in_gguf(name);
    // The codes and scales in a missing shard have not been joined.
    if (targets && targets->empty() && tensor.is_absent()) return;
    if (targets && !(layout_.is_mtp(name) && gguf_of(model_).count(kMtpBlocksKey) == 0))
      return missing_.push_back(name);
    result_.tensors.emplace(name, tensor);
    taken_.push_back(name);
  }

  // The config names what the base's weights do not, such as an MTP head, or all if it has none.
  void add_implied() {
    const std::set<std::string> left = weights_.untaken();
    const std::vector<SourceWeights::Implied> all = weights_.implied();
    if (all.empty() && base_.tensors.empty())
      fail("its base has no weights, and graftfs does not know those of the class '{:.100}'",
           layout_.model_class());
    for (const SourceWeights::Implied& each : all) {
      const Names holders = weights_.holders(each.name);
      if (holders.empty() && each.is_needed == true && base_.tensors.empty())
        missing_.push_back(each.name);
      if (!holders.empty() && each.is_needed != false && left.contains(holders.front()))
        add(each.name, each.shape);
    }
  }

  // llama.cpp uses the head if there is one, whatever the config said.
  void settle_ties() {
    const Ties ties(result_.tensors, layout_);
    if (model_.tensors.contains(kGgufHead)) {
      if (!ties.are_on()) return;
      diagnostics_.report(code::kStepNote, "the GGUF has a head of its own, so the view is untied");
      return untie(result_, ties, layout_, diagnostics_);
    }
    std::erase_if(missing_, [&](const std::string& name) {
      const Ties::Group* group = ties.group_of(name);
      if (group == nullptr || name == group->front()) return false;
      // An embedding model never uses its head.
      if (!ties.are_on()) return base_.tensors.empty() && gguf_of(model_).count(kPoolingKey) > 0;
      if (!base_.tensors.contains(name)) return true;
      result_.tensors.emplace(name, result_.tensors.at(group->front()));
      result_.decoded.erase(name);
      if (const auto known = result_.decoded.find(group->front()); known != result_.decoded.end())
        result_.decoded.emplace(name, known->second);
      return true;
    });
  }

  void settle_mtp_count() {
    if (std::ranges::any_of(result_.tensors,
                            [&](const auto& entry) { return layout_.is_mtp(entry.first); }))
      return;
    Json config = result_.read_json();
    for (const Declared& each : layout_.declared(Setting::MtpLayers)) {
      if (*each.value == 0) continue;
      make_path(config, each.path()) = 0;
      diagnostics_.report(code::kStepNote, "{} is now 0, since there is no MTP head", each.key);
    }
    result_.write_json(config);
  }

  // sentence-transformers keeps each dense layer in a file of its own. Returns those that it
  // placed.
  Names add_dense_modules() {
    Names placed;
    for (const SentenceModule& module : read_sentence_model(base_).modules) {
      const auto found = model_.tensors.find(fmt::format("dense_{}.weight", placed.size() + 2));
      if (module.kind != "Dense" || found == model_.tensors.end()) continue;
      const Tensor matrix = cast_tensor(decode(found->second, Dtype::F32), Dtype::F32);
      if (Json(matrix.shape()) !=
          Json{value_at(module.config, "out_features"), value_at(module.config, "in_features")})
        fail("{} is {}, which does not fit the base's {}", found->first, shape_text(matrix.shape()),
             module.folder);
      HeaderWriter header(Metadata{{"format", "pt"}});
      header.add("linear.weight", matrix.dtype(), matrix.shape());
      result_.files[module.folder + single_shard_name("model")] = {
          nullptr, join({inline_data(std::move(header).finish()), matrix.data()})};
      placed.push_back(found->first);
    }
    return placed;
  }

  void report_left_out(const Names& placed) {
    Names lost;
    for (const std::string& name : weights_.untaken()) {
      const auto block = block_of(name);
      const bool is_unknown_mtp = block && block->number >= gguf_of(model_).layers() &&
                                  !gguf_of(model_).family().contains("mtp");
      if (!name.starts_with("rope_f") && !is_unknown_mtp && std::ranges::count(placed, name) == 0 &&
          !is_one_of(leaf_of(name), {"input_scale", "k_scale", "v_scale"}))
        lost.push_back(name);
    }
    if (!lost.empty())
      diagnostics_.report(code::kLostModule,
                          "the base has no place for {} of the GGUF, which would be left out: {}",
                          count_of(lost.size(), "tensor"), some_names(lost));
  }

  const Checkpoint &model_, &base_;
  const ModelLayout& layout_;
  std::optional<Dtype> dtype_;
  Diagnostics& diagnostics_;
  SourceWeights weights_;
  Checkpoint result_;
  Names missing_, taken_;
  uint64_t rows_ = 0;  // Those of the GGUF's embedding.
};

}  // namespace

Counterpart gguf_counterpart(const Checkpoint& model, const Checkpoint& other) {
  const GgufModel& gguf = gguf_of(model);
  require_known_conversion(gguf, "compare two GGUFs");
  const ModelLayout layout(other);
  if (gguf_family(layout.model_type()).empty())
    fail("the other model has no config.json with a model_type that graftfs converts to GGUF");
  Counterpart result{.settings = Json::object(), .other_settings = Json::object()};
  const Json own = gguf.summary(),
             expected = gguf_of(settings_for_llama_cpp(other, layout)).summary();
  for (const auto& [key, value] : expected.items()) {
    if (!own.contains(key)) continue;
    Json& given = result.settings[key] = own.at(key);
    // The other's settings leave out an MTP head, which the tensors show.
    if (key == gguf.own_key("block_count")) given = gguf.layers();
    if (given.is_array() && given.size() == gguf.count("block_count"))
      given.get_ref<Json::array_t&>().resize(gguf.layers());
    result.other_settings[key] = value;
  }
  SourceWeights weights(model.tensors, gguf, layout);
  for (const auto& [name, tensor] : other.tensors) {
    if (weights.holders(name).empty()) continue;
    const Shape& shape = tensor.shape();
    const ImpliedTensor implied{.name = name,
                                .shape = std::vector<Side>(shape.begin(), shape.end())};
    result.tensors.emplace(name, turned_to_fit(weights.take(name, shape.size(), Dtype::F32),
                                               implied, layout, Dtype::F32));
  }
  for (const auto& [name, tensor] : model.tensors)
    if (weights.untaken().contains(name) && !name.starts_with("rope_f"))
      result.tensors.emplace(name, tensor);
  return result;
}

Checkpoint gguf_to_base(const Checkpoint& model, const Checkpoint& base, std::optional<Dtype> dtype,
                        Diagnostics& diagnostics) {
  require_known_conversion(gguf_of(model), "start from its safetensors");
  const ModelLayout layout(base);
  check_base_settings(model, base, layout, diagnostics);
  return ReverseConverter(model, base, layout, dtype, diagnostics).run();
}

}  // namespace graftfs
