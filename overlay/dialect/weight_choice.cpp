#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "codec/scheme.h"
#include "overlay/dialect/repack.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/loader_limits.h"
#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

// Counts the values that the default choice should quantize but cannot.
class Shortfall {
 public:
  // `columns` is 0 unless another group size might take the weight.
  void add(const Tensors::value_type& weight, uint64_t columns, std::string reason);

  bool is_empty() const { return values_ == 0; }

  // Defers advice to the finished view if more values were left alone than `taken`.
  void report(uint64_t taken, const Scheme::Facts& scheme, Checkpoint& model) const;

 private:
  uint64_t values_ = 0, largest_ = 0;
  std::map<uint64_t, uint64_t> values_by_columns_;
  const Tensors::value_type* example_ = nullptr;
  std::string reason_;
};

// Only the integer schemes default to larger groups, and they all allow groups this small.
constexpr uint64_t kSmallestGroupSize = 32;

void Shortfall::add(const Tensors::value_type& weight, uint64_t columns, std::string reason) {
  const uint64_t values = element_count(weight.second.shape());
  values_ += values;
  if (columns != 0) values_by_columns_[columns] += values;
  if (values <= largest_) return;
  largest_ = values;
  example_ = &weight;
  reason_ = std::move(reason);
}

void Shortfall::report(uint64_t taken, const Scheme::Facts& scheme, Checkpoint& model) const {
  if (values_ <= taken) return;
  const double share = static_cast<double>(values_) / static_cast<double>(values_ + taken);
  Diagnostic advice{code::kLittleQuantized,
                    fmt::format("{} left most weights alone ({:.0f}%, such as {}: {})", scheme.name,
                                100 * share, example_->first, reason_)};
  const auto is_enough = [&](uint64_t size) {
    uint64_t gained = 0;
    for (const auto& [columns, values] : values_by_columns_)
      if (columns % size == 0) gained += values;
    return taken + gained > values_ - gained;
  };
  uint64_t size = scheme.group_size / 2;
  while (size >= kSmallestGroupSize && !is_enough(size)) size /= 2;
  if (size >= kSmallestGroupSize)
    advice.text += fmt::format("; `group_size: {}` would take them", size);
  else if (!values_by_columns_.empty())
    advice.text += scheme.family == SchemeFamily::Mlx
                       ? "; no group size would take them"
                       : "; no group size would take them, but fp8 would";
  model.deferred.emplace_back(example_->second, std::move(advice));
}

constexpr std::string_view kUnreadLayout =
    "stacked in a layout that the scheme's loaders do not read";

class WeightChoice {
 public:
  WeightChoice(const Tensors& tensors, const ModelLayout& layout, const Scheme::Facts& scheme,
               StepContext& context)
      : tensors_(tensors),
        layout_(layout),
        ties_(tensors, layout),
        scheme_(scheme),
        context_(context),
        for_mlx_(scheme.family == SchemeFamily::Mlx) {}

  std::vector<std::string> choose(Checkpoint& model, const Node* named, const Node* skip) {
    if (skip != nullptr) find_skipped(*skip);
    if (named != nullptr)
      choose_named(*named);
    else
      choose_by_default(!for_mlx_ && is_for_sentence_transformers(model));
    if (!for_mlx_) keep_fused_layers_whole(named != nullptr);
    if (chosen_.empty() && !context_.optional) refuse_empty_choice();
    if (!chosen_.empty() && !shortfall_.is_empty())
      shortfall_.report(values_in(chosen_), scheme_, model);
    std::vector<std::string> names;
    names.reserve(chosen_.size());
    for (const Entry* entry : chosen_) {
      refuse_transposed(entry->first, entry->second);
      names.push_back(entry->first);
    }
    return names;
  }

 private:
  using Entry = Tensors::value_type;

  static uint64_t values_in(const std::vector<const Entry*>& weights) {
    uint64_t values = 0;
    for (const Entry* weight : weights) values += element_count(weight->second.shape());
    return values;
  }

  [[noreturn]] void refuse_empty_choice() const {
    if (std::ranges::any_of(tensors_, [](const Entry& entry) { return format_of(entry.second); }))
      fail("no weight is left for {}, since the model is already quantized; `dequantize` it first",
           scheme_.name);
    fail(step_key("tensors"),
         "{} takes none of the tensors{}; choose them with `tensors`, or another scheme",
         scheme_.name, example_);
  }

  // The first tensor becomes the example in an error, unless a later one `explains` more.
  void leave_alone(const std::string& name, const std::string& reason, bool explains = false) {
    if (example_.empty() || (explains && !example_explains_))
      example_ = fmt::format(" ({}: {})", name, reason);
    example_explains_ |= explains;
    context_.leave_alone(name, reason);
  }

  void find_skipped(const Node& skip) {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& entry : tensors_) names.push_back(entry.first);
    const std::vector<std::string> kept = skip_tensors(names, tensors_, skip, context_);
    std::ranges::set_difference(names, kept, std::inserter(skipped_, skipped_.end()));
  }

  // Returns why no recipe can quantize this tensor, or "".
  std::string_view unfit_reason(const std::string& name, const Tensor& tensor) const {
    const bool stacked = is_stacked_experts(layout_, name, tensor);
    if (!stacked && !is_matrix(name, tensor)) {
      if (layout_.is(name, Mark::Norm)) return "a norm";
      if (tensor.shape().size() < 2) return "not a matrix";
      return name.ends_with(".weight") ? "a convolution" : "not named `.weight`";
    }
    if (!is_plain_float(tensor.dtype())) return "not BF16, F16 or F32";
    if (element_count(tensor.shape()) == 0) return "empty";
    if (stacked && !can_lay_out(layout_, name, scheme_.family)) return kUnreadLayout;
    if (!ties_.are_on() || ties_.group_of(name) == nullptr) return {};
    if (layout_.is_output_head(name)) return "tied to the embedding";
    return for_mlx_ ? "" : "tied to the output head";
  }

  uint64_t columns_of(const Entry& weight) const {
    const Shape& shape = weight.second.shape();
    return shape.size() == 3 && is_transposed_stack(tensors_, layout_, weight.first) ? shape[1]
                                                                                     : shape.back();
  }

  void fall_short(const Entry& weight, uint64_t columns, const std::string& reason) {
    shortfall_.add(weight, columns % scheme_.group_size != 0 ? columns : 0, reason);
    leave_alone(weight.first, reason, columns != 0 && columns == columns_of(weight));
  }

  void choose_by_default(bool encodes_sentences) {
    // Each limit that could leave weights alone, and whether it applies to one that is chosen.
    std::vector<std::pair<const LoaderLimit*, bool>> limits;
    for (const LoaderLimit& limit : loader_limits())
      if (limit.is_avoided(layout_) && limit.concerns(layout_, scheme_.name, scheme_.group_size)) limits.emplace_back(&limit, false);
    for (const Entry& entry : tensors_) {
      const auto& [name, tensor] = entry;
      std::string_view reason;
      if (skipped_.contains(name))
        reason = "skipped";
      else if (layout_.is(name, Mark::Tower))
        reason = "in a vision or audio tower";
      else if (layout_.is_mtp(name))
        reason = "in an MTP head";
      else if (format_of(tensor) != nullptr)
        reason = "already quantized";
      else if (encodes_sentences && layout_.is(name, Mark::Converted))
        reason = "sentence-transformers reads it only plain";
      else if (reason = unfit_reason(name, tensor); reason.empty())
        reason = reason_to_stay_plain(tensors_, layout_, name, scheme_.family);

      if (reason == kUnreadLayout) {
        fall_short(entry, 0, std::string(reason));
        continue;
      }
      if (!reason.empty()) {
        if (!name.ends_with("bias")) leave_alone(name, std::string(reason));
        continue;
      }
      if (const uint64_t columns = columns_of(entry); columns % scheme_.group_size != 0) {
        fall_short(
            entry, columns,
            fmt::format("groups of {} do not divide its {} columns", scheme_.group_size, columns));
        continue;
      }
      chosen_.push_back(&entry);
      for (auto& [limit, applies] : limits) applies = applies || limit->applies(layout_, name);
    }
    for (const auto& [limit, applies] : limits)
      if (applies) skip_within(*limit);
  }

  void skip_within(const LoaderLimit& limit) {
    std::vector<const Entry*> plain, kept;
    for (const Entry* entry : chosen_)
      (limit.applies(layout_, entry->first) ? plain : kept).push_back(entry);
    if (limit.remedy == LoaderLimit::Remedy::SkipIfFew &&
        (layout_.loader() ? kept.empty() : values_in(plain) > values_in(kept)))
      return;
    const std::string reason = fmt::format("for {}, {}", loaders_text(limit.loaders), limit.cause);
    for (const Entry* entry : plain) fall_short(*entry, 0, reason);
    chosen_ = std::move(kept);
  }

  // A pattern such as `layers.0.*` may match norms and biases, but must also match a usable weight.
  void choose_named(const Node& patterns) {
    std::set<size_t> useful;
    std::map<size_t, std::string> complaints;
    for (const Match& match : match_tensors(tensors_, patterns, context_)) {
      const Entry& entry = *tensors_.find(match.name);
      const auto& [name, tensor] = entry;
      if (skipped_.contains(name)) {
        leave_alone(name, "skipped");
        useful.insert(match.pattern);
        continue;
      }
      if (format_of(tensor) != nullptr)
        fail("{} is already quantized; `dequantize` it first, or `skip` it", name);
      if (const std::string_view reason = unfit_reason(name, tensor); !reason.empty()) {
        leave_alone(name, std::string(reason));
        complaints.try_emplace(match.pattern, fmt::format("{} is {}", name, reason));
        continue;
      }
      if (columns_of(entry) % scheme_.group_size != 0)
        fail(
            "groups of {} do not divide the {} columns of {}; `skip` it, or choose another "
            "scheme or group_size",
            scheme_.group_size, columns_of(entry), name);
      chosen_.push_back(&entry);
      useful.insert(match.pattern);
    }
    for (const auto& [pattern, complaint] : complaints)
      if (!useful.contains(pattern))
        fail("{}, so {} cannot take it; leave it out of `tensors`", complaint, scheme_.name);
  }

  // Whether a weight that an earlier step or a source quantized can be fused with new ones.
  bool can_join(const QuantFormat& format) const {
    return format.name == scheme_.name && !scheme_.needs_shared_magnitude &&
           (scheme_.group_size == 1 || format.encoding.group_size == scheme_.group_size);
  }

  // Maps each fused layer to one of its weights that will not end up in this scheme, if it has any.
  std::map<std::string, const Entry*> find_outsiders() const {
    std::map<std::string, const Entry*> outsiders;
    auto next = chosen_.begin();
    for (const Entry& entry : tensors_) {
      if (next != chosen_.end() && *next == &entry) {
        ++next;
        continue;
      }
      const QuantFormat* format = format_of(entry.second);
      if (entry.second.is_absent() || (format != nullptr && can_join(*format))) continue;
      if (auto layer = layout_.names().fused_layer(entry.first, entry.second))
        outsiders.try_emplace(std::move(*layer), &entry);
    }
    return outsiders;
  }

  void keep_fused_layers_whole(bool named) {
    const auto outsiders = find_outsiders();
    if (outsiders.empty()) return;
    std::erase_if(chosen_, [&](const Entry* entry) {
      const auto layer = layout_.names().fused_layer(entry->first, entry->second);
      const auto found = layer ? outsiders.find(*layer) : outsiders.end();
      if (found == outsiders.end()) return false;
      const auto& [partner, tensor] = *found->second;
      if (const QuantFormat* format = format_of(tensor))
        fail(
            "servers fuse {} with {}, which is already {}; `dequantize` that, and quantize both "
            "in one step",
            entry->first, partner, format->name);
      if (named)
        fail("servers fuse {} with {}, so they need one scheme; quantize both or neither",
             entry->first, partner);
      const char* reason = "fused with a weight that is left alone";
      if (skipped_.contains(partner))
        leave_alone(entry->first, reason);
      else
        fall_short(*entry, columns_of(*found->second), reason);
      return true;
    });
  }

  void refuse_transposed(const std::string& name, const Tensor& tensor) const {
    const std::string_view leaf = leaf_of(module_of(name));
    const bool by_shape =
        (leaf.starts_with("c_") || leaf == "q_attn") && is_conv1d(tensors_, name) == true;
    if (tensor.shape().size() == 2 && (by_shape || layout_.is(name, Mark::Transposed)))
      fail(step_key("skip"),
           "{} {} is stored transposed, as [in, out], and loaders would misread it once "
           "quantized; `skip` these weights",
           name, shape_text(tensor.shape()));
  }

  const Tensors& tensors_;
  const ModelLayout& layout_;
  const Ties ties_;
  const Scheme::Facts& scheme_;
  StepContext& context_;
  bool for_mlx_, example_explains_ = false;
  std::string example_;
  Shortfall shortfall_;
  std::set<std::string> skipped_;
  std::vector<const Entry*> chosen_;  // In name order.
};

}  // namespace

std::string_view reason_to_stay_plain(const Tensors& tensors, const ModelLayout& layout,
                                      const std::string& name, SchemeFamily family) {
    if (layout.is(name, Mark::Norm)) return "a norm";
    if (layout.is(name, Mark::Bare)) return "not in a linear layer";
    if (layout.is(name, Mark::Transposed) && layout.is(name, Mark::Converted))
      return "transposed as it loads";
    if (family == SchemeFamily::Mlx) {
      // MLX has no quantized form of the routers that carry this bias.
      const bool biased =
          layout.is(name, Mark::Router) &&
          tensors.contains(std::string(module_of(name)) + ".e_score_correction_bias");
      return biased ? "a router" : "";
    }
    if (layout.is_embedding(name)) return "an embedding";
    if (layout.is_head(name)) return "an output head";
    return layout.is(name, Mark::Router) ? "a router" : "";
  }

std::vector<std::string> choose_weights(Checkpoint& model, const ModelLayout& layout,
                                        const Scheme::Facts& scheme, const Node& arguments,
                                        StepContext& context) {
  return WeightChoice(model.tensors, layout, scheme, context)
      .choose(model, arguments.find("tensors"), arguments.find("skip"));
}

}  // namespace graftfs
