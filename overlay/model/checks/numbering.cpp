#include "overlay/model/checks/checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/fold.h"
#include "base/text.h"

namespace graftfs {
namespace {

constexpr size_t kMaxGapsShown = 8;

// "model" for "model.layers", and "" for "layers".
std::string_view owner_word(std::string_view path) {
  const size_t dot = path.rfind('.');
  return dot == std::string_view::npos ? "" : leaf_of(path.substr(0, dot));
}

// The numbers that follow one path, such as "model.layers".
struct NumberedList {
  std::set<uint64_t> numbers;
  // Other lists, such as convolutions with activations between them, have gaps by design.
  bool holds_blocks = false;

  uint64_t length() const { return *numbers.rbegin() + 1; }
};

using NumberedLists = std::map<std::string_view, NumberedList>;

struct Numbering {
  NumberedLists layers, experts;
  bool names_mtp = false;

  explicit Numbering(const Tensors& tensors) {
    for (const auto& [name, tensor] : tensors) add(name);
    std::erase_if(layers, [](const auto& entry) { return !entry.second.holds_blocks; });
  }

  void add(std::string_view name) {
    names_mtp = names_mtp || contains_any(name, {"mtp", "nextn"});
    bool outermost = true;
    for (size_t dot = name.find('.'); dot != std::string_view::npos;
         dot = name.find('.', dot + 1)) {
      uint32_t number = 0;
      const char* const stop = name.data() + name.size();
      const auto [end, error] = std::from_chars(name.data() + dot + 1, stop, number);
      if (error != std::errc() || end == stop || *end != '.') continue;
      const std::string_view path = name.substr(0, dot);
      if (leaf_of(path) == "experts") {
        experts[path].numbers.insert(number);
      } else if (outermost &&
                 is_one_of(leaf_of(path), {"layers", "layer", "h", "blocks", "block"})) {
        NumberedList& list = layers[path];
        list.numbers.insert(number);
        list.holds_blocks =
            list.holds_blocks ||
            is_one_of(owner_word(path), {"model", "transformer", "language_model"}) ||
            contains_any(name.substr(dot), {"attn", "ttention", "mixer", "mlp", "ffn"});
      }
      outermost = false;
    }
  }
};

struct DeclaredCount {
  std::string_view key;
  uint64_t value;
};

// From text_config if that has any of the keys, since the top may then describe something else.
std::vector<DeclaredCount> declared_counts(const Json& config, Words keys) {
  std::vector<DeclaredCount> counts;
  for (const Json* level : {find_path(config, "text_config"), &config}) {
    if (level == nullptr || !counts.empty()) continue;
    for (const std::string_view key : keys) {
      const Json* value = find_path(*level, key);
      if (value != nullptr && value->is_number_integer() && *value >= 0)
        counts.push_back({key, value->get<uint64_t>()});
    }
  }
  return counts;
}

// The numbers that the list skips, counting from `first`, as "2, 5-7".
std::string gaps_in(const NumberedList& list, uint64_t first) {
  std::string text;
  size_t shown = 0;
  for (const uint64_t number : list.numbers) {
    if (number > first) {
      if (++shown > kMaxGapsShown) return text + " and more";
      text += (text.empty() ? "" : ", ") + std::to_string(first);
      if (number - 1 > first) text += '-' + std::to_string(number - 1);
    }
    first = number + 1;
  }
  return text;
}

std::string count_mismatch(const DeclaredCount& count, std::string_view path, uint64_t length,
                           std::string_view noun) {
  return fmt::format("config.json has {} = {}, but {} ends after {}", count.key, count.value, path,
                     count_of(length, noun));
}

class NumberingCheck {
 public:
  NumberingCheck(const Tensors& tensors, const Architecture& architecture)
      : numbering_(tensors),
        config_(architecture.config()),
        counts_otherwise_(architecture.has("counts_otherwise")),
        counts_mtp_itself_(architecture.loader() == Loader::LlamaCpp) {
    for (const DeclaredCount& count :
         declared_counts(config_, {"mtp_num_hidden_layers", "num_nextn_predict_layers",
                                   "num_mtp_layers", "mtp_num_layers"}))
      if (count.value > mtp_.value) mtp_ = count;
  }

  std::vector<std::string> run() && {
    check_layers();
    if (mtp_.value > 0 && !numbering_.names_mtp && !mtp_follows_layers_ && !counts_mtp_itself_)
      warnings_.push_back(
          fmt::format("config.json has {} = {}, but there are no MTP tensors; graft them, or set "
                      "it to 0 with a config step",
                      mtp_.key, mtp_.value));
    check_experts();
    return std::move(warnings_);
  }

 private:
  void check_layers() {
    const Json* two_part = find_path(config_, "is_encoder_decoder");
    if (two_part != nullptr && *two_part == true) {
      check_layer_count({"encoder_layers", "num_encoder_layers", "num_layers"}, "encoder");
      check_layer_count({"decoder_layers", "num_decoder_layers"}, "decoder");
    } else if (!config_.contains("decoder_layers") && !config_.contains("num_decoder_layers")) {
      check_layer_count({"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, {});
    }
    for (const auto& [path, list] : numbering_.layers) {
      // Without a count, the view may be meant to hold only later layers.
      const std::string gaps = gaps_in(list, counted_.contains(path) ? 0 : *list.numbers.begin());
      if (!gaps.empty())
        warnings_.push_back(
            fmt::format("{} has a gap: layer {} is missing; the layers step drops layers and "
                        "renumbers the rest",
                        path, gaps));
    }
  }

  // A config does not say which list it counts, so any that agrees will do.
  void check_layer_count(Words keys, std::string_view owner) {
    const std::vector<DeclaredCount> counts = declared_counts(config_, keys);
    if (counts.empty() || counts_otherwise_) return;
    std::multimap<uint64_t, std::string_view, std::greater<>> by_length;
    for (const auto& [path, list] : numbering_.layers)
      if (owner.empty() ? !is_beside_language_model(path) : owner_word(path) == owner)
        by_length.emplace(list.length(), path);
    const uint64_t spare = numbering_.names_mtp ? 0 : mtp_.value;
    for (const auto& [length, path] : by_length) {
      for (const DeclaredCount& count : counts) {
        if (length < count.value || length - count.value > spare) continue;
        mtp_follows_layers_ = length > count.value;
        counted_.insert(path);
        return;
      }
    }
    // Of two lists that are equally long, neither is plainly the one that the config counts.
    if (by_length.empty() || by_length.count(by_length.begin()->first) > 1) return;
    const auto& [length, path] = *by_length.begin();
    counted_.insert(path);
    mtp_follows_layers_ = length > counts.front().value;
    warnings_.push_back(count_mismatch(counts.front(), path, length, "layer") +
                        "; use the layers step, or correct the config");
  }

  void check_experts() {
    const std::vector<DeclaredCount> counts =
        declared_counts(config_, {"num_experts", "n_routed_experts", "num_local_experts"});
    std::vector<FoldItem> gapped, miscounted;
    for (const auto& [path, list] : numbering_.experts) {
      if (std::string gaps = gaps_in(list, 0); !gaps.empty())
        gapped.push_back({path, std::move(gaps)});
      if (!counts.empty() && !is_beside_language_model(path) &&
          std::ranges::find(counts, list.length(), &DeclaredCount::value) == counts.end())
        miscounted.push_back({path, std::to_string(list.length())});
    }
    for (const Fold& fold : fold_names(gapped))
      warnings_.push_back(
          fmt::format("{} has a gap: expert {} is missing; renumber them with `rename`", fold.text,
                      gapped[fold.members.front()].kind));
    for (const Fold& fold : fold_names(miscounted)) {
      const NumberedList& list = numbering_.experts.at(miscounted[fold.members.front()].name);
      warnings_.push_back(count_mismatch(counts.front(), fold.text, list.length(), "expert"));
    }
  }

  Numbering numbering_;
  const Json& config_;
  bool counts_otherwise_;   // The config's count is not the length of any list.
  bool counts_mtp_itself_;  // GGUF has the MTP heads that are there.
  DeclaredCount mtp_{};
  bool mtp_follows_layers_ = false;  // As layers past the count.
  std::set<std::string_view> counted_;
  std::vector<std::string> warnings_;
};

}  // namespace

bool is_beside_language_model(std::string_view name) {
  return contains_any(name, {"vision", "visual", "image", "audio", "speech", "mtp", "nextn"});
}

std::vector<std::string> numbering_mismatches(const Tensors& tensors,
                                              const Architecture& architecture) {
  return NumberingCheck(tensors, architecture).run();
}

}  // namespace graftfs
