#include "overlay/model/merge/average.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "codec/arithmetic.h"
#include "overlay/model/merge/tokens.h"
#include "overlay/model/merge/unmergeable.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

// The terms are scaled by a power of two, which is exact and keeps their sum from overflowing. A
// factor such as a third would round each of them.
bool average_pass(std::vector<WeightedTerm> terms, Dtype dtype, const Pass& pass) {
  for (size_t i = 0; i < terms.size(); ++i) terms[i].values = pass.in[i];
  if (std::has_single_bit(terms.size())) return weighted_sum(terms, dtype, pass.out[0]);
  std::vector<float> sums(pass.count);
  if (!weighted_sum(terms, Dtype::F32, std::as_writable_bytes(std::span(sums)))) return false;
  const float divisor = terms.front().weight * static_cast<float>(terms.size());
  for (float& sum : sums) sum /= divisor;
  return narrow(sums, dtype, pass.out[0]);
}

Tensor average_tensor(const Tensor& lead, const std::vector<const Tensor*>& inputs) {
  JobSpec spec{.label = "mean", .definition = "1", .units = element_count(lead.shape())};
  std::vector<WeightedTerm> terms;
  for (const Tensor* input : inputs) {
    if (!is_plain_float(input->dtype()))
      fail("a mean needs BF16, F16 or F32, not {}; `cast` each model in a view",
           dtype_name(input->dtype()));
    spec.inputs.push_back({input->data(), dtype_width(input->dtype())});
    spec.definition += fmt::format(" {}", dtype_name(input->dtype()));
    terms.push_back({input->dtype(), {}, 1 / static_cast<float>(std::bit_ceil(inputs.size()))});
  }
  const Dtype dtype = lead.dtype();
  spec.definition += fmt::format(" to {}", dtype_name(dtype));
  spec.outputs = {{byte_size(dtype, lead.shape()), dtype_width(dtype)}};
  spec.kernel = [terms, dtype](const Pass& pass) { return average_pass(terms, dtype, pass); };
  return {dtype, lead.shape(), make_job(std::move(spec))[0]};
}

// Whether all are known to be equal, as is a part that came from the base. Single numbers are
// compared, since a bound may be infinite, which no sum takes.
bool are_all_equal(const std::vector<const Tensor*>& inputs) {
  const Data& first = inputs.front()->data_ref();
  return std::ranges::all_of(inputs, [&](const Tensor* input) {
    const Data& data = input->data_ref();
    return data.size() == 0 || data.traits().digest == first.traits().digest ||
           (element_count(input->shape()) == 1 && input->dtype() == inputs.front()->dtype() &&
            !data.traits().computed && !first.traits().computed &&
            read_all(data) == read_all(first));
  });
}

class Averager {
 public:
  Averager(const Checkpoint& lead, std::string_view label, const std::deque<Partner>& members,
           Diagnostics& diagnostics)
      : layout_(lead),
        label_(label),
        members_(members),
        diagnostics_(diagnostics),
        whole_numbers_(layout_, diagnostics) {}

  void average(Checkpoint& model) {
    for (const Partner& member : members_) check_fit(member, model);
    const auto needs_own = [&](const std::string& name) {
      return std::ranges::any_of(members_, [&](const Partner& member) {
        return member.find(name) != nullptr && !member.ties(name);
      });
    };
    const MergedTies tied(model, layout_, needs_own);
    for (auto& entry : model.tensors)
      entry.second = with_context(entry.first, [&] { return mean_of(entry.first, entry.second); });
    tied.settle(
        model, [&](const Ties::Group& group) { return std::ranges::none_of(group, needs_own); },
        diagnostics_);
    for (const Partner& member : members_)
      for (const auto& [name, tensor] : member.model.tensors)
        if (!used_.contains(&tensor) && !member.ties(name) && !member.layout.is(name, Mark::Buffer))
          fail("{} has the tensor '{}', which {} lacks; only models of one shape can be averaged",
               member.label, name, label_);
  }

 private:
  void check_fit(const Partner& member, const Checkpoint& model) {
    for (const auto& [name, tensor] : member.model.tensors) {
      if (is_adapter_factor(name))
        fail(
            "{}: '{}' is a factor of an adapter, and the mean of factors is not the mean of the "
            "models; give `base` beside `mean`, so that each adapter is merged first",
            member.label, name);
      with_context(member.label,
                   [&name = name, &tensor = tensor] { refuse_undecodable(name, tensor); });
      if (tensor.quantized() != nullptr)
        fail("{}: '{}' is quantized, as {}; average views that have the step `dequantize`",
             member.label, name, format_of(tensor)->name);
    }
    if (member.has_other_type(layout_))
      fail("{} has another model_type than {}", member.label, label_);
    member.compare_config(layout_, label_, "", diagnostics_);
    member.report_other_weights(model, "", diagnostics_);
    const auto table = std::ranges::find_if(
        model.tensors, [&](const auto& entry) { return layout_.spans_vocabulary(entry); });
    if (table != model.tensors.end())
      check_same_tokens(model, label_, member, table->first, "", tokenizers_, diagnostics_);
  }

  Tensor mean_of(const std::string& name, const Tensor& lead) {
    std::vector<const Tensor*> inputs;
    for (const Partner& member : members_) {
      const Tensor* found = member.find(name);
      if (found == nullptr && layout_.is(name, Mark::Buffer)) continue;
      if (found == nullptr)
        fail("{} has no such tensor; only models of one shape can be averaged", member.label);
      if (found->shape() != lead.shape())
        fail("its shape is {} in {} and {} in {}; only models of one shape can be averaged",
             shape_text(lead.shape()), label_, shape_text(found->shape()), member.label);
      if (holds_whole_numbers(lead.dtype()))
        whole_numbers_.compare(name, lead, found, member.label);
      inputs.push_back(found);
      used_.insert(found);
    }
    if (holds_whole_numbers(lead.dtype())) {
      diagnostics_.leave_alone(name,
                               fmt::format("not floating point, so it is that of {}", label_));
      return lead;
    }
    return inputs.empty() || are_all_equal(inputs) ? lead : average_tensor(lead, inputs);
  }

  const ModelLayout layout_;
  std::string_view label_;
  const std::deque<Partner>& members_;
  Diagnostics& diagnostics_;
  WholeNumbers whole_numbers_;
  Tokenizers tokenizers_;
  std::unordered_set<const Tensor*> used_;
};

}  // namespace

Checkpoint average_models(Checkpoint lead, std::string_view lead_label,
                          const std::deque<Partner>& members, Diagnostics& diagnostics) {
  Averager(lead, lead_label, members, diagnostics).average(lead);
  return lead;
}

}  // namespace graftfs
