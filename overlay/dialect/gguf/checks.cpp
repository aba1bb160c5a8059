#include <algorithm>
#include <set>

#include "overlay/dialect/gguf/block_keys.h"

namespace graftfs {
namespace {

class GgufCheck {
 public:
  GgufCheck(const Checkpoint& model, Diagnostics& diagnostics)
      : tensors_(model.tensors),
        gguf_(gguf_of(model)),
        diagnostics_(diagnostics),
        count_(gguf_.count("block_count")),
        layers_(gguf_.layers()) {
    for (const auto& entry : tensors_) {
      const auto block = block_of(entry.first);
      if (!block) continue;
      Weights& weights = blocks_[block->number];
      if (block->rest.ends_with(".weight")) weights.insert(block->rest.substr(1));
    }
  }

  void run() {
    check_numbers();
    check_vocabulary();
    check_full_layers(gguf_, diagnostics_);
    if (gguf_.family().empty()) return;
    check_mtp_head();
    check_whole_blocks();
    check_recurrent_blocks();
    if (const auto fault = depth_fault(gguf_)) diagnostics_.add({code::kLayerSetting, *fault});
  }

 private:
  using Weights = std::set<std::string_view>;

  void check_numbers() {
    // An MTP head may be a file of its own.
    if (blocks_.empty() || count_ == 0 || (layers_ < count_ && blocks_.begin()->first >= layers_))
      return;
    uint64_t missing = 0;
    while (blocks_.contains(missing)) ++missing;
    const std::string key = gguf_.own_key("block_count");
    if (missing < layers_)
      diagnostics_.report(code::kLayerGap,
                          "{} is {}, but block {} has no tensors; `layers` renumbers them", key,
                          count_, missing);
    else if (blocks_.rbegin()->first >= count_)
      diagnostics_.report(code::kLayerCount, "{} is {}, but there is a block {}", key, count_,
                          blocks_.rbegin()->first);
  }

  void check_vocabulary() {
    const auto tokens = gguf_.keys.find("tokenizer.ggml.tokens");
    for (const char* name : {"token_embd.weight", "output.weight"}) {
      const auto table = tensors_.find(name);
      if (tokens == gguf_.keys.end() || table == tensors_.end() || table->second.shape().empty())
        continue;
      if (const uint64_t rows = table->second.shape().front(); rows != tokens->second.count())
        diagnostics_.report(code::kVocabularySize, "{} has {}, but the tokenizer has {}", name,
                            count_of(rows, "row"),
                            count_of(tokens->second.count().value_or(1), "token"));
    }
  }

  void check_mtp_head() {
    const auto head = blocks_.find(layers_);
    if (layers_ < count_ && head != blocks_.end() &&
        !(is_mtp_block(tensors_, layers_) && head->second.contains("attn_norm.weight")))
      diagnostics_.report(
          code::kIncompleteLayer,
          "block {0} should be an MTP head, but lacks part of one; to remove it, strip all of "
          "'{1}.{0}.*'",
          layers_, kBlockPrefix);
  }

  // In the known families, a block with only a subset of another block's weights is incomplete.
  void check_whole_blocks() {
    constexpr size_t kMostKinds = 64;
    std::map<Weights, uint64_t> kinds;
    for (auto [number, weights] : blocks_) {
      if (number >= std::min(layers_, kMaxGgufLayers) || kinds.size() == kMostKinds) break;
      for (const std::string_view weight : weights_done_without(gguf_, number))
        weights.insert(weight);
      kinds.emplace(std::move(weights), number);
    }
    for (const auto& [part, number] : kinds) {
      for (const auto& [whole, other] : kinds) {
        if (part.size() >= whole.size() || !std::ranges::includes(whole, part)) continue;
        diagnostics_.report(code::kIncompleteLayer, "block {} lacks {}, which block {} has", number,
                            *std::ranges::mismatch(whole, part).in1, other);
        return;
      }
    }
  }

  void check_recurrent_blocks() {
    const Json* period = find_period(gguf_);
    if (period == nullptr || gguf_.count("ssm.inner_size") == 0 || layers_ > kMaxGgufLayers) return;
    const std::vector<bool> is_full = full_layers(gguf_, *period, layers_);
    for (const auto& [number, weights] : blocks_) {
      if (number >= layers_ ||
          !weights.contains(is_full[number] ? "ssm_out.weight" : "attn_output.weight"))
        continue;
      diagnostics_.report(
          code::kLayerSetting,
          "the keys give block {} {} attention, but it has the weights of the other "
          "kind; `layers` keeps them in step",
          number, is_full[number] ? "full" : "linear");
      return;
    }
  }

  const Tensors& tensors_;
  const GgufModel& gguf_;
  Diagnostics& diagnostics_;
  uint64_t count_, layers_;
  std::map<uint64_t, Weights> blocks_;
};

}  // namespace

void check_gguf(const Checkpoint& model, Diagnostics& diagnostics) {
  diagnostics.add(gguf_of(model).unreported);
  GgufCheck(model, diagnostics).run();
  check_gguf_inventory(model, diagnostics);
}

}  // namespace graftfs
