#include "overlay/dialect/imatrix.h"

#include <algorithm>
#include <deque>

#include "overlay/dialect/ancestry.h"
#include "overlay/dialect/imatrix_file.h"
#include "overlay/dialect/imatrix_fit.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

// A published file must not tell where its maker keeps things.
std::string without_folders(std::string_view path) {
  constexpr size_t kLongest = 127;  // As in llama-quantize.
  return printable(path.substr(path.find_last_of("/\\") + 1, kLongest));
}

void report_weights(Diagnostics& diagnostics, Names weights, std::string text) {
  if (!weights.empty())
    diagnostics.add(
        {.code = code::kNoImatrixEntry, .text = std::move(text), .tensors = std::move(weights)});
}

}  // namespace

struct Imatrix::Contents {
  Contents(const Checkpoint& model, const Node& source, StepContext& context);

  // Returns the entry for a weight that comes from `origin` in the model that the file describes.
  const MatrixSet* entry_for(const MatrixSet& origin, const MatrixSet& weight) const;
  // Sets `is_partial` if only some matrices of a stack have an entry.
  std::optional<Tensor> importances_of(MatrixPlace first, bool& is_partial) const;

  ImatrixFile file;
  Ancestry last;               // The `quantize` step itself.
  std::deque<StepBack> steps;  // From the last to the one that found the described model.
  std::unique_ptr<MatrixIndex> entries;
  std::string described;  // How the file came to fit, for the report.
};

// The file describes the earliest state of the model that has a weight for most of its entries.
Imatrix::Contents::Contents(const Checkpoint& model, const Node& source, StepContext& context)
    : file(source, context), last{model, "quantize", Ancestry::Effect::Values} {
  for (const Ancestry* step = &last; step != nullptr; step = step->before.ancestry.get())
    steps.emplace_back(*step);
  std::string fault;
  uint64_t most = 0;
  size_t chosen = 0;
  bool is_near = false;
  for (size_t back = steps.size(); back-- > 0 && !(entries && most == entries->sets().size());) {
    auto own = std::make_unique<MatrixIndex>(file.sums(), steps[back].before());
    ImatrixFit fit = fit_imatrix(*own, steps[back].before(), file.header().is_of_llama_cpp);
    if (fit.fault.empty() && fit.matched > most) {
      most = fit.matched;
      entries = std::move(own);
      chosen = back;
    } else if (!is_near) {
      fault = std::move(fit.fault);
      is_near = fit.matched > 0;
    }
  }
  if (!entries) fail("{} is an imatrix for another model: {}", file.facts().label, fault);
  if (chosen + 1 < steps.size())
    described =
        fmt::format(", which fits the model as `{}` left it", steps[chosen + 1].step().step);
  else if (chosen > 0)
    described = ", which is taken to describe the model as it was loaded";
  while (steps.size() > chosen + 1) steps.pop_back();
}

const MatrixSet* Imatrix::Contents::entry_for(const MatrixSet& origin,
                                              const MatrixSet& weight) const {
  const MatrixSet* other = nullptr;
  for (const MatrixSet* entry : entries->find(origin)) {
    // A fused weight has an entry for each of its parts.
    if (leaf_of(module_of(entry->name)) == leaf_of(module_of(weight.name))) return entry;
    if (other == nullptr && !entry->is_latent_part() && !weight.is_latent_part()) other = entry;
  }
  return other;
}

std::optional<Tensor> Imatrix::Contents::importances_of(MatrixPlace first, bool& is_partial) const {
  const MatrixSet& weight = *first.set;
  const uint64_t columns = weight.columns(first.place);
  std::vector<ImatrixFile::Row> rows(weight.is_apart ? 1 : weight.count());
  const MatrixSet* entry = nullptr;
  const MatrixSet* plain = &weight;  // The nearest with transformers' name, which knows its order.
  for (size_t row = 0; row < rows.size(); ++row) {
    std::optional<MatrixPlace> matrix = MatrixPlace{&weight, first.place + row};
    for (auto step = steps.begin(); matrix && step != steps.end(); ++step) {
      matrix = step->parent(*matrix);
      if (matrix && plain->has_gguf_name()) plain = matrix->set;
    }
    const MatrixSet* found = matrix ? entry_for(*matrix->set, weight) : nullptr;
    const Tensors::value_type* holder = found != nullptr ? found->holder(matrix->place) : nullptr;
    if (holder == nullptr) continue;
    const uint64_t values = element_count(holder->second.shape());
    if (found != entry) {
      const std::string fault = entry_fault(*found, weight.is_latent_part() ? weight : *matrix->set,
                                            file.header().is_of_llama_cpp);
      if (!fault.empty() && found->name == "token_embd.weight") return std::nullopt;
      if (!fault.empty()) fail("{} is an imatrix for another model: {}", file.facts().label, fault);
    }
    entry = found;
    rows[row] = {holder->first, values == columns ? 0 : matrix->place};
  }
  if (entry == nullptr) return std::nullopt;
  is_partial = std::ranges::any_of(rows, [](const auto& row) { return row.entry.empty(); });
  const Tensor values = file.importances(rows, columns);
  if (plain->has_gguf_name()) plain = entry;
  if (!plain->is_dealt || entry->has_gguf_name() == weight.has_gguf_name()) return values;
  return with_dealt_columns(values, plain->index->layout(), entry->has_gguf_name());
}

std::optional<Imatrix> Imatrix::of_step(const Checkpoint& model, const SchemeEntry& scheme,
                                        const Node& arguments, StepContext& context) {
  const Node* source = arguments.find("imatrix");
  if (source == nullptr) return std::nullopt;
  if (!scheme.takes_importances)
    source->refuse(
        "{} has no search that an imatrix could guide; leave out `imatrix` (--imatrix){}",
        scheme.name,
        scheme.is_projector                  ? ""
        : scheme.family == SchemeFamily::Mlx ? ", or choose mlx-q4 or another of mlx-q2 to mlx-q8"
                                             : ", or choose w4a16, w8a16 or nvfp4");
  Imatrix imatrix;
  imatrix.contents_ = std::make_shared<const Contents>(model, *source, context);
  return imatrix;
}

Tensors Imatrix::importances(const Checkpoint& model, const Names& weights,
                             Diagnostics& diagnostics) const {
  const MatrixIndex index(model);
  Tensors found;
  Names without, partial;
  for (const std::string& name : weights) {
    if (!model.tensors.contains(name)) continue;
    bool is_partial = false;
    const std::optional<Tensor> values = with_context(
        name, [&] { return contents_->importances_of(index.locate(name, 0), is_partial); });
    if (values) found.emplace(name, *values);
    if (!values || is_partial) (values ? partial : without).push_back(name);
  }
  const uint64_t all = found.size() + without.size();
  const std::string& label = contents_->file.facts().label;
  if (all > 0)
    diagnostics.report(code::kStepNote, "found entries for {} of {} in {}{}", found.size(),
                       count_of(all, "weight"), label, contents_->described);
  if (4 * found.size() < all)
    diagnostics.report(
        code::kNoEffect,
        "{} has entries for only {} of {}, so it does little; `plan` names the others", label,
        found.size(), count_of(all, "weight"));
  report_weights(diagnostics, std::move(without), "quantized as if there were none");
  report_weights(diagnostics, std::move(partial),
                 "only some experts have one, and the others' columns count alike");
  return found;
}

void Imatrix::record(GgufKeys& keys) const {
  const ImatrixHeader& header = contents_->file.header();
  const auto add = [&](std::string_view key, GgufType type, const Json& value) {
    keys.insert_or_assign(fmt::format("quantize.imatrix.{}", key), GgufValue(type, value));
  };
  add("file", GgufType::String, without_folders(contents_->file.facts().name));
  if (!header.dataset.empty()) add("dataset", GgufType::String, without_folders(header.dataset));
  add("entries_count", GgufType::U32, header.entries.size());
  if (header.chunks > 0) add("chunks_count", GgufType::U32, header.chunks);
}

}  // namespace graftfs
