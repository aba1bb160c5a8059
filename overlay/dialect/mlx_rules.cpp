#include "overlay/dialect/mlx_rules.h"

#include <architecture_table.h>

#include <algorithm>
#include <numeric>

#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/expression.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/reshape_weights.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr uint64_t kImageChannels = 3;

const Json& mlx_entry(std::string_view model_type) {
  static const Json table = Json::parse(kMlxArchitectures), none;
  const auto found = table.find(model_type);
  return found != table.end() ? *found : none;
}

Names words_of(std::string_view text) {
  const std::vector<std::string_view> words = split_at(text, " ");
  return {words.begin(), words.end()};
}

// Returns what follows the layer's number, with `#` for an expert's, or "" outside the layers.
std::string kind_in_layer(std::string_view name) {
  const auto layer = cut_at_layer(name);
  if (!layer) return {};
  const auto expert = cut_at_expert(layer->rest);
  return expert ? fmt::format("{}#{}", expert->prefix, expert->rest) : std::string(layer->rest);
}

std::string with_expert(std::string name, uint64_t number) {
  if (const size_t at = name.rfind('#'); at != name.npos)
    name.replace(at, 1, std::to_string(number));
  return name;
}

// Returns the axis of a matrix's rows, in a stack of them too.
size_t axis_of_rows(const Tensor& tensor) {
  if (tensor.shape().size() < 2) fail("{} is not a matrix", shape_text(tensor.shape()));
  return tensor.shape().size() - 2;
}

Tensor with_last_axis_at(const Tensor& tensor, size_t place) {
  std::vector<size_t> axes(tensor.shape().size());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + static_cast<ptrdiff_t>(place), axes.end() - 1, axes.end());
  return permute(tensor, axes);
}

// Interleaves the rows of two stacks.
Tensor alternated(const Tensor& first, const Tensor& second) {
  axis_of_rows(first);
  Shape paired = first.shape();
  const Shape shape = concatenated_shape({first, second}, 1);
  if (first.quantized() != nullptr && second.quantized() != nullptr) {
    Quantized whole = *concatenate_weights({first, second}, 1).quantized();
    for (size_t at = 0; at < whole.parts.size(); ++at)
      whole.parts[at].tensor =
          alternated(first.quantized()->parts[at].tensor, second.quantized()->parts[at].tensor);
    return {first.dtype(), shape, std::move(whole)};
  }
  paired.insert(paired.begin() + 2, 1);
  return reshape(concatenate({reshape(first, paired), reshape(second, paired)}, 2), shape);
}

// gpt-oss's own MXFP4 stands for the transpose of its codes, so it turns a stack for nothing.
Tensor as_turned_blocks(const Tensor& weight) {
  constexpr uint64_t kBytesInBlock = 16;
  const Tensor& scales = *find_part(*weight.quantized(), PartRole::Scales);
  Shape shape = scales.shape();
  shape.push_back(kBytesInBlock);
  const Tensor blocks(Dtype::U8, shape, weight.quantized()->parts.front().tensor.data());
  return Recognizer({QuantMethod::Mxfp4, "mxfp4", {{"quant_method", "mxfp4"}}, nullptr})
      .join("", {{"_blocks", blocks}, {"_scales", scales}});
}

// A stack of experts may be a parameter and no module, so its codes have no ending of their own.
Tensor as_parameter(const Tensor& tensor) {
  if (tensor.quantized() == nullptr || tensor.quantized()->parts.front().suffix != ".weight")
    return tensor;
  Quantized weight = *tensor.quantized();
  weight.parts.front().suffix.clear();
  return {tensor.dtype(), tensor.shape(), std::move(weight)};
}

class MlxUndoing {
 public:
  MlxUndoing(const ModelLayout& layout, const MlxRules& rules, bool is_converted)
      : layout_(layout), rules_(rules), is_converted_(is_converted) {}

  Tensors run(const Tensors& given) && {
    for (const auto& [name, tensor] : given)
      add_tensor(waiting_, rules_.with_usual_prefix(name), tensor);
    while (!waiting_.empty()) {
      const std::string name = waiting_.begin()->first;
      const MlxRule* rule = rules_.find(name);
      if (rule == nullptr || (!is_converted_ && rule->changes_values()))
        add_tensor(result_, name, take_out(name));
      else
        with_context(name, [&] { follow(*rule, name); });
    }
    return std::move(result_);
  }

 private:
  using List = std::vector<Tensor>;

  Tensor take_out(const std::string& name) {
    const auto node = waiting_.extract(name);
    if (node.empty()) fail("it is one weight with {}, which the model lacks", name);
    return node.mapped();
  }

  void follow(const MlxRule& rule, const std::string& name) {
    const auto layer = cut_at_layer(name);
    const std::string lead =
        name.substr(0, name.size() - (layer ? layer->rest.size() : rule.target.size()));
    List list;
    for (const std::string& source : rule.sources) {
      uint64_t expert = 0;
      do {
        list.push_back(take_out(lead + with_expert(source, expert++)));
      } while (contains(source, "#") && waiting_.contains(lead + with_expert(source, expert)));
    }
    try {
      list = after(rule.words, list, name);
    } catch (const Error&) {
      // Moves refuse a quantized weight whose scales cannot follow. Other errors come again.
      const Dtype dtype = list.front().dtype();
      for (Tensor& each : list) each = decode(each, dtype);
      list = after(rule.words, list, name);
    }
    for (size_t at = 0; at < list.size(); ++at)
      add_tensor(result_, lead + with_expert(rule.target, at),
                 rule.target.ends_with(".weight") ? list[at] : as_parameter(list[at]));
  }

  List after(const Names& words, List list, std::string_view name) const {
    for (const std::string& word : words) {
      if (word == "join")
        list = {concatenate_weights(list, axis_of_rows(list.front()))};
      else if (word == "alternate")
        list = {alternated(list.at(0), list.at(1))};
      else if (word == "unstack")
        list = unstacked(list.front());
      else if (word == "turn_first")
        list.front() = changed("turn", list.front(), name);
      else
        for (Tensor& each : list) each = changed(word, each, name);
    }
    return list;
  }

  List unstacked(const Tensor& whole) const {
    axis_of_rows(whole);
    const uint64_t count = whole.shape().front();
    if (count > kMaxTensors || result_.size() + count > kMaxTensors)
      fail("{} experts are over the limit of {} tensors", count, kMaxTensors);
    List experts;
    for (uint64_t at = 0; at < count; ++at) experts.push_back(take_weight(whole, at));
    return experts;
  }

  Tensor changed(std::string_view word, const Tensor& tensor, std::string_view name) const {
    const Shape& shape = tensor.shape();
    if (word == "turn_oblong" && shape[axis_of_rows(tensor)] == shape.back()) return tensor;
    if (word.starts_with("turn")) {
      const QuantFormat* format = format_of(tensor);
      return format != nullptr && format->name == "mlx-mxfp4" && shape.size() == 3 &&
                     layout_.has(Trait::InterleavesExperts)
                 ? as_turned_blocks(tensor)
                 : with_last_axis_at(tensor, axis_of_rows(tensor));
    }
    if (word == "channels")
      return is_turned_convolution(name, tensor) ? with_last_axis_at(tensor, 1) : tensor;
    if (word == "flatten") {
      if (shape.size() != 3) fail("{} is not a stack of matrices", shape_text(shape));
      return reshape(tensor, {shape[0] * shape[1], shape[2]});
    }
    if (word == "vector") return shape.empty() ? reshape(tensor, {1}) : tensor;
    if (word == "less_one") return add_to_tensor(tensor, -1);
    // "/KEY" divides by a setting, and "/KEY:ROWS,ROWS..." each run of rows by an entry of it.
    const std::vector<std::string_view> halves = split_at(word.substr(1), ":");
    if (halves.size() == 1) return divided(tensor, halves[0]);
    const Json none = Json::object();
    const Evaluator evaluator(layout_.config(), layout_.config(), none);
    List runs;
    uint64_t start = 0;
    for (const std::string_view size : split_at(halves[1], ",")) {
      const std::optional<uint64_t> rows = evaluator.size(size);
      if (!rows || *rows > shape[axis_of_rows(tensor)] - start)
        fail("{} does not fit the config's {}", shape_text(shape), size);
      runs.push_back(
          divided(cut(tensor, 0, start, *rows), fmt::format("{}/{}", halves[0], runs.size())));
      start += *rows;
    }
    return concatenate(runs, 0);
  }

  Tensor divided(const Tensor& tensor, std::string_view pointer) const {
    const Json::json_pointer place(fmt::format("/{}", pointer));
    const Json& config = layout_.config();
    // mlx-lm's defaults are those of one published model, and transformers' are not.
    if (!config.contains(place) || !config.at(place).is_number() || config.at(place) == 0)
      fail("mlx-lm multiplied it by {}, which the config must give", pointer);
    const auto factor = config.at(place).get<double>();
    return factor == 1 ? tensor : scale_tensor(tensor, static_cast<float>(1 / factor));
  }

  const ModelLayout& layout_;
  const MlxRules& rules_;
  bool is_converted_;
  Tensors waiting_, result_;
};

}  // namespace

bool MlxRule::changes_values() const {
  return sources.front() == target && std::ranges::any_of(words, [](const std::string& word) {
           return !is_one_of(word, {"channels", "vector"});
         });
}

MlxRules::MlxRules(const ModelLayout& layout) : facts_(&mlx_entry(layout.model_type())) {
  // A wrapper such as Mistral 3 may have any language model inside it.
  for (const Json* entry : {facts_, &mlx_entry(text_at(layout.config(), "text_config.model_type"))})
    for (const auto& [sources, result] : value_at(*entry, "rules").items()) {
      const Names words = words_of(result.get_ref<const std::string&>());
      rules_.push_back({words_of(sources), words.front(), {words.begin() + 1, words.end()}});
    }
}

const MlxRule* MlxRules::find(std::string_view name) const {
  if (rules_.empty()) return nullptr;
  const std::string kind = kind_in_layer(name);
  for (const MlxRule& rule : rules_)
    for (const std::string& source : rule.sources)
      if (kind.empty() ? !source.starts_with('.') && name.ends_with(source) : kind == source)
        return &rule;
  return nullptr;
}

std::string MlxRules::with_usual_prefix(std::string_view name) const {
  for (const auto& [own, value] : value_at(*facts_, "prefixes").items()) {
    const auto& usual = value.get_ref<const std::string&>();
    if (name.starts_with(own) && !(usual.starts_with(own) && name.starts_with(usual)))
      return usual + std::string(name.substr(own.size()));
  }
  return std::string(name);
}

bool is_turned_convolution(std::string_view name, const Tensor& tensor) {
  if (tensor.is_absent() || tensor.shape().size() < 3 || !contains_any(name, {"conv", "patch"}))
    return false;
  // Those in a layer take each channel alone, and the others take an image.
  const uint64_t channels = tensor.shape().size() == 3 ? 1 : kImageChannels;
  return tensor.shape().back() == channels && tensor.shape()[1] != channels;
}

Tensors undo_mlx_rules(const Tensors& tensors, const ModelLayout& layout, const MlxRules& rules,
                       bool is_converted) {
  return MlxUndoing(layout, rules, is_converted).run(tensors);
}

}  // namespace graftfs
