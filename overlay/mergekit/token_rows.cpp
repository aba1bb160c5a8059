#include "overlay/mergekit/token_rows.h"

#include <algorithm>
#include <set>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/merge/operands.h"
#include "overlay/recipe/keys.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

std::optional<uint64_t> declared_size(const ModelLayout& layout) {
  return layout.count(Setting::VocabularySize);
}

const TokenRun& run_with(const std::vector<TokenRun>& runs, uint64_t id) {
  return *std::prev(std::ranges::upper_bound(runs, id, {}, &TokenRun::id));
}

// Returns the id that the token at `id` has in the other vocabulary.
std::optional<uint64_t> other_id_of(const std::vector<TokenRun>& runs, uint64_t id) {
  const TokenRun& run = run_with(runs, id);
  return run.other_id ? std::optional(*run.other_id + id - run.id) : std::nullopt;
}

uint64_t row_bytes_of(const Tensor& table) { return table.data()->size() / table.shape()[0]; }

Segment rows_of(const Tensor& table, uint64_t first, uint64_t count) {
  return {table.data(), first * row_bytes_of(table), count * row_bytes_of(table), 0};
}

Segment segment_of(const DataPtr& data) { return {data, 0, data->size(), 0}; }

Segment mean_of(Dtype dtype, const std::vector<Segment>& segments) {
  if (segments.size() == 1) return segments.front();
  TensorOperands operands{dtype};
  for (const Segment& segment : segments) operands.models.push_back(weave(1, {segment}));
  return segment_of(with_offsets(
      "mean", operands, std::vector(segments.size(), 1 / static_cast<double>(segments.size()))));
}

}  // namespace

bool has_row_for_each_token(const Member& member, const std::string& name, const Tensor& tensor) {
  const ModelLayout& layout = member.layout;
  const Shape& shape = tensor.shape();
  if (shape.empty() || element_count(shape) == 0 || declared_size(layout) != shape[0]) return false;
  return shape.size() == 1 ? leaf_of(name) == "bias" && !cut_at_layer(name)
                           : layout.spans_vocabulary({name, tensor}) || member.ties(name) ||
                                 layout.is(name, Mark::TokenRows);
}

TokenRows::TokenRows(const TokenizerChoice& choice, const Members& members, MergePool& pool,
                     Checkpoint& model, StepContext& context)
    : choice_(choice),
      members_(members),
      pool_(pool),
      context_(context),
      tokenizer_(merge_tokenizers(choice, members, pool.tokenizers, model, context)) {
  for (const TokenSource& token : choice.tokens)
    if (const auto id = id_of_token(*tokenizer_.vocabulary, token.token.text()))
      chosen_[*id] = &token;
  for (const auto& [name, tensor] : model.tensors)
    if (members.front().layout.is(name, Mark::TokenColumns))
      fail("graftfs cannot map the columns of '{}' by token; leave the tokenizer's key out", name);
  if (!declared_size(members.front().layout))
    fail("the config of {} has no vocab_size, so its rows cannot be mapped by token",
         members.front().reference.label);
  set_vocabulary_size(model, size(), context);
}

const std::vector<TokenRun>& TokenRows::runs_in(size_t member, const Tensor& table) const {
  return pool_.tokenizers.runs(*tokenizer_.vocabulary,
                               vocabulary_of_member(members_, member, pool_.tokenizers),
                               table.shape()[0]);
}

// Returns null unless the member has that table, with rows of the same shape.
const Tensor* TokenRows::table_like(size_t member, const std::string& name,
                                    const Tensor& like) const {
  const Tensor* table = members_[member].find(name);
  const bool fits =
      table != nullptr && table->shape().size() == like.shape().size() &&
      std::equal(like.shape().begin() + 1, like.shape().end(), table->shape().begin() + 1);
  return fits ? table : nullptr;
}

Segment TokenRows::chosen_row(const TokenSource& token, const std::string& name,
                              const Tensor& like) const {
  if (!token.model) return segment_of(zero_data(row_bytes_of(like)));
  const Node& wanted = token.own_id.value_or(token.own_token.value_or(token.token));
  const Tensor* table = table_like(*token.model, name, like);
  const auto id = token.own_id
                      ? side_of(wanted)
                      : id_of_token(vocabulary_of_member(members_, *token.model, pool_.tokenizers),
                                    wanted.text());
  if (table == nullptr || !id || *id >= table->shape()[0])
    token.token.refuse("{} has no row of {} for the token '{}'", members_[*token.model].label, name,
                       wanted.text());
  return rows_of(cast_tensor(*table, like.dtype()), *id, 1);
}

// A token that no source of the slice has takes its row from the first model that has one.
Segment TokenRows::rows_from_elsewhere(const std::string& name, const Tensor& like, uint64_t first,
                                       uint64_t count, uint64_t& unknown) const {
  const uint64_t row_bytes = row_bytes_of(like), end = first + count;
  std::vector<Segment> parts;
  for (uint64_t id = first; id < end; id += count) {
    const bool had_row = id < tokenizer_.own_rows;
    count = (had_row ? std::min(end, tokenizer_.own_rows) : end) - id;
    Segment found{};
    for (size_t member = 0; member < members_.size() && !found.data; ++member) {
      const Tensor* table = table_like(member, name, like);
      if (table == nullptr) continue;
      const std::vector<TokenRun>& runs = runs_in(member, *table);
      const TokenRun& run = run_with(runs, id);
      count = std::min(count, run.id + run.count - id);
      if (const auto row = other_id_of(runs, id))
        found = rows_of(cast_tensor(*table, like.dtype()), *row, count);
    }
    if (!found.data && had_row) unknown += count;
    if (!found.data)
      found = segment_of(
          had_row ? zero_data(count * row_bytes)
                  : mean_rows(like.dtype(), like.data(), row_bytes, count, pool_.reductions));
    parts.push_back(std::move(found));
  }
  return segment_of(weave(1, std::move(parts)));
}

void TokenRows::align(const TensorPlace& place, std::vector<Tensor>& tables) const {
  const std::vector<SliceSource>& sources = place.slice->sources;
  std::vector<const std::vector<TokenRun>*> runs;
  // Between two edges, every table has all the rows in one run, or none of them.
  std::set<uint64_t> edges{tokens()};
  for (size_t i = 0; i < tables.size(); ++i) {
    runs.push_back(&runs_in(sources[i].model, tables[i]));
    for (const TokenRun& run : *runs.back()) edges.insert(run.id);
  }
  for (const auto& [id, token] : chosen_) edges.insert({id, id + 1});

  const Dtype dtype = tables[0].dtype();
  const uint64_t row_bytes = row_bytes_of(tables[0]);
  const size_t lead = std::ranges::find(sources, 0, &SliceSource::model) - sources.begin();
  const size_t base = place.slice->base.value_or(choice_.has_base ? lead : sources.size());
  std::vector<std::vector<Segment>> parts(tables.size());
  uint64_t unknown = 0;
  for (auto edge = edges.begin(); *edge != tokens(); ++edge) {
    const uint64_t id = *edge, count = *std::next(edge) - id;
    std::vector<Segment> own(tables.size()), present;
    for (size_t i = 0; i < tables.size(); ++i)
      if (const auto row = other_id_of(*runs[i], id))
        present.push_back(own[i] = rows_of(tables[i], *row, count));
    const auto chosen = chosen_.find(id);
    if (chosen != chosen_.end() && chosen->second->force) std::ranges::fill(own, Segment());
    const auto stand_in = [&] {
      if (chosen != chosen_.end()) return chosen_row(*chosen->second, place.names[0], tables[0]);
      if (base < own.size() && own[base].data) return own[base];
      if (!present.empty()) return mean_of(dtype, present);
      return rows_from_elsewhere(place.names[0], tables[0], id, count, unknown);
    };
    if (std::ranges::count(own, nullptr, &Segment::data) > 0)
      std::ranges::replace(own, nullptr, stand_in(), &Segment::data);
    for (size_t i = 0; i < tables.size(); ++i) parts[i].push_back(own[i]);
  }
  if (unknown > 0)
    context_
        .report(code::kTokenizersDiffer, "no model has a row of {} for {}, so they get zeros",
                place.names[0], count_of(unknown, "token"))
        .at(choice_.place.place());
  for (size_t i = 0; i < tables.size(); ++i) {
    Shape shape = tables[i].shape();
    shape[0] = size();
    const DataPtr woven = weave(1, std::move(parts[i]));
    const DataPtr rows = pool_.tables.emplace(woven->traits().digest, woven).first->second;
    tables[i] = Tensor(
        dtype, shape,
        join({rows, mean_rows(dtype, rows, row_bytes, size() - tokens(), pool_.reductions)}));
  }
}

}  // namespace graftfs
