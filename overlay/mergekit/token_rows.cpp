#include "overlay/mergekit/token_rows.h"

#include <algorithm>
#include <set>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/merge/operands.h"
#include "overlay/recipe/keys.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

constexpr std::string_view kGenerationFile = "generation_config.json";

const Vocabulary& required_vocabulary(const Checkpoint& model, std::string_view label,
                                      Tokenizers& tokenizers) {
  const Vocabulary* vocabulary = tokenizers.vocabulary_of(model);
  if (vocabulary == nullptr || vocabulary->empty())
    fail(
        "{} has no tokenizer.json, vocab.json or vocab.txt to map its rows by; save its tokenizer "
        "with transformers",
        label);
  return *vocabulary;
}

std::optional<uint64_t> declared_size(const ModelLayout& layout) {
  return layout.count(Setting::VocabularySize);
}

std::optional<uint64_t> id_of(const Vocabulary& vocabulary, const std::string& token) {
  const auto found = std::ranges::find(vocabulary, token_hash(token));
  return found != vocabulary.end() ? std::optional<uint64_t>(found - vocabulary.begin())
                                   : std::nullopt;
}

// The EOS ids must come with the tokenizer, since a model with the wrong ones never stops.
void take_tokenizer(const Checkpoint& source, Checkpoint& model) {
  const ModelLayout layout(source);
  const Json& given = layout.config();
  const auto is_taken = [&](const auto& file) {
    return is_tokenizer_file(file.first) || (file.first == kGenerationFile && !given.empty());
  };
  std::erase_if(model.files, is_taken);
  std::ranges::copy_if(source.files, std::inserter(model.files, model.files.end()), is_taken);
  if (!given.empty() && model.files.contains(kConfigFile)) take_special_tokens(layout, model);
}

// Returns the id that the token at `id` has in the other vocabulary.
std::optional<uint64_t> other_id_of(const std::vector<TokenRun>& runs, uint64_t id) {
  const TokenRun& run = *std::prev(std::ranges::upper_bound(runs, id, {}, &TokenRun::id));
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

void check_same_tokens(const Member& lead, const Member& member, Tokenizers& tokenizers,
                       StepContext& context) {
  const Vocabulary *own = nullptr, *other = nullptr;
  try {
    own = tokenizers.vocabulary_of(lead.model);
    other = tokenizers.vocabulary_of(member.model);
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    context.report(code::kTokenizersDiffer, "the vocabularies were not compared: {}", error.what())
        .at(member.reference.source.place());
  }
  if (own == nullptr || other == nullptr || own == other) return;
  const uint64_t shared = std::min(own->size(), other->size());
  uint64_t differing = 0, first = 0;
  for (const TokenRun& run : tokenizers.runs(*own, *other, other->size())) {
    if (run.other_id == run.id || run.id >= shared) continue;
    if (differing == 0) first = run.id;
    differing += std::min(run.count, shared - run.id);
  }
  if (differing == 0) return;
  const std::string message = fmt::format(
      "{} and {} have other tokens at {}, such as {}; `tokenizer_source: base` maps the rows by "
      "token",
      member.reference.label, lead.reference.label, count_of(differing, "id"), first);
  // Finetunes give names to a few reserved tokens.
  constexpr uint64_t kShare = 10;
  if (differing * kShare > shared) throw Error(message);
  context.add({code::kTokenizersDiffer, message, member.reference.source.place()});
}

TokenRows::TokenRows(const TokenizerChoice& choice, const Members& members, MergePool& pool,
                     Checkpoint& model, StepContext& context)
    : choice_(choice), members_(members), pool_(pool), context_(context) {
  const ModelReference& reference = choice.source ? *choice.source : members.front().reference;
  const auto member = std::ranges::find(members, reference.label,
                                        [](const Member& each) { return each.reference.label; });
  const LoadRequest files{.kind = LoadRequest::Kind::FilesOnly, .may_be_merge = true};
  const Checkpoint source =
      member != members.end() ? member->model : context.load(reference.source, files);
  vocabulary_ = &required_vocabulary(source, reference.label, pool.tokenizers);
  // Some tokenizers have tokens for which no model has a row.
  uint64_t rows = declared_size(ModelLayout(source)).value_or(vocabulary_->size());
  for (const Member& each : members) rows = std::max(rows, declared_size(each.layout).value_or(0));
  tokens_ = std::min<uint64_t>(vocabulary_->size(), rows);
  for (const TokenSource& token : choice.tokens) {
    const auto id = id_of(*vocabulary_, token.token.text());
    if (!id || *id >= tokens_)
      token.token.refuse(
          "graftfs adds no tokens, and {} lacks '{}'; add it there, or take the "
          "tokenizer of a model that has it",
          reference.label, token.token.text());
    chosen_[*id] = &token;
  }
  for (const auto& [name, tensor] : model.tensors)
    if (members.front().layout.is(name, Mark::TokenColumns))
      fail("graftfs cannot map the columns of '{}' by token; leave the tokenizer's key out", name);
  if (member != members.begin()) take_tokenizer(source, model);
  if (member != members.begin() && !source.files.contains(kConfigFile))
    context
        .report(code::kTokenizersDiffer,
                "{} has no config.json, so eos_token_id and its kin stay those of the base",
                reference.label)
        .at(choice.place.place());
  if (!declared_size(members.front().layout))
    fail("the config of {} has no vocab_size, so its rows cannot be mapped by token",
         members.front().reference.label);
  context.report(code::kStepNote, "the tokenizer is that of {}", reference.label);
  set_vocabulary_size(model, size(), context);
}

// A model that was saved without a tokenizer uses the base's.
const Vocabulary& TokenRows::vocabulary_of(size_t member) const {
  const bool has_own = std::ranges::any_of(
      members_[member].model.files, [](const auto& file) { return is_tokenizer_file(file.first); });
  const Member& owner = members_[has_own ? member : 0];
  return required_vocabulary(owner.model, owner.reference.label, pool_.tokenizers);
}

Segment TokenRows::chosen_row(const TokenSource& token, const std::string& name,
                              const Tensor& like) const {
  if (!token.model) return segment_of(zero_data(row_bytes_of(like)));
  const Member& member = members_[*token.model];
  const Node& wanted = token.own_id.value_or(token.own_token.value_or(token.token));
  const Tensor* table = member.find(name);
  const auto id =
      token.own_id ? side_of(wanted) : id_of(vocabulary_of(*token.model), wanted.text());
  if (table == nullptr || !id || table->shape().size() != like.shape().size() ||
      *id >= table->shape()[0] ||
      !std::equal(like.shape().begin() + 1, like.shape().end(), table->shape().begin() + 1))
    token.token.refuse("{} has no row of {} for the token '{}'", member.reference.label, name,
                       wanted.text());
  return rows_of(cast_tensor(*table, like.dtype()), *id, 1);
}

void TokenRows::align(const TensorPlace& place, std::vector<Tensor>& tables) const {
  const std::vector<SliceSource>& sources = place.slice->sources;
  std::vector<const std::vector<TokenRun>*> runs;
  // Between two edges, every table has all the rows in one run, or none of them.
  std::set<uint64_t> edges{tokens_};
  for (size_t i = 0; i < tables.size(); ++i) {
    runs.push_back(&pool_.tokenizers.runs(*vocabulary_, vocabulary_of(sources[i].model),
                                          tables[i].shape()[0]));
    for (const TokenRun& run : *runs.back()) edges.insert(std::min(run.id, tokens_));
  }
  for (const auto& [id, token] : chosen_) edges.insert({id, id + 1});

  const Dtype dtype = tables[0].dtype();
  const uint64_t row_bytes = row_bytes_of(tables[0]);
  const size_t lead = std::ranges::find(sources, 0, &SliceSource::model) - sources.begin();
  const size_t base = place.slice->base.value_or(choice_.has_base ? lead : sources.size());
  std::vector<std::vector<Segment>> parts(tables.size());
  uint64_t unknown = 0;
  for (auto edge = edges.begin(); *edge != tokens_; ++edge) {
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
      unknown += count;
      return segment_of(zero_data(count * row_bytes));
    };
    if (std::ranges::count(own, nullptr, &Segment::data) > 0)
      std::ranges::replace(own, nullptr, stand_in(), &Segment::data);
    for (size_t i = 0; i < tables.size(); ++i) parts[i].push_back(own[i]);
  }
  if (unknown > 0)
    context_
        .report(code::kTokenizersDiffer, "no source of {} has a row for {}, so they get zeros",
                place.names[0], count_of(unknown, "token"))
        .at(choice_.place.place());
  for (size_t i = 0; i < tables.size(); ++i) {
    Shape shape = tables[i].shape();
    shape[0] = size();
    const DataPtr woven = weave(1, std::move(parts[i]));
    const DataPtr rows = pool_.tables.emplace(woven->traits().digest, woven).first->second;
    tables[i] =
        Tensor(dtype, shape,
               join({rows, mean_rows(dtype, rows, row_bytes, size() - tokens_, pool_.reductions)}));
  }
}

}  // namespace graftfs
